import base64
import json
import pickle
import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.config import load_config
from durax.data import hub
from durax.data.formats import text as pieces
from durax.data.tokenizer import load_tokenizer
from durax.errors import InputError, RetryableError
from tests.data.corpora import DOCUMENTS, assert_holds, load, write, write_tokenizer
from tests.data.reading import documents, refusal

TEXTS = [*DOCUMENTS, "It's 12345 o'clock;\n\n\tWE'LL  see a/b \r\n  \n", "fooBar élan   "]
SINGLE_BYTES = [bytes([byte]) for byte in range(256)]


def tokenizer_at(path, **settings):
    return load_tokenizer(load_config(tokenizer_path=str(path), **settings).data)


def from_hub(name):
    try:
        return hub.download(name, ["tokenizer*", "spiece.model", "config.json", "special_tokens*"])
    except RetryableError as error:
        pytest.skip(f"the Hugging Face Hub is out of reach: {error}")


def write_ranks(path, tokens):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="module")
def gpt2_ranks(tmp_path_factory):
    """GPT-2's vocabulary as tiktoken's own converter writes it."""
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    from_hub("openai-community/gpt2")
    source = hub.download("openai-community/gpt2", ["merges.txt", "vocab.json"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = data_gym_to_mergeable_bpe_ranks(f"{source}/merges.txt", f"{source}/vocab.json")
    return write_ranks(tmp_path_factory.mktemp("ranks") / "r50k.tiktoken", ranks)


def test_bytes():
    tokenizer = tokenizer_at("bytes")
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (258, 256, 257)
    assert tokenizer.encode("aé") == [97, 195, 169]
    assert tokenizer.decode([256, 97, 195, 169, 195, 257]) == "aé\ufffd"


def test_bos_and_eos_come_once_and_an_eos_that_pads_still_counts(tmp_path):
    library = write_tokenizer(tmp_path / "tokenizer.json")
    data = load(tmp_path, write(tmp_path / "a.jsonl", DOCUMENTS), tokenizer_path=tmp_path)
    assert_holds(data, [[1, *library.encode(text).ids, 0] for text in DOCUMENTS])
    batch = data.rows(0, data.total_rows)
    assert np.sum((batch.targets == 0) & (batch.segment_ids != 0)) == len(DOCUMENTS)


def test_a_copy_for_another_process_keeps_special_spellings_as_text(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    tokenizer = pickle.loads(pickle.dumps(tokenizer_at(tmp_path)))
    assert tokenizer.decode(tokenizer.encode("a<s>b</s>")) == "a<s>b</s>"


def test_the_settings_beside_a_tokenizer_name_its_bos_and_eos(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    before = tokenizer_at(tmp_path).identity
    named = {"bos_token": None, "eos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(named), "utf-8-sig")
    tokenizer = tokenizer_at(tmp_path / "tokenizer.json")
    assert (tokenizer.bos_id, tokenizer.eos_id) == (None, 1)
    assert tokenizer.identity != before


def test_a_lone_tokenizers_special_tokens_come_before_plain_ones(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.add_tokens(["<s>", "</s>"])
    library.save(str(tmp_path / "plain.json"))
    library.add_special_tokens(["<bos>", "<eos>"])
    library.save(str(tmp_path / "both.json"))

    def ids(name):
        tokenizer = pickle.loads(pickle.dumps(tokenizer_at(tmp_path / name)))
        return tokenizer.bos_id, tokenizer.eos_id

    assert (ids("both.json"), ids("plain.json")) == ((2, 3), (0, 1))


def test_an_eos_in_doubt_has_to_be_named(tmp_path):
    library = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    library.add_special_tokens(["<pad>", "<stop>"])
    library.save(str(tmp_path / "tokenizer.json"))
    path, named = write(tmp_path / "a.jsonl", ["aa"]), {"tokenizer_path": tmp_path}
    assert "which token is its EOS is unknown: <stop>." in refusal(tmp_path, path, **named)
    assert documents(tmp_path, path, **named, add_eos=False) == [[0, 0]]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    assert documents(tmp_path, path, **named) == [[0, 0, 2]]


@pytest.mark.parametrize(
    ("name", "facts", "special"),
    [
        ("openai-community/gpt2", (50257, 50256, 50256), "<|endoftext|>"),
        ("hf://HuggingFaceTB/SmolLM2-135M", (49152, 0, 0), "<|endoftext|>"),
        ("google-t5/t5-small", (32100, None, 1), "</s>"),
    ],
)
def test_hub_tokenizers_give_the_librarys_ids(name, facts, special):
    library = tokenizers.Tokenizer.from_file(str(from_hub(name) / "tokenizer.json"))
    tokenizer = tokenizer_at(name)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == facts
    for text in TEXTS:
        assert tokenizer.encode(text) == library.encode(text, add_special_tokens=False).ids
    text = f"before {special} after{special}"
    assert library.encode(text, add_special_tokens=False).ids.count(tokenizer.eos_id) == 2
    assert tokenizer.eos_id not in tokenizer.encode(text)


def test_sentencepiece_gives_the_librarys_ids():
    import sentencepiece

    path = from_hub("google-t5/t5-small") / "spiece.model"
    library, tokenizer = sentencepiece.SentencePieceProcessor(str(path)), tokenizer_at(path)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (32000, None, 1)
    assert [tokenizer.encode(text) for text in TEXTS] == library.encode(TEXTS)
    assert 1 not in tokenizer.encode("a </s> b")
    assert tokenizer.decode([*tokenizer.encode("two words"), 1, 32100]) == "two words"


def test_gpt2_as_a_tiktoken_file_is_known_by_its_content(gpt2_ranks, tmp_path):
    (copy := tmp_path / "a.tiktoken").write_text(gpt2_ranks.read_text(), newline="\r\n")
    tokenizer, same = tokenizer_at(copy), tokenizer_at(from_hub("openai-community/gpt2"))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (50257, 50256)
    for text in [*TEXTS, "a<|endoftext|>b"]:
        assert tokenizer.encode(text) == same.encode(text)
        assert tokenizer.decode([*tokenizer.encode(text), 50256]) == text


@pytest.mark.parametrize(
    ("name", "family", "size"),
    [
        ("r50k_base", "gpt2", 50256),
        ("cl100k_base", "cl100k", 100256),
        ("o200k_base", "o200k", 199998),
    ],
)
def test_tiktoken_families_follow_tiktokens_own_rules(tmp_path, monkeypatch, name, family, size):
    import regex
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    theirs = getattr(openai_public, name)()
    tokens = [*SINGLE_BYTES, *(rank.to_bytes(3) for rank in range(256, size))]
    ours = tokenizer_at(write_ranks(tmp_path / "a.tiktoken", tokens), tiktoken_family=family)
    assert ours.eos_id == theirs["special_tokens"][ours.eos_spelling]
    assert ours.vocab_size == max(theirs["special_tokens"].values()) + 1
    # In tiktoken's regex engine, $ is the very end alone.
    patterns = [regex.compile(p.replace("$", r"\Z")) for p in (ours.pattern, theirs["pat_str"])]
    random = np.random.default_rng(0)
    noise = ["".join(random.choice(list("aAé日's1 \n\r/."), 12)) for _ in range(2000)]
    for text in TEXTS + noise:
        assert patterns[0].findall(text) == patterns[1].findall(text)


def test_an_unpublished_tiktoken_file_needs_its_family(tmp_path):
    write_ranks(tmp_path / "tokenizer.model", [*SINGLE_BYTES, b"20", b"24", b"2024"])
    path, named = write(tmp_path / "a.jsonl", ["2024"]), {"tokenizer_path": tmp_path}
    assert "Set tiktoken_family" in refusal(tmp_path, path, **named)
    expected = {
        "gpt2": [259, 258, 259],
        "llama3": [259, 256, 50, 52, 260],  # three digits at a time
        "qwen": [50, 48, 50, 52, 259],
    }
    for family, ids in expected.items():
        assert documents(tmp_path, path, **named, tiktoken_family=family) == [ids]
    copy = pickle.loads(pickle.dumps(tokenizer_at(tmp_path, tiktoken_family="gpt2")))
    assert copy.encode("2024") == [258]


def test_tiktoken_reads_a_million_spaces(tmp_path):
    ranks = write_ranks(tmp_path / "a.tiktoken", SINGLE_BYTES)
    text = "a" + " " * 1_100_000 + "b"
    data = load(
        tmp_path,
        write(tmp_path / "a.jsonl", [text]),
        tokenizer_path=ranks,
        tiktoken_family="llama3",
    )
    assert data.metrics(data.total_rows)["data/tokens"] == len(text) + 1


def test_text_that_the_tokenizer_cannot_encode_is_no_fault_to_retry(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="[UNK]"))
    words.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match=r"tokenizer_path can't encode.*UNK"):
        load(tmp_path, write(tmp_path / "a.jsonl", ["b"]), tokenizer_path=tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("openai-community/gpt2", "tokenizer.json"),
        ("HuggingFaceTB/SmolLM2-135M", "tokenizer.json"),
        ("google-t5/t5-small", "tokenizer.json"),
    ],
)
def test_a_long_document_in_pieces_has_the_ids_of_the_whole(name, file):
    tokenizer = tokenizer_at(from_hub(name) / file)
    with open(shutil.__file__) as source:
        text = "\n".join(TEXTS * 3) + source.read()
    cut = list(pieces.cut([text], 100))
    assert len(cut) > 300
    assert np.concatenate(pieces.encode(tokenizer, cut)).tolist() == tokenizer.encode(text)


def test_sentencepiece_gets_a_book_whole_and_its_pieces_join_up(tmp_path):
    path = from_hub("google-t5/t5-small") / "spiece.model"
    tokenizer, text = tokenizer_at(path), "\n".join(TEXTS)
    joined = np.concatenate(pieces.encode(tokenizer, list(pieces.cut([text], 10))))
    assert joined.tolist() == tokenizer.encode(text)
    with open(shutil.__file__) as source:
        book = source.read() * 2
    data = load(tmp_path, write(tmp_path / "a.jsonl", [book]), tokenizer_path=path)
    assert_holds(data, [[*tokenizer.backend.encode(book), 1]])


@settings(derandomize=True, deadline=None)
@given(fragments=st.lists(st.text("ab \n") | st.just("a" * 40)), size=st.integers(1, 5))
def test_pieces_lose_nothing_and_do_not_depend_on_the_fragments(fragments, size):
    cut = list(pieces.cut(fragments, size))
    assert "".join(piece.text for piece in cut) == "".join(fragments)
    assert cut == list(pieces.cut(["".join(fragments)], size))
    assert max(len(piece.text) for piece in cut) <= 16 * size


def test_a_preset_does_not_read_text_as_bytes(tmp_path):
    path = write(tmp_path / "a.jsonl", DOCUMENTS)
    assert load(tmp_path, path, model_name="gpt2", tokenizer_path="bytes").vocab_size == 258
    assert load(tmp_path, path, model_name="gpt2").vocab_size == 50257


def test_a_presets_rows_that_the_tokenizer_leaves_unused_get_a_warning(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", DOCUMENTS)
    settings = {"model_name": "gpt2", "tokenizer_path": "bytes"}
    for vocab_size in (-1, 50257):
        load(tmp_path, path, **settings, vocab_size=vocab_size)
    assert "rows for tokens" not in caplog.text
    load(tmp_path, path, **settings)
    assert "gpt2 preset has 50257 rows for tokens, and the tokenizer 258" in caplog.text


def test_text_that_gives_an_id_beyond_vocab_size_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"vocab_size=256.*the id 257"):
        load(tmp_path, write(tmp_path / "a.jsonl", DOCUMENTS), vocab_size=256)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("tokenizer.json", b"{", "can't be read as a huggingface tokenizer"),
        ("tokenizer.model", b"\1\2", "can't be read as a sentencepiece tokenizer"),
        ("tokenizer.model", b"", "can't be read as a sentencepiece tokenizer"),
        ("tokenizer.model", b"YQ== 0\n", "lacks some of the 256 single bytes"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("other.txt", b"", "holds no tokenizer.json or tokenizer.model"),
    ],
)
def test_a_bad_tokenizer_gets_one_message(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=expected):
        tokenizer_at(tmp_path)


@pytest.mark.parametrize("path", ["/no/such/folder", "./folder", "models/tokenizer.json"])
def test_a_missing_path_is_not_taken_for_a_hub_name(path):
    with pytest.raises(InputError, match="doesn't exist"):
        tokenizer_at(path)
