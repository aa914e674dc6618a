import itertools
import json
import os
import re
import struct
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data import shards
from durax.data.formats import token_files
from tests.data.corpora import load, write, write_megatron, write_tokenizer
from tests.data.reading import documents, refusal

END = 50256
NANOGPT = {"token_dtype": "uint16", "document_separator_id": END}


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())


@pytest.mark.parametrize("part_size", [1, 3, 1000])
def test_nanogpt_documents_share_their_separator(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(shards, "PART_SIZE", part_size)
    np.array([5, 6, END, 7, END, END, 8, 9, END], "<u2").tofile(tmp_path / "train.bin")
    expected = [[5, 6, END], [END, 7, END], [END, END], [END, 8, 9, END]]
    assert documents(tmp_path, tmp_path / "train.bin", **NANOGPT) == expected
    assert load(tmp_path, tmp_path / "train.bin", **NANOGPT).vocab_size == 50257
    assert not list(tmp_path.glob("out/**/*.zarr")), "token files are read in place"


@pytest.mark.parametrize(
    ("separator", "header"), [(END, ()), (128000, (20240801, 7, "<u4"))], ids=["gpt2", "llama3"]
)
def test_llmc(tmp_path, separator, header):
    ids = [[separator, *range(1000, 1500), separator], [separator, 3, 4]]
    write_llmc(tmp_path / "a.bin", ids[0] + ids[1][1:], *header)
    assert documents(tmp_path, tmp_path / "a.bin") == ids


def test_a_named_tokenizer_says_what_separates_documents(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json")
    np.array([5, 6, 0, 7, 8], "<u2").tofile(tmp_path / "a.bin")
    path, named = tmp_path / "a.bin", {"tokenizer_path": tmp_path, "token_dtype": "uint16"}
    assert documents(tmp_path, path, **named) == [[5, 6, 0], [0, 7, 8]]
    assert load(tmp_path, path, **named).vocab_size == 300
    assert documents(tmp_path, path, **named, document_separator_id=7) == [[5, 6, 0, 7], [7, 8]]
    assert documents(tmp_path, path, **named, document_separator_id=-1) == [[5, 6, 0, 7, 8]]


@pytest.mark.parametrize("pattern", ["web", "web.bin", "web.idx", "web.*", "*.bin"])
def test_megatron_by_any_of_its_names(tmp_path, pattern):
    write_megatron(tmp_path / "web", [[[1, 2], [3, 70000]], [[4, 5, 6]]], "<i4")
    assert documents(tmp_path, tmp_path / pattern) == [[1, 2, 3, 70000], [4, 5, 6]]


@pytest.mark.parametrize("pattern", ["web", "web.BIN", "web.IDX"])
def test_megatron_with_upper_case_extensions(tmp_path, pattern):
    write_megatron(tmp_path / "web", [[[1, 2]], [[4, 5, 6]]])
    for ending in ("bin", "idx"):
        (tmp_path / f"web.{ending}").rename(tmp_path / f"web.{ending.upper()}")
    assert documents(tmp_path, tmp_path / pattern) == [[1, 2], [4, 5, 6]]


def test_an_index_whose_tokens_are_missing_is_refused(tmp_path):
    for name in "ab":
        write_megatron(tmp_path / name, [[[1, 2]]])
    (tmp_path / "b.bin").unlink()
    assert f"{tmp_path}/b.idx has no format" in refusal(tmp_path, tmp_path)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=8).filter(lambda x: max(x) > 1),
    part_size=st.integers(2, 9),
)
def test_megatron_documents_of_any_length(tmp_path_factory, lengths, part_size):
    folder, ids = tmp_path_factory.mktemp("megatron"), itertools.count()
    written = [[next(ids) for _ in range(length)] for length in lengths]
    write_megatron(folder / "a", [[document] if document else [] for document in written])
    joined = []
    for document in filter(None, written):
        if joined and 1 in (len(document), len(joined[-1])):
            joined[-1] = joined[-1] + document
        else:
            joined.append(document)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "PART_SIZE", part_size)
        patch.setattr(token_files, "_SCAN_TOKENS", 3)
        assert documents(folder, folder / "a") == joined


def test_the_vocabulary_covers_the_held_out_file_too(tmp_path):
    np.array([1, 2, 300], "<u2").tofile(tmp_path / "train.bin")
    np.array([1, 2, 400], "<u2").tofile(tmp_path / "val.bin")
    held_out = {"eval_files": tmp_path / "val.bin", **NANOGPT}
    assert load(tmp_path, tmp_path / "train.bin", **held_out).vocab_size == 401


def test_an_id_beyond_the_vocabulary_is_refused_at_the_start(tmp_path):
    np.array([*[7] * 5000, 300, 1], "<u2").tofile(tmp_path / "a.bin")
    write_tokenizer(tmp_path / "tokenizer.json")
    for setting in {"vocab_size": 300}, {"tokenizer_path": tmp_path / "tokenizer.json"}:
        message = refusal(tmp_path, tmp_path / "a.bin", **setting, **NANOGPT)
        assert "a.bin gives the id 300, beyond a vocabulary of 300" in message


@pytest.mark.parametrize(("largest", "named"), [(END, {"tokenizer_path": "bytes"}), (64, {})])
def test_text_and_tasks_are_not_read_as_bytes_beside_another_vocabulary(tmp_path, largest, named):
    np.save(path := tmp_path / "a.npy", np.array([[1, 2], [1, largest]]))
    text = write(tmp_path / "b.jsonl", ["text"])
    assert "b.jsonl would be read as bytes" in refusal(tmp_path, path, eval_files=text, **named)
    tasks = {"eval_tasks": text, "eval_interval": 1}
    assert "would be scored as bytes" in refusal(tmp_path, path, **tasks, **named)


def test_bytes_can_be_named_as_the_tokenizer_of_ids_that_fit(tmp_path):
    np.save(path := tmp_path / "a.npy", np.array([[1, 64]]))
    text = write(tmp_path / "b.jsonl", ["text"])
    named = {
        "eval_files": text,
        "eval_tasks": str(text),
        "eval_interval": 1,
        "tokenizer_path": "bytes",
    }
    assert load(tmp_path, path, **named).vocab_size == 258


@pytest.mark.parametrize("victim", ["llmc.bin", "megatron.bin", "megatron.idx", "nanogpt.bin"])
def test_a_cut_off_token_file_is_refused(tmp_path, victim):
    write_llmc(tmp_path / "llmc.bin", range(9))
    write_megatron(tmp_path / "megatron", [[[1, 2, 3]]])
    np.arange(9, dtype="<u2").tofile(tmp_path / "nanogpt.bin")
    lost = 1 if victim == "nanogpt.bin" else 2
    os.truncate(tmp_path / victim, (tmp_path / victim).stat().st_size - lost)
    assert re.search(
        f"{victim}, the end: .*cut off", refusal(tmp_path, tmp_path / victim, **NANOGPT)
    )


@pytest.mark.parametrize("value", [-8, 10**12])
@pytest.mark.parametrize("entry", [0, 1, 3, 4, 5, 6])  # three sequences' offsets, then documents'
def test_a_megatron_index_with_a_damaged_offset_is_refused(tmp_path, entry, value):
    write_megatron(tmp_path / "a", [[[1, 2]], [[3, 4]], [[5, 6]]])
    index = bytearray((tmp_path / "a.idx").read_bytes())
    np.frombuffer(index, "<i8", offset=len(index) - 7 * 8)[entry] = value
    (tmp_path / "a.idx").write_bytes(index)
    assert re.search(r"a\.idx, the offsets: .*damaged", refusal(tmp_path, tmp_path / "a"))


WIDE = np.random.default_rng(0).integers(2, 200_000, 4096)


@pytest.mark.parametrize("name", ["a.bin", "a.npy"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "int64"])
def test_bare_ids_need_token_dtype(tmp_path, name, dtype):
    ids = (WIDE % 65).astype(dtype)
    ids.tofile(path := tmp_path / name)
    assert "Set token_dtype" in refusal(tmp_path, path)
    assert documents(tmp_path, path, token_dtype=dtype) == [ids.tolist()]


@pytest.mark.parametrize("ids", [WIDE, WIDE % 3], ids=["large", "small"])
def test_wide_ids_are_not_read_in_halves(tmp_path, ids):
    ids.astype("<u4").tofile(tmp_path / "a.bin")
    assert "these are wider ids" in refusal(tmp_path, tmp_path / "a.bin", **NANOGPT)


@pytest.mark.parametrize("name", ["a.npy", "a.bin"])
@pytest.mark.parametrize("dtype", ["<u4", ">i4", "<i8"])
def test_numpys_header_gives_the_width_but_no_separator(tmp_path, name, dtype):
    with open(path := tmp_path / name, "wb") as file:
        np.save(file, np.array([5, END, 6, 7], dtype))
    assert "set document_separator_id" in refusal(tmp_path, path)
    assert documents(tmp_path, path, document_separator_id=-1) == [[5, END, 6, 7]]
    assert documents(tmp_path, path, **NANOGPT) == [[5, END], [END, 6, 7]]


def test_each_row_of_an_array_is_a_document(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "PART_SIZE", 7)
    np.save(tmp_path / "a.npy", rows := WIDE[:30].reshape(6, 5))
    assert documents(tmp_path, tmp_path / "a.npy") == rows.tolist()


@pytest.mark.parametrize(("code", "dtype"), [(4, "<i4"), (8, "<u2")])
def test_a_lit_gpt_chunk(tmp_path, code, dtype):
    ids = np.array(WIDE % 50_000, dtype)
    header = b"LITPKDS" + struct.pack("<QBQ", 1, code, len(ids))
    (tmp_path / "a.bin").write_bytes(header + ids.tobytes())
    assert documents(tmp_path, tmp_path / "a.bin", document_separator_id=-1) == [ids.tolist()]
    os.truncate(tmp_path / "a.bin", 1024)
    assert "its header promises" in refusal(tmp_path, tmp_path / "a.bin")


@pytest.mark.parametrize(
    ("save", "expected"),
    [
        (lambda file: np.savez(file, ids=WIDE), "a zip archive"),
        (lambda file: zipfile.ZipFile(file, "w").writestr("data.pkl", "ids"), "a zip archive"),
        (lambda file: file.write(np.array([2, 16, 20, 24, 7, 8], "<u4").tobytes()), "litdata"),
        (lambda file: np.save(file, WIDE / 2), "it holds float64"),
        (lambda file: np.save(file, WIDE.reshape(4, 4, -1)), r"of shape \(4, 4, 256\)"),
        (lambda file: np.save(file, WIDE.reshape(4, -1).T), "Fortran's order"),
        (lambda file: np.save(file, -WIDE), "token 1.*negative|negative"),
        (lambda file: file.write(b"\x93NUMPY\1\0\4\0{'de"), "is damaged"),
    ],
)
def test_other_packed_formats_are_refused_by_name(tmp_path, save, expected):
    with open(path := tmp_path / "chunk-0-0.bin", "wb") as file:
        save(file)
    assert re.search(expected, refusal(tmp_path, path, **NANOGPT))


def write_pieces(folder, written, cuts, name="web-{:05}-of-00002.bin"):
    write_megatron(folder / "web", [[document] for document in written], "<i4")
    content = (folder / "web.bin").read_bytes()
    (folder / "web.bin").unlink()
    for number, (start, stop) in enumerate(itertools.pairwise([0, *cuts, None])):
        (folder / name.format(number)).write_bytes(content[start:stop])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(cuts=st.lists(st.integers(1, 47), min_size=1, max_size=3).map(sorted))
def test_megatron_in_pieces_cut_at_any_byte(tmp_path_factory, cuts):
    folder = tmp_path_factory.mktemp("pieces")
    written = [[1, 2, 70000], [3, 4], [5, 6, 7, 8, 9], [10, 11]]
    write_pieces(folder, written, cuts)
    assert documents(folder, folder / "web") == written


@pytest.mark.parametrize("name", ["web-{:05}-of-00002.bin", "web.bin-{}-of-3"])
@pytest.mark.parametrize("pattern", ["", "web.idx", "web*"])
def test_megatron_in_pieces_by_any_name(tmp_path, caplog, name, pattern):
    (folder := tmp_path / "data").mkdir()
    write_pieces(folder, [[1, 2, 3], [4, 5, 6]], [8, 16], name)
    assert documents(tmp_path, folder / pattern) == [[1, 2, 3], [4, 5, 6]]
    assert not caplog.text
    (folder / name.format(1)).unlink()
    assert re.search(
        r"promises 24 bytes, and the 2 pieces hold 16", refusal(tmp_path, folder / pattern)
    )


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "arrow", "array_record"])
def test_ids_in_a_column(tmp_path, ending):
    written = [[0, 127, 128, 70000, 2**20], [], [9], [16383, 16384]]
    path = write(tmp_path / f"a.{ending}", written, column="tokens")
    assert "set tokenize_train_data=false" in refusal(tmp_path, path, train_data_columns="tokens")
    as_ids = {"train_data_columns": "tokens", "tokenize_train_data": False}
    assert documents(tmp_path, path, **as_ids) == written[::3]
    assert load(tmp_path, path, **as_ids).vocab_size == 2**20 + 1


@pytest.mark.parametrize(
    ("ids", "expected"), [([1, -100], "-100, which is no token's id"), ([1.5, 2], "whole numbers")]
)
def test_what_is_no_id_is_refused(tmp_path, ids, expected):
    assert re.search(
        f"line 2: .*{expected}",
        refusal(tmp_path, write(tmp_path / "a.jsonl", [[1, 2], ids]), tokenize_train_data=False),
    )


def write_table(path, record):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    else:
        path.write_text(json.dumps(record))
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        ({"labels": 1, "text": "not this"}, [5, 6, 0, 8]),
        ({"attention_mask": [0, 1, 1, 1]}, [6, 0, 8]),
        ({"attention_mask": [1, 1, 1, 0], "labels": [-100, -100, 0, -100]}, [5, -1, 0]),
        ({"labels": [5, 6, -100, 8]}, [5, 6, -1, 8]),
        ({"assistant_masks": [0, 1, 0, 1]}, [5, 6, -1, 8]),
        ({"completion_mask": [0, 0, 0, 1]}, [5, 6, 0, 8]),
    ],
)
def test_input_ids_are_read_with_their_masks_as_trl_reads_them(tmp_path, name, beside, expected):
    path = write_table(tmp_path / name, {"input_ids": [5, 6, 0, 8], **beside})
    assert documents(tmp_path, path, tokenize_train_data=False) == [expected]
    if "completion_mask" in beside:
        asked = {"tokenize_train_data": False, "sft_train_on_completion_only": True}
        assert documents(tmp_path, path, **asked) == [[5, -1, -1, 8]]


@pytest.mark.parametrize(
    ("labels", "expected"), [([6, 7, -100], "Are they shifted?"), ([6, 7], "2 entries for 3 ids")]
)
def test_labels_of_another_kind_are_refused(tmp_path, labels, expected):
    path = write_table(tmp_path / "a.jsonl", {"input_ids": [5, 6, 7], "labels": labels})
    assert expected in refusal(tmp_path, path, tokenize_train_data=False)


def test_a_store_of_the_text_does_not_stand_in_for_the_ids_beside_it(tmp_path):
    path = write_table(tmp_path / "a.jsonl", {"text": "a", "input_ids": [5, 6]})
    assert documents(tmp_path, path) == [[256, 97, 257]]
    assert documents(tmp_path, path, tokenize_train_data=False) == [[5, 6]]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_text_that_is_said_to_be_ids_is_refused(tmp_path, split):
    train, held_out = (write(tmp_path / f"{name}.jsonl", [name]) for name in "ab")
    message = refusal(tmp_path, train, eval_files=held_out, **{f"tokenize_{split}_data": False})
    assert f"Name their column with {split}_data_columns" in message
