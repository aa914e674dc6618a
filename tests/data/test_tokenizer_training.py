"""`durax tokenizer`, and its folder in training, in exports and in transformers."""

import json
import random
import re

import pytest
import tokenizers

from durax.data import shards
from tests.data.corpora import DOCUMENTS, write, write_megatron
from tests.data.reading import command, documents
from tests.helpers import start_durax, tiny_arguments


def prose(letters, words=3000):
    writer = random.Random(letters)
    vocabulary = ["".join(writer.choices(letters, k=6)) for _ in range(200)]
    return [" ".join(writer.choices(vocabulary, k=10)) for _ in range(words // 10)]


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "first.jsonl", prose("abcdefgh"))
    write(tmp_path / "second.parquet", prose("stuvwxyz", words=30_000))


def train(*words, out="words", code=0):
    settings = ["train_files=first.jsonl,1;second.parquet,1", "vocab_size=400"]
    return command("tokenizer", *settings, *words, "--out", out, code=code)


def merges_with(letters, folder="words"):
    vocabulary = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").get_vocab()
    return sum(bool(re.fullmatch(f"Ġ?[{letters}]{{2,}}", token)) for token in vocabulary)


def test_the_weights_and_not_the_sizes_decide_what_is_learned():
    shown = train("train_files=first.jsonl,9;second.parquet,1", "--compare", "bytes")
    assert merges_with("a-h") > 5 * merges_with("s-z")
    _, first, second, sizes, _ = map(str.split, shown.splitlines())
    assert first[:2] == ["first", "90.0%"] and first[3] == second[3] == "1.00"
    assert sizes == ["Vocabulary", "400", "258"]
    library, text = (
        tokenizers.Tokenizer.from_file("words/tokenizer.json"),
        " ".join(prose("abcdefgh")),
    )
    assert float(first[2]) == pytest.approx(len(text) / len(library.encode(text).ids), rel=0.1)

    phases = [{"name": "a", "steps": 1}, {"name": "b", "steps": 9, "train_files": "second.parquet"}]
    assert " 95.0% " in train(f"phases={json.dumps(phases)}")
    assert merges_with("s-z") > 5 * merges_with("a-h")


def test_a_small_sample_comes_from_all_over_the_source(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    write(tmp_path / "sorted.jsonl", prose("abcdefgh", 30_000) + prose("stuvwxyz", 30_000))
    with caplog.at_level("INFO", "durax"):
        train("train_files=sorted.jsonl", "--sample-mb", 0.02)
    assert 0.01 < float(re.search("from (.*) MB", caplog.text)[1]) <= 0.02
    assert min(merges_with("a-h"), merges_with("s-z")) > 30


@pytest.mark.slow
def test_the_same_input_gives_the_same_files_on_any_number_of_threads(tmp_path):
    for threads in "15":
        words = "tokenizer", "vocab_size=2000", "--sample-mb", 0.5, "--out", threads
        process = start_durax(*words, env={"RAYON_NUM_THREADS": threads})
        _, errors = process.communicate(timeout=600)
        assert process.returncode == 0, errors
    one, five = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in "15")
    assert one == five and "tokenizer.json" in one


@pytest.mark.slow
def test_transformers_gives_the_ids_of_training_from_the_folder_and_from_an_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    texts = [*DOCUMENTS, "हिन्दी ไทย 1234567 it's\r\n" + " " * 300 + "a" * 300]
    messages = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "say"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    files = f"first.jsonl,1;{write(tmp_path / 'texts.jsonl', texts)},1;chat.jsonl,1"
    train(f"train_files={files}", "tokenizer_path=words")
    settings = {"dataset_type": "files", "train_files": "texts.jsonl", "tokenizer_path": "words"}
    command("train", *tiny_arguments(tmp_path / "runs", **settings, steps=1))
    command("export", "runs/default/config.yml", "--out", "model")

    trained = documents(tmp_path, "texts.jsonl", tokenizer_path="words")
    [chat] = documents(
        tmp_path, "chat.jsonl", tokenizer_path="words", sft_train_on_completion_only=True
    )
    for folder in "words", "model":
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        assert [[*theirs(text).input_ids, theirs.eos_token_id] for text in texts] == trained
        assert theirs.batch_decode(trained, skip_special_tokens=True) == texts
        assert len(theirs) == 400 and trained[0][0] == theirs.bos_token_id != theirs.eos_token_id
        assert theirs.decode([id_ for id_ in chat[1:] if id_ >= 0]) == "say<|im_end|>"
        assert theirs.apply_chat_template(messages, tokenize=False) == (
            "<|startoftext|><|im_start|>user\nask<|im_end|>\n<|im_start|>assistant\nsay<|im_end|>\n"
        )


def test_it_replaces_only_its_own_untouched_files(tmp_path):
    train()
    train("vocab_size=300")
    before = (tmp_path / "words/tokenizer.json").read_bytes()
    assert len(json.loads(before)["model"]["vocab"]) == 300
    for name in "notes.txt", "chat_template.jinja":
        (tmp_path / "words" / name).write_text("mine")
        assert f"holds {name}" in train(code=2)
        (tmp_path / "words" / name).unlink()
    (tmp_path / "words/.durax_tokenizer.json").unlink()
    assert "holds tokenizer.json" in train(code=2)
    assert (tmp_path / "words/tokenizer.json").read_bytes() == before


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["vocab_size=-1"], "give the number of tokens"),
        (["vocab_size=259"], "at least 260"),
        (["vocab_size=1e9"], "the sample gives only"),
        (["train_files=ids.bin"], "ids.bin holds token ids"),
        (["train_files=ids.jsonl", "tokenize_train_data=false"], "ids.jsonl holds token ids"),
        (["train_files=empty.jsonl"], "no text in empty"),
        (["train_files=absent"], "no data file matches"),
        (["train_files=first.jsonl", "eval_files=first.jsonl"], "is held out"),
        (["train_files=", "dataset_type=synthetic"], "learns from text"),
        (["--sample-mb", "nan"], "--sample-mb should be above 0"),
        (["--compare", "./absent"], "--compare: tokenizer_path=./absent doesn't exist"),
    ],
)
def test_bad_input_gets_one_message_and_no_folder(tmp_path, words, expected):
    write_megatron(tmp_path / "ids", [[[1, 2]]])
    write(tmp_path / "ids.jsonl", [[1, 2]])
    write(tmp_path / "empty.jsonl", [""])
    assert expected in train(*words, code=2) and not (tmp_path / "words").exists()
