import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data import shards, token_files
from durax.data.datasets import load_evaluation_data
from durax.errors import InputError
from tests.data.corpora import (
    assert_holds,
    files_config,
    load,
    write,
    write_megatron,
    write_tokenizer,
)

END = 50256


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())


@pytest.mark.parametrize("part_size", [1, 3, 1000])
def test_nanogpt_documents_share_their_separator(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(shards, "PART_SIZE", part_size)
    np.array([5, 6, END, 7, END, END, 8, 9, END], "<u2").tofile(tmp_path / "train.bin")
    data = load(tmp_path, tmp_path / "train.bin")
    assert_holds(data, [[5, 6, END], [END, 7, END], [END, END], [END, 8, 9, END]])
    assert data.vocab_size == 50257
    assert not list(tmp_path.glob("out/**/*.zarr")), "token files are read in place"


@pytest.mark.parametrize(
    ("separator", "header"), [(END, ()), (128000, (20240801, 7, "<u4"))], ids=["gpt2", "llama3"]
)
def test_llmc(tmp_path, separator, header):
    documents = [[separator, *range(1000, 1500), separator], [separator, 3, 4]]
    write_llmc(tmp_path / "a.bin", documents[0] + documents[1][1:], *header)
    assert_holds(load(tmp_path, tmp_path / "a.bin"), documents)


def test_a_named_tokenizer_says_what_separates_documents(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    np.array([5, 6, 0, 7, 8], "<u2").tofile(tmp_path / "a.bin")
    data = load(tmp_path, tmp_path / "a.bin", tokenizer_path=tmp_path / "tokenizer.json")
    assert_holds(data, [[5, 6, 0], [0, 7, 8]])
    assert data.vocab_size == 300


@pytest.mark.parametrize("pattern", ["web", "web.bin", "web.idx", "web.*", "*.bin"])
def test_megatron_by_any_of_its_names(tmp_path, pattern):
    write_megatron(tmp_path / "web", [[[1, 2], [3, 70000]], [[4, 5, 6]]], "<i4")
    assert_holds(load(tmp_path, tmp_path / pattern), [[1, 2, 3, 70000], [4, 5, 6]])


@pytest.mark.parametrize("pattern", ["web", "web.BIN", "web.IDX"])
def test_megatron_with_upper_case_extensions(tmp_path, pattern):
    write_megatron(tmp_path / "web", [[[1, 2]], [[4, 5, 6]]])
    for ending in ("bin", "idx"):
        (tmp_path / f"web.{ending}").rename(tmp_path / f"web.{ending.upper()}")
    assert_holds(load(tmp_path, tmp_path / pattern), [[1, 2], [4, 5, 6]])


def test_an_index_whose_tokens_are_missing_gets_a_warning(tmp_path, caplog):
    for name in "ab":
        write_megatron(tmp_path / name, [[[1, 2]]])
    (tmp_path / "b.bin").unlink()
    assert_holds(load(tmp_path, tmp_path), [[1, 2]])
    assert f"left out 1 of unknown format, such as {tmp_path}/b.idx" in caplog.text


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=8).filter(lambda x: max(x) > 1),
    part_size=st.integers(2, 9),
)
def test_megatron_documents_of_any_length(tmp_path_factory, lengths, part_size):
    folder, ids = tmp_path_factory.mktemp("megatron"), itertools.count()
    documents = [[next(ids) for _ in range(length)] for length in lengths]
    write_megatron(folder / "a", [[document] if document else [] for document in documents])
    joined = []
    for document in filter(None, documents):
        if joined and 1 in (len(document), len(joined[-1])):
            joined[-1] = joined[-1] + document
        else:
            joined.append(document)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PART_SIZE", part_size)
        patch.setattr(token_files, "_SCAN_TOKENS", 3)
        assert_holds(load(folder, folder / "a"), joined)


def test_the_vocabulary_covers_the_held_out_file_too(tmp_path):
    np.array([1, 2, 300], "<u2").tofile(tmp_path / "train.bin")
    np.array([1, 2, 400], "<u2").tofile(tmp_path / "val.bin")
    held_out = {"eval_files": tmp_path / "val.bin"}
    assert load(tmp_path, tmp_path / "train.bin", **held_out).vocab_size == 401
    config = files_config(tmp_path, tmp_path / "train.bin", vocab_size=401, **held_out)
    assert load_evaluation_data(config).bytes_per_target == 0


def test_an_id_beyond_the_vocabulary_is_refused_at_the_start(tmp_path):
    np.array([*[7] * 5000, 300, 1], "<u2").tofile(tmp_path / "a.bin")
    write_tokenizer(tmp_path / "tokenizer.json")
    for setting in {"vocab_size": 300}, {"tokenizer_path": tmp_path / "tokenizer.json"}:
        with pytest.raises(
            InputError, match=r"a\.bin gives the id 300, beyond a vocabulary of 300"
        ):
            load(tmp_path, tmp_path / "a.bin", **setting)


def test_bytes_are_not_mixed_with_another_vocabulary(tmp_path):
    np.array([1, END], "<u2").tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match=r"b\.jsonl would be read as bytes"):
        load(tmp_path, tmp_path / "a.bin", eval_files=write(tmp_path / "b.jsonl", ["text"]))


@pytest.mark.parametrize("victim", ["llmc.bin", "megatron.bin", "megatron.idx", "nanogpt.bin"])
def test_a_cut_off_token_file_is_refused(tmp_path, victim):
    write_llmc(tmp_path / "llmc.bin", range(9))
    write_megatron(tmp_path / "megatron", [[[1, 2, 3]]])
    np.arange(9, dtype="<u2").tofile(tmp_path / "nanogpt.bin")
    lost = 1 if victim == "nanogpt.bin" else 2
    os.truncate(tmp_path / victim, (tmp_path / victim).stat().st_size - lost)
    with pytest.raises(InputError, match=f"{victim}, the end: .*cut off"):
        load(tmp_path, tmp_path / victim)


@pytest.mark.parametrize("value", [-8, 10**12])
@pytest.mark.parametrize("entry", [0, 1, 3, 4, 5, 6])  # three sequences' offsets, then documents'
def test_a_megatron_index_with_a_damaged_offset_is_refused(tmp_path, entry, value):
    write_megatron(tmp_path / "a", [[[1, 2]], [[3, 4]], [[5, 6]]])
    index = bytearray((tmp_path / "a.idx").read_bytes())
    np.frombuffer(index, "<i8", offset=len(index) - 7 * 8)[entry] = value
    (tmp_path / "a.idx").write_bytes(index)
    with pytest.raises(InputError, match=r"a\.idx, the offsets: .*damaged"):
        load(tmp_path, tmp_path / "a")


def test_bare_32_bit_ids_are_not_misread(tmp_path):
    np.arange(1000, 100_000, 100, dtype="<i4").tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match="32-bit ids"):
        load(tmp_path, tmp_path / "a.bin")
