import hashlib
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data import shards
from durax.data.datasets import load_training_data
from durax.data.held_out import load_evaluation_data
from durax.data.preparation import prepare_split
from durax.data.store import document_index
from durax.data.tokenizer import ByteTokenizer, Tokenizer
from durax.errors import InputError
from tests.data.corpora import (
    DOCUMENTS,
    assert_holds,
    byte_ids,
    files_config,
    load,
    plain_rows,
    write,
    write_tokenizer,
)
from tests.helpers import tiny_config


def as_tuples(batch):
    return [tuple(row) for row in np.concatenate(batch, axis=1).tolist()]


def every_row(held_out):
    return held_out.take(np.arange(held_out.total_rows))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 3) | st.integers(4, 700), max_size=8),
    length=st.sampled_from([2, 7, 64, 448, 1000]),
    part_size=st.sampled_from([100, 500, 10**6]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_rows_equal_the_plain_layout(tmp_path_factory, lengths, length, part_size, switches):
    packing, bos, eos = switches
    folder, random = tmp_path_factory.mktemp("rows"), np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefgh é"), size)) for size in [*lengths, 2]]
    options = {"packing": packing, "add_bos": bos, "add_eos": eos, "max_target_length": length}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PART_SIZE", part_size)
        patch.setattr(shards, "_BATCH_PIECES", 3)
        patch.setattr(document_index, "_BLOCKS_A_WRITE", 1)
        patch.setattr(Tokenizer, "piece_characters", 30)
        data = load(folder, write(folder / "a.jsonl", texts), **options)
    documents = [[256] * bos + [*text.encode()] + [257] * eos for text in texts if text]
    assert_holds(data, documents, length=length, packing=packing)


@pytest.mark.parametrize("packing", [True, False])
def test_each_epoch_has_each_row_once_in_a_fresh_order(tmp_path, packing):
    path = write(tmp_path / "a.jsonl", DOCUMENTS)
    data = load(tmp_path, path, enable_data_shuffling=True, num_epoch=2, packing=packing)
    in_order = as_tuples(plain_rows(byte_ids(DOCUMENTS), packing=packing))
    count = len(in_order)
    first, second = as_tuples(data.rows(0, count)), as_tuples(data.rows(count, count))
    assert sorted(first) == sorted(second) == sorted(in_order)
    assert in_order != first != second
    epochs = [data.metrics(position)["data/epochs"] for position in (count, 5 * count)]
    assert (data.total_rows, epochs) == (2 * count, [1, 2])
    targets = sum(len(text.encode()) + 1 for text in DOCUMENTS)
    assert data.metrics(2 * count) == {"data/tokens": 2 * targets, "data/epochs": 2}
    assert np.stack(data.rows(2 * count - 1, 3)).any(axis=(0, 2)).tolist() == [True, False, False]


def test_a_row_is_the_same_however_and_whenever_it_is_asked_for(tmp_path):
    path = write(tmp_path / "a.jsonl", DOCUMENTS)
    data, again = (load(tmp_path, path, enable_data_shuffling=True, steps=5) for _ in range(2))
    assert data.total_rows is None
    for start in 0, 10**13:
        one_by_one = [as_tuples(again.rows(start + n, 1))[0] for n in range(20)]
        assert as_tuples(data.rows(start, 20)) == one_by_one


def test_the_rows_of_a_run_never_change(tmp_path):
    """Runs resume across releases. If this fails, mend the code, not the digests."""
    files = (
        f"{write(tmp_path / 'a.jsonl', DOCUMENTS)},2;{write(tmp_path / 'b.txt', DOCUMENTS[3:])},1"
    )
    data = load(tmp_path, files, enable_data_shuffling=True, data_shuffle_seed=3, steps=5)
    synthetic = load_training_data(tiny_config(tmp_path))
    digests = [hashlib.sha256(np.stack(d.rows(0, 100))).hexdigest()[:16] for d in (data, synthetic)]
    assert digests == ["4e4e9f9faf98e282", "ccad13a7552bb0d4"]
    assert data.fingerprint["sources"][0]["digest"] == "8858ca5eb45236042f01153808c6efd6"
    assert data.fingerprint["tokenizer"]["digest"] == "e3b0c44298fc1c149afbf4c8996fb924-256-257"


def test_a_mixture_holds_its_weights_and_reports_by_source(tmp_path):
    # With its EOS, each document fills one row.
    write(tmp_path / "web/0.jsonl", ["w" * 31] * 70)
    write(tmp_path / "code.parquet", ["c" * 31] * 10)
    data = load(
        tmp_path, "web/*.jsonl,0.7; code.parquet,0.3;unused,0", dataset_path=tmp_path, num_epoch=3
    )
    assert data.total_rows in (100, 101)
    letters = data.rows(0, 100).targets[:, 0].reshape(10, 10)
    assert (letters == ord("w")).sum(axis=1).tolist() == [7] * 10
    assert data.metrics(100) == {
        "data/tokens": 3200,
        "data/epochs": 3,
        "data/web/tokens": 2240,
        "data/web/epochs": 1,
        "data/code/tokens": 960,
        "data/code/epochs": 3,
    }


@pytest.mark.parametrize("shuffled", [True, False])
def test_the_token_count_is_exact_at_every_position(tmp_path, shuffled):
    files = f"{write(tmp_path / 'a.jsonl', DOCUMENTS)},2;{write(tmp_path / 'b.txt', ['b' * 70])},1"
    data = load(tmp_path, files, enable_data_shuffling=shuffled, steps=5)
    counted = np.count_nonzero(data.rows(0, 80).segment_ids, axis=1).cumsum()
    assert [data.metrics(n + 1)["data/tokens"] for n in range(80)] == counted.tolist()


def test_patterns_without_weights_are_one_corpus(tmp_path):
    first, second = write(tmp_path / "b.jsonl", DOCUMENTS[:1]), tmp_path / "*.jsonl"
    write(tmp_path / "a.jsonl", DOCUMENTS[1:])
    assert_holds(load(tmp_path, f"{first};{second}"), byte_ids(DOCUMENTS))


def test_evaluation_counts_each_token_once_whatever_the_weights(tmp_path):
    a, b = write(tmp_path / "a.jsonl", DOCUMENTS[:2]), write(tmp_path / "b.jsonl", DOCUMENTS[2:])
    assert load_evaluation_data(files_config(tmp_path, a)) is None
    options = {"eval_files": f"{a},9;{b},1", "enable_data_shuffling": True, "num_epoch": 3}
    held_out = load_evaluation_data(files_config(tmp_path, a, **options))
    expected = [plain_rows(byte_ids(documents)) for documents in (DOCUMENTS[:2], DOCUMENTS[2:])]
    np.testing.assert_array_equal(np.stack(every_row(held_out)), np.concatenate(expected, axis=1))


def test_target_bytes_add_up_to_the_text_for_any_tokenizer(tmp_path):
    path = write(tmp_path / "a.jsonl", DOCUMENTS)
    write_tokenizer(tmp_path / "tokenizer.json")
    size = len("".join(DOCUMENTS).encode())
    for options, expected in [
        ({}, size),
        ({"tokenizer_path": tmp_path / "tokenizer.json"}, size),
        ({"add_bos": False}, size - len(DOCUMENTS)),
    ]:
        data = load_evaluation_data(files_config(tmp_path, path, eval_files=path, **options))
        targets = np.count_nonzero(every_row(data).segment_ids)
        assert targets * data.domains[0].bytes_per_target == pytest.approx(expected)


def test_the_default_is_the_standard_library_with_a_part_held_out(tmp_path):
    config = tiny_config(tmp_path, dataset_type="files", steps=-1)
    training, held_out = load_training_data(config), load_evaluation_data(config)
    assert training.total_rows > 20 * held_out.total_rows > 0
    corpora = (prepare_split(config, split, ByteTokenizer({}))[0] for split in ("train", "eval"))
    names = [corpus.identity()["files"].keys() for corpus in corpora]
    assert "argparse.py" in names[0] and not names[0] & names[1]


def test_synthetic_rows_are_shifted_random_tokens(tmp_path):
    config = tiny_config(tmp_path, vocab_size=50)
    batch, held_out = load_training_data(config).rows(0, 64), load_evaluation_data(config)
    np.testing.assert_array_equal(batch.inputs[:, 1:], batch.targets[:, :-1])
    assert set(batch.targets.ravel()) == set(range(50))
    rows = as_tuples(batch) + as_tuples(every_row(held_out))
    assert len(set(rows)) == 64 + held_out.total_rows
    assert not (tmp_path / "token_cache").exists()


@pytest.fixture
def saved(tmp_path):
    write(tmp_path / "corpus/a.jsonl", DOCUMENTS)
    write(tmp_path / "corpus/b.jsonl", ["second"])
    return json.loads(json.dumps(load(tmp_path, tmp_path / "corpus").fingerprint))


def test_resume_accepts_the_same_content_anywhere(tmp_path, saved):
    shutil.move(tmp_path / "corpus", tmp_path / "moved")
    os.utime(tmp_path / "moved/a.jsonl", (0, 0))
    data = load(tmp_path, tmp_path / "moved/*.jsonl", num_epoch=9, global_batch_size=16)
    data.check_resume(saved)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda at: write(at / "corpus/b.jsonl", ["SECOND"]), "b.jsonl has changed"),
        (lambda at: write(at / "corpus/c.jsonl", ["third"]), "c.jsonl is new"),
        (lambda at: (at / "corpus/b.jsonl").unlink(), "b.jsonl is gone"),
        ({"data_shuffle_seed": 1}, "data_shuffle_seed was 0 and is now 1"),
        ({"max_target_length": 16}, "max_target_length was 32 and is now 16"),
        ({"add_bos": False}, "add_bos was True and is now False"),
        ({"dataset_type": "synthetic", "steps": 5}, "dataset_type was files"),
        ({"tokenizer_path": "tokenizer.json"}, "tokenizer was bytes and is now tokenizer.json"),
        ({"train_files": "corpus/a*,3;corpus/b*,1"}, "was corpus,1 and is now a,0.75;b,0.25"),
    ],
)
def test_resume_names_what_changed(tmp_path, monkeypatch, caplog, saved, change, expected):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path / "tokenizer.json")
    options = change if isinstance(change, dict) else {}
    if not options:
        change(tmp_path)
    with pytest.raises(InputError, match=f"{expected}.*allow_data_change"):
        load(tmp_path, "corpus", **options).check_resume(saved)
    with caplog.at_level("INFO", "durax"):
        load(tmp_path, "corpus", allow_data_change=True, **options).check_resume(saved)
    assert expected in caplog.text


def test_a_newer_fingerprint_is_refused(tmp_path, saved):
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        load(tmp_path, tmp_path / "corpus").check_resume(saved | {"version": 3})
