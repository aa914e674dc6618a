import codecs
import gzip
import json
import lzma
import os

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from durax.data import shards
from durax.data.formats import records, streams
from durax.data.preparation import prepare_split
from durax.data.tokenizer import ByteTokenizer
from durax.errors import InputError
from tests.data.corpora import (
    DOCUMENTS,
    all_rows,
    assert_holds,
    byte_ids,
    files_config,
    json_lines,
    load,
    refusal,
    write,
    write_records,
)

ENDINGS = """
    txt txt.gz md jsonl json.gz jsonl.zst jsonl.bz2 csv tsv.xz parquet arrow
    array_record-00000-of-00001
""".split()
CLEAN = json_lines(DOCUMENTS)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_every_format_gives_the_same_rows(tmp_path, ending, case):
    path = write(tmp_path / "données [v2], mai" / f"my text.{case(ending)}", DOCUMENTS)
    assert_holds(load(tmp_path, path), byte_ids(DOCUMENTS))


@pytest.mark.parametrize("ending", ENDINGS)
def test_null_and_empty_texts_are_skipped_and_counted(tmp_path, ending):
    path = write(tmp_path / f"a.{ending}", [None, "one", "", "two", None])
    [corpus] = prepare_split(files_config(tmp_path, path), "train", ByteTokenizer({}))
    assert "2 documents, 10 tokens, 3 empty documents skipped" in corpus.summary()
    assert_holds(load(tmp_path, path), byte_ids(["one", "two"]))


SAVED = {
    "byte-order mark": lambda clean: codecs.BOM_UTF8 + clean,
    "CRLF": lambda clean: clean.replace(b"\n", b"\r\n"),
    "no final newline": lambda clean: clean[:-1],
    "blank lines at the ends": lambda clean: b"\n" + clean + b"\r\n\n",
}


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 18])
@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, monkeypatch, way, chunk_bytes):
    monkeypatch.setattr(streams, "_CHUNK_BYTES", chunk_bytes)
    text = "\n\n".join(DOCUMENTS)
    (tmp_path / "a.jsonl").write_bytes(SAVED[way](CLEAN))
    (tmp_path / "b.txt").write_bytes(SAVED[way](f"{text}\n".encode()))
    assert_holds(load(tmp_path, tmp_path / "*.*"), byte_ids([*DOCUMENTS, text]))


@pytest.mark.parametrize(
    ("ending", "compress"), [("", bytes), (".gz", gzip.compress), (".zst", zstandard.compress)]
)
def test_files_joined_with_cat_read_as_one(tmp_path, ending, compress):
    path = tmp_path / f"a.jsonl{ending}"
    path.write_bytes(compress(codecs.BOM_UTF8 + CLEAN + b" \n\n") * 3)
    assert_holds(load(tmp_path, path), byte_ids(DOCUMENTS * 3))


@pytest.mark.parametrize("pattern", ["corpus", "corpus/", "corpus/*", "corpus/**"])
def test_clutter_and_empty_shards_in_a_folder_change_nothing(tmp_path, pattern):
    folder = tmp_path / "corpus"
    write(folder / "a.jsonl", DOCUMENTS[:2])
    write(folder / "deeper/b.parquet", DOCUMENTS[2:])
    for name in ".DS_Store _SUCCESS README.md ._a.jsonl dataset_info.json notes.pdf".split():
        (folder / name).write_bytes(b"\0\xff")
    write(folder / "_temporary/c.jsonl", ["half-written"])
    for ending in [*ENDINGS, "bin"]:
        (folder / f"no-bytes.{ending}").touch()
        if ending != "bin":
            write(folder / f"no-documents.{ending}", [])
    assert_holds(load(tmp_path, pattern, dataset_path=tmp_path), byte_ids(DOCUMENTS))


def test_the_runs_own_files_inside_the_corpus_folder_are_no_data(tmp_path):
    write(tmp_path / "a.jsonl", DOCUMENTS)
    inside_the_run = write(tmp_path / "out/default/samples.jsonl", ["written by the run"])
    for _ in range(2):  # the second time, the store is there too
        assert_holds(load(tmp_path, tmp_path), byte_ids(DOCUMENTS))
    assert_holds(load(tmp_path, inside_the_run), byte_ids(["written by the run"]))


@pytest.mark.parametrize(
    ("ending", "shard_bytes"), [("jsonl", 1), ("jsonl", 64), ("jsonl", 333), ("parquet", 200)]
)
def test_a_large_file_splits_into_shards_with_each_document_once(
    tmp_path, monkeypatch, ending, shard_bytes
):
    documents = ["a", "bc", "d"] if shard_bytes == 1 else DOCUMENTS
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    assert_holds(load(tmp_path, write(tmp_path / f"a.{ending}", documents)), byte_ids(documents))
    assert len(list(tmp_path.glob("out/token_cache/shards/*"))) > 1


def test_an_error_in_a_later_shard_names_the_files_own_line(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    (tmp_path / "a.jsonl").write_bytes(CLEAN + b"\n{oops\n" + CLEAN)
    with pytest.raises(InputError, match=r"a\.jsonl, line 7: broken JSON"):
        load(tmp_path, tmp_path / "a.jsonl")


def test_several_columns_are_joined_by_a_line_break(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "b", "title": "t"}\n{"body": "c", "title": null}')
    data = load(tmp_path, tmp_path / "a.jsonl", train_data_columns=["title", "body"])
    assert_holds(data, byte_ids(["t\nb", "c"]))


@pytest.mark.parametrize("kind", ["large_string", "binary", "dictionary"])
def test_parquet_text_of_any_string_type(tmp_path, kind):
    column = pyarrow.array(DOCUMENTS)
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    assert_holds(load(tmp_path, tmp_path / "a.parquet"), byte_ids(DOCUMENTS))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", CLEAN + b'{"text": "cut', "line 6: broken JSON"),
        ("a.jsonl", b'\n\n"text"\n', "line 3: this is not a JSON object"),
        ("a.json", json.dumps([{"text": "a"}], indent=1).encode()[:-2], "line 4: broken JSON"),
        ("a.json", b'[{"text": "a"}, {"text": 5}]', "item 2: `text` should hold text"),
        ("a.jsonl", CLEAN + b'{"text": [5, 6]}', "line 6: the column holds a list of numbers"),
        ("a.csv", b'id,text\n1,"two\nlines"\n2,a, b\n', "line 4: this row has 3 cells"),
        ("a.csv", b"text\nno quotes, so two cells\n", "line 2: this row has 2 cells"),
        ("a.csv", b"id,text,more\n1,cut", "line 2: this row has 2 cells"),
        ("a.csv", b'text\n"never closed\nnext\n', "line 2: broken quoting"),
        ("a.csv", b"Title\nid,kind\n1,text\n", "line 1: there is no column `text`, only: Ti"),
        ("a.csv", b"text,text\na,b\n", "line 1: 2 columns are named `text`"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: this is not valid UTF-8"),
        ("a.csv", "text\na\n".encode("utf-16-le"), "line 1: this is not valid UTF-8"),
        ("a.txt", "plain words".encode("utf-16-le"), "line 1: every other byte is NUL"),
        ("a.txt", "два русских слова и ещё три".encode("utf-16-be"), "line 1: every other byte"),
        ("a.jsonl", gzip.compress(CLEAN), "the start: this is a gzip archive"),
        ("a.txt.bz2", b"BZh9 and no more", "line 1: the bzip2 archive is cut off or damaged"),
        ("a.txt.xz", lzma.compress(b"one\n")[:-4], "line 2: the xz archive is cut off"),
        ("a.jsonl", b'{"text": "a"}'.decode().encode("utf-16-le"), "line 1: this is not valid UTF"),
        ("a.jsonl", b"[" * 100_000, "line 1: unreadable JSON"),
        ("a.jsonl", CLEAN + b'{"text": 5}', "line 6: `text` should hold text, not int"),
        ("a.jsonl", CLEAN + b'{"text": "caf\xe9"}', "line 6: this is not valid UTF-8"),
        ("a.jsonl", CLEAN.decode().encode("utf-16"), "line 1: this is not valid UTF-8"),
        ("a.txt", b"one\r\ntwo\r\ncaf\xe9 noir\n", "line 3: this is not valid UTF-8"),
        ("a.txt", b"one\n\xe6\x97", "line 2: this is not valid UTF-8"),
        ("a.txt.gz", gzip.compress(b"one\ntwo\n")[:-4], "line 3: the gzip archive is cut off"),
        ("a.jsonl.gz", gzip.compress(CLEAN)[:-9], "line 6: the gzip archive is cut off"),
        ("a.jsonl.gz", CLEAN, "line 1: the gzip archive is cut off or damaged"),
        ("a.jsonl.zst", zstandard.compress(CLEAN)[:-1], "line 1: the Zstandard archive is cut off"),
        ("a.jsonl.zst", CLEAN, "line 1: the Zstandard archive is damaged"),
        *[
            (f"a.{ending}", LFS_POINTER, "line 1: this is a Git LFS")
            for ending in [*ENDINGS, "bin"]
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_content_exits_2_with_the_file_and_line(tmp_path, capsys, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert f"{tmp_path / name}, {expected}" in refusal(capsys, tmp_path, tmp_path / name)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("jsonl", "line 1: there is no column `text`, only: id, content."),
        ("parquet", "row 1: there is no column `text`, only: id, content."),
        ("csv", "line 1: there is no column `text`, only: id, content."),
        ("arrow", "row 1: there is no column `text`, only: id, content."),
        ("array_record", "record 1: there is no column `text`, only: content."),
    ],
)
def test_a_wrong_column_lists_those_present(tmp_path, capsys, ending, expected):
    path = write(tmp_path / f"a.{ending}", DOCUMENTS, column="content")
    assert f"{path}, {expected}" in refusal(capsys, tmp_path, path)
    assert_holds(load(tmp_path, path, train_data_columns="content"), byte_ids(DOCUMENTS))


@pytest.mark.parametrize("ending", ["parquet", "arrow", "array_record"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_a_cut_off_table_is_refused(tmp_path, capsys, ending, kept):
    path = write(tmp_path / f"a.{ending}", DOCUMENTS)
    os.truncate(path, int(path.stat().st_size * kept) + 1)
    message = refusal(capsys, tmp_path, path)
    assert str(path) in message and "cut off" in message


def test_bad_records_in_tables_name_their_place(tmp_path, capsys):
    column = pyarrow.array([b"good", b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    assert "row 2: `text` is not valid UTF-8" in refusal(capsys, tmp_path, tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], ["text"] * 2), tmp_path / "b.parquet")
    assert "exists 2 times" in refusal(capsys, tmp_path, tmp_path / "b.parquet")
    write_records(tmp_path / "a.array_record", [b"plain text"])
    assert "record 1: this record is not a tf.Example" in refusal(
        capsys, tmp_path, tmp_path / "a.array_record"
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("nothing/*.jsonl", "no file matches"),
        ("a.jsonl,a.jsonl", "joined with `;`"),
        ("a.pdf", "a.pdf has no format that Durax reads"),
        ("empty.jsonl", "there is no text in"),
        ("link.jsonl", "link.jsonl is not a file that this user can read"),
        ("a.jsonl,0.5;a.jsonl", "give every source a weight"),
        ("a.jsonl,-1;a.jsonl,2", "weights should be"),
        ("a.jsonl,nan", "weights should be"),
        (";", "has no file pattern"),
        (",0.7;a.jsonl,0.3", "has no file pattern"),
        ("", "Name the data with train_files"),
        ("builtin:web", "only builtin:code"),
        ("s3://bucket/a.jsonl", "neither a local path nor a gs://"),
    ],
)
def test_bad_patterns_are_refused(tmp_path, capsys, files, expected):
    write(tmp_path / "a.jsonl", DOCUMENTS)
    write(tmp_path / "empty.jsonl", [""])
    (tmp_path / "a.pdf").write_text("text\n")
    (tmp_path / "link.jsonl").symlink_to("gone")
    assert expected in refusal(capsys, tmp_path, files, f"dataset_path={tmp_path}")


def test_an_endless_line_is_refused_before_it_is_all_read(tmp_path, capsys):
    # 100 GB of one line: reading it all would outlast any test run.
    frame = zstandard.compress(b"a" * 100_000_000)
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(CLEAN) + frame * 1000)
    assert "line 6: a record may hold 64 MiB" in refusal(capsys, tmp_path, tmp_path / "a.jsonl.zst")


@pytest.mark.parametrize(("ending", "place"), [("parquet", "row"), ("array_record", "record")])
def test_the_record_limit_holds_in_tables(tmp_path, capsys, monkeypatch, ending, place):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 100)
    path = write(tmp_path / f"a.{ending}", DOCUMENTS)
    assert f"{place} 4: a record may hold" in refusal(capsys, tmp_path, path)


def test_the_built_in_text_needs_no_files(tmp_path):
    config = files_config(tmp_path, "builtin:held_out,1;builtin:manual,1", dataset_path=tmp_path)
    modules, manual = (c.identity() for c in prepare_split(config, "train", ByteTokenizer({})))
    assert (modules["name"], manual["name"], [*manual["files"]]) == (
        "held_out",
        "manual",
        ["topics.py"],
    )
    [default] = prepare_split(files_config(tmp_path, ""), "eval", ByteTokenizer({}))
    assert default.identity()["digest"] == modules["digest"]


def test_real_parquet_from_c4(tmp_path, test_data):
    texts = pyarrow.parquet.read_table(test_data / "c4/validation.parquet")["text"].to_pylist()
    data = load(tmp_path, test_data / "c4/validation.parquet", max_target_length=512)
    assert_holds(data, byte_ids(texts), length=512)


def test_real_array_records_from_c4(tmp_path, test_data):
    from array_record.python.array_record_module import ArrayRecordReader

    data = load(tmp_path, test_data / "c4/*.array_record*", max_target_length=512)
    _, targets, segments, _ = all_rows(data)
    texts = "".join(map(chr, targets[segments > 0].tolist())).split(chr(257))[:-1]
    paths = sorted(test_data.glob("c4/*.array_record*"))
    records = [record for path in paths for record in ArrayRecordReader(str(path)).read_all()]
    assert len(texts) == len(records) == 1000
    for text, record in zip(texts, records, strict=True):
        # The record's other features are a short address and a few headers.
        assert text.encode("latin-1") in record and len(record) - len(text) < 1000
