"""Folders and records as they really come, and the warnings that they get."""

import json
import shutil

import numpy as np
import pyarrow
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data import shards
from durax.data.formats import json_records, text
from durax.data.preparation import prepare_split
from durax.data.rows import Rows
from durax.data.tokenizer import load_tokenizer
from durax.errors import InputError
from tests.data.corpora import (
    DOCUMENTS,
    assert_corpus_holds,
    byte_ids,
    files_config,
    json_lines,
    load,
    prepare,
    write,
    write_megatron,
)


def assert_reads(folder, files, documents, **settings):
    assert_corpus_holds(prepare(folder, files, **settings), byte_ids(documents))


def test_subfolders_are_data_whatever_their_names(tmp_path):
    names = ["_2024", "license", "readme"]
    for name in [*names, "_temporary", "__pycache__", ".git"]:
        write(tmp_path / f"corpus/{name}/a.jsonl", [name])
    for pattern in "corpus", "corpus/*/*.jsonl":
        assert_reads(tmp_path, tmp_path / pattern, names)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.json", b'{"rows": 5}'),
        ("metadata.json", b'{\n  "rows": 5\n}\n'),
        ("shards.json", b'["a.json"]'),
        ("stats.csv", b"file,rows\na.json,5\n"),
        ("offsets.npy", b"\0\1\2"),
        ("metadata.json", '{\n  "rows": 5\n}'.encode("utf-16")),
        ("metadata.json", '{"by": "Zoë"}'.encode("cp1252")),
        ("metadata.json", b'{"text": {"dtype": "string"}}'),
        pytest.param("vocab.json", json.dumps(dict.fromkeys(range(900))).encode(), id="large"),
        pytest.param("index.csv", b"file,rows\n" + b"a.json,5\n" * 900, id="long"),
        ("index.csv", "file,größe\na.json,5\n".encode("cp1252")),
        ("stats.csv", "file,rows\na.json,5\n".encode("utf-16")),
        ("stats.arrow", b"not Arrow"),
        ("NOTES.md", "café".encode("cp1252")),
        ("CHANGELOG.md", b"# Version 1"),
    ],
)
def test_a_file_that_describes_the_data_is_left_out_with_a_warning(tmp_path, caplog, name, content):
    write(tmp_path / "corpus/a.json", DOCUMENTS)
    (tmp_path / "corpus" / name).write_bytes(content)
    assert_reads(tmp_path, tmp_path / "corpus", DOCUMENTS)
    assert f"seem to describe the data, such as {tmp_path}/corpus/{name}" in caplog.text


def test_markdown_beside_text_is_data_unless_it_is_a_note(tmp_path, caplog):
    (folder := tmp_path / "corpus").mkdir()
    for name, content in {"a.txt": b"a", "b.md": b"b", "c.md": b"\xe9", "NOTES.md": b"n"}.items():
        (folder / name).write_bytes(content)
    assert_reads(tmp_path, folder, ["a", "b"])
    assert "left out 2 that seem to describe" in caplog.text


def test_ids_beside_a_short_text_are_the_data_and_embeddings_are_not(tmp_path, caplog):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "info.txt").write_text("Made on Monday.")
    np.save(folder / "t0.npy", np.arange(200, dtype="u2").reshape(1, -1))
    assert_corpus_holds(prepare(tmp_path, folder), [range(200)])
    assert "info.txt: a short text beside token files" in caplog.text
    np.save(folder / "t0.npy", np.ones(200))
    assert_reads(tmp_path, folder, ["Made on Monday."])


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("b.json", json.dumps([{"id": 0}, {"text": "real"}]), "item 1: there is no column `text`"),
        ("b.json", json.dumps([{"content": "real"}] * 500), "item 1: .*only: content"),
        ("b.csv", "id,content\n" + "1,real\n" * 500, "line 1: .*only: id, content"),
        ("b.csv", "version https://git-lfs.github.com", "line 1: this is a Git LFS pointer"),
    ],
    ids=["first item", "all items", "header", "pointer"],
)
def test_faulty_data_is_not_taken_for_a_description(tmp_path, name, content, problem):
    write(tmp_path / "corpus/a.csv", ["one row"])
    (tmp_path / "corpus" / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}, {problem}"):
        prepare(tmp_path, tmp_path / "corpus")


@pytest.mark.parametrize("packing", [True, False])
def test_an_empty_entry_of_eval_files_is_left_out_unless_all_are_empty(tmp_path, caplog, packing):
    def names(files):
        config = files_config(tmp_path, "", dataset_path=tmp_path, eval_files=files)
        corpora = prepare_split(
            config.replace(packing=packing), "eval", load_tokenizer(config.data)
        )
        return [corpus.source.name for corpus in corpora]

    (tmp_path / "b.txt").write_text("held out")
    (tmp_path / "empty.txt").touch()
    assert names("empty.txt;b.txt") == ["b"]
    assert "left out empty, which holds no text" in caplog.text
    with pytest.raises(InputError, match="there is no text in empty"):
        names("empty.txt")


def test_no_other_column_stands_in_for_a_mistyped_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "b", "prompt": "p", "completion": "c"}')
    with pytest.raises(InputError, match="no column `bdy`, only: body, prompt, completion"):
        prepare(tmp_path, tmp_path / "a.jsonl", train_data_columns="bdy")


@pytest.mark.parametrize(("between", "is_warned"), [("2\tsecond row", True), ("second", False)])
def test_tsv_rows_that_a_quote_joins_get_a_warning(tmp_path, caplog, between, is_warned):
    (tmp_path / "a.tsv").write_text(f'id\ttext\n1\t"Open quote\n{between}\n3\tinch 5"\n')
    prepare(tmp_path, tmp_path / "a.tsv")
    assert ("a.tsv, line 2: a quote opens a cell that runs to line 4" in caplog.text) == is_warned


def test_tasks_need_the_tokenizer_of_token_files(tmp_path):
    for largest in 99, 999:
        np.save(tmp_path / f"{largest}.npy", np.array([[1, largest]]))
    asked = {"eval_tasks": "arc.jsonl", "eval_interval": 1, "vocab_size": -1}
    assert load(tmp_path, tmp_path / "99.npy", **asked, tokenizer_path="bytes").vocab_size == 258
    for name, named in ("99.npy", {}), ("999.npy", {"tokenizer_path": "bytes"}):
        with pytest.raises(InputError, match="would be scored as bytes"):
            load(tmp_path, tmp_path / name, **asked, **named)


def test_json_lines_with_the_wrong_column_are_never_taken_for_a_description(tmp_path):
    write(tmp_path / "corpus/a.json", DOCUMENTS)
    write(tmp_path / "corpus/b.json", DOCUMENTS, column="content")
    with pytest.raises(InputError, match=r"b\.json, line 1: there is no column"):
        prepare(tmp_path, tmp_path / "corpus")


def test_notes_and_caches_beside_token_files_are_left_out(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_megatron(folder / "web", [[[1, 2, 70000]]], "<i4")
    np.save(folder / "web_shuffle_idx.npy", np.arange(9))
    (folder / "NOTES.md").write_text("Made with our own tokenizer.")
    assert_corpus_holds(prepare(tmp_path, folder), [[1, 2, 70000]])


def test_a_folder_from_save_to_disk(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": DOCUMENTS}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    assert_reads(tmp_path, tmp_path / "saved", DOCUMENTS)
    assert not caplog.text


def test_arrows_file_form(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"text": DOCUMENTS}), tmp_path / "a.arrow")
    assert_reads(tmp_path, tmp_path / "a.arrow", DOCUMENTS)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("items", [DOCUMENTS, [{"text": document} for document in DOCUMENTS]])
def test_a_json_array_is_read_once_also_when_it_spans_shards(tmp_path, monkeypatch, items, indent):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 200)
    (tmp_path / "a.json").write_text(json.dumps(items, indent=indent), "utf-8-sig")
    assert_reads(tmp_path, tmp_path / "a.json", DOCUMENTS)


def test_a_json_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_VALUE_BYTES", 100)
    (tmp_path / "a.json").write_text(json.dumps(DOCUMENTS))
    with pytest.raises(InputError, match="Save it as JSON Lines"):
        prepare(tmp_path, tmp_path / "a.json")


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid;text\r\n1;"a, b\r\nc"\r\n;\r\n2;d\r\n',
        'sep=;\n\nid; text ;\n1;"a, b\nc";\n2;d;',
        'My corpus,,\n# by us, today\n,,\nID,Text,\n1,"a, b\nc",\n2,d,\n',
        'text\r"a, b\rc"\r\rd\r',
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert_reads(tmp_path, tmp_path / "a.csv", ["a, b\nc", "d"])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_data_encoding(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 8)
    contents = {
        "a.csv": "text\r\ncafé €5",
        "b.jsonl": '{"text": "é"}\n{"text": "ß"}',
        "c.txt": "naïve",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        with pytest.raises(InputError, match="data_encoding"):
            prepare(tmp_path, tmp_path / name)
    assert_reads(tmp_path, tmp_path / "*.*", ["café €5", "é", "ß", "naïve"], data_encoding=encoding)


def test_bytes_that_the_named_encoding_lacks_are_located(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo \x81")
    with pytest.raises(InputError, match="line 2: this is not valid cp1252"):
        prepare(tmp_path, tmp_path / "a.txt", data_encoding="windows-1252")
    with pytest.raises(InputError, match="data_encoding=utf-16 can't read this file"):
        prepare(tmp_path, tmp_path / "a.txt", data_encoding="utf-16")


def test_a_few_stray_nuls_stay_text(tmp_path):
    (tmp_path / "a.txt").write_text("a\0b\0\0\0\0\0\0")
    assert_reads(tmp_path, tmp_path / "a.txt", ["a\0b\0\0\0\0\0\0"])


def test_nan_is_empty_and_half_an_emoji_is_mended(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"text": NaN}\n{"text": "cut \\ud83d, whole \\ud83d\\ude42"}'
    )
    assert_reads(tmp_path, tmp_path / "a.jsonl", ["cut \ufffd, whole 🙂"])


def test_max_bad_documents_counts_over_all_shards_and_at_every_start(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.jsonl").write_bytes(json_lines(["one"]) + b'{"text": 5}\n{"body": "b"}\n')
    (folder / "b.csv").write_text('text\n"broken"quotes\ntwo\n')
    for limit in 1, 2, 3, 3, 0:
        caplog.clear()
        if limit < 3:
            with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*max_bad_documents={limit}"):
                prepare(tmp_path, folder, max_bad_documents=limit)
            continue
        corpus = prepare(tmp_path, folder, max_bad_documents=limit)
        assert_corpus_holds(corpus, byte_ids(["one", "two"]))
        assert "3 broken records" in corpus.summary() and "passed over: 3" in caplog.text
        assert "a.jsonl, line 3: there is no" in caplog.text and "b.csv, line 2" in caplog.text


def test_a_text_file_full_of_separators_is_offered_document_separator(tmp_path, caplog):
    content = "one\n<|endoftext|>\ntwo\n\nthree<|endoftext|>"
    (tmp_path / "a.txt").write_text(content)
    whole = prepare(tmp_path, tmp_path / "a.txt")
    assert_corpus_holds(whole, byte_ids([content]))
    assert "set document_separator='<|endoftext|>'" in caplog.text
    caplog.clear()
    split = prepare(tmp_path, tmp_path / "a.txt", document_separator="<|endoftext|>")
    assert_corpus_holds(split, byte_ids(["one", "two\n\nthree"]))
    assert not caplog.text and split.identity()["digest"] != whole.identity()["digest"]


def test_a_blank_line_as_the_separator_and_one_that_never_occurs(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\n\r\ntwo\r\nlines")
    assert_reads(tmp_path, tmp_path / "a.txt", ["one", "two\nlines"], document_separator=r"\n\n")
    prepare(tmp_path, tmp_path / "a.txt", document_separator="===")
    assert "document_separator='===' is nowhere" in caplog.text


@settings(derandomize=True, deadline=None)
@given(fragments=st.lists(st.text("ab\n")), separator=st.text("ab\n", min_size=1, max_size=3))
def test_splitting_does_not_depend_on_the_fragments(fragments, separator):
    documents = ["".join(document) for document in text.split(fragments, separator)]
    assert documents == [each.strip("\n") for each in "".join(fragments).split(separator)]


def test_a_held_out_file_among_the_training_files_is_named(tmp_path, caplog):
    write(tmp_path / "corpus/train.jsonl", ["one"])
    held_out = write(tmp_path / "val.jsonl", ["two"])
    prepare(tmp_path, tmp_path / "corpus", eval_files=held_out)
    assert not caplog.text
    copy = shutil.copy(held_out, tmp_path / "corpus/z.jsonl")
    prepare(tmp_path, tmp_path / "corpus", eval_files=held_out)
    assert f"train_files also matches {held_out} of eval_files (as {copy})" in caplog.text


@pytest.mark.parametrize("part_size", [7, 1000])
def test_each_pair_is_traced_to_its_file(tmp_path, monkeypatch, part_size):
    monkeypatch.setattr(shards, "PART_SIZE", part_size)
    monkeypatch.setattr("durax.data.tokenizer.Tokenizer.piece_characters", 4)
    files = {
        "a.jsonl": ["a few words here", "b"],
        "b.jsonl": [""],
        "c.csv": ["cc"],
        "d.jsonl": ["d"],
    }
    expected = []
    for name, texts in files.items():
        path = write(tmp_path / "corpus" / name, texts)
        expected += [str(path)] * sum(len(each) + 1 for each in texts if each)
    write_megatron(tmp_path / "corpus/e", [[[1, 2, 3]]])
    expected += [f"{tmp_path}/corpus/e.bin"] * 2
    rows = Rows(prepare(tmp_path, tmp_path / "corpus"), 1, packing=True)
    assert rows.files(np.arange(rows.count), np.arange(rows.count) + 1) == expected
