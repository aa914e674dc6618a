"""Each format, as programs write it and as people save it."""

import codecs
import gzip
import json
import lzma
import os
import re

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data import shards
from durax.data.formats import json_records, streams, text
from durax.data.rows import Rows
from tests.data.corpora import (
    DOCUMENTS,
    all_rows,
    assert_holds,
    byte_ids,
    json_lines,
    load,
    prepare,
    write,
    write_megatron,
    write_records,
    write_tokenizer,
)
from tests.data.reading import assert_reads, documents, refusal, summary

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
    assert_reads(tmp_path, path, DOCUMENTS)


@pytest.mark.parametrize("ending", ENDINGS)
def test_null_and_empty_texts_are_skipped_and_counted(tmp_path, ending):
    path = write(tmp_path / f"a.{ending}", [None, "one", "", "two", None])
    assert "2 documents, 10 tokens, 3 empty documents skipped" in summary(tmp_path, path)
    assert_reads(tmp_path, path, ["one", "two"])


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
    book = "\n\n".join(DOCUMENTS)
    (tmp_path / "a.jsonl").write_bytes(SAVED[way](CLEAN))
    (tmp_path / "b.txt").write_bytes(SAVED[way](f"{book}\n".encode()))
    assert_reads(tmp_path, tmp_path / "*.*", [*DOCUMENTS, book])


@pytest.mark.parametrize(
    ("ending", "compress"), [("", bytes), (".gz", gzip.compress), (".zst", zstandard.compress)]
)
def test_files_joined_with_cat_read_as_one(tmp_path, ending, compress):
    path = tmp_path / f"a.jsonl{ending}"
    path.write_bytes(compress(codecs.BOM_UTF8 + CLEAN + b" \n\n") * 3)
    assert_reads(tmp_path, path, DOCUMENTS * 3)


@pytest.mark.parametrize(
    ("ending", "shard_bytes"), [("jsonl", 1), ("jsonl", 64), ("jsonl", 333), ("parquet", 200)]
)
def test_a_large_file_splits_into_shards_with_each_document_once(
    tmp_path, monkeypatch, ending, shard_bytes
):
    texts = ["a", "bc", "d"] if shard_bytes == 1 else DOCUMENTS
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    assert_reads(tmp_path, write(tmp_path / f"a.{ending}", texts), texts)
    assert len(list(tmp_path.glob("out/token_cache/shards/*"))) > 1


def test_an_error_in_a_later_shard_names_the_files_own_line(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)
    (tmp_path / "a.jsonl").write_bytes(CLEAN + b"\n{oops\n" + CLEAN)
    assert re.search(r"a\.jsonl, line 7: broken JSON", refusal(tmp_path, tmp_path / "a.jsonl"))


def test_several_columns_are_joined_by_a_line_break(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "b", "title": "t"}\n{"body": "c", "title": null}')
    assert_reads(tmp_path, tmp_path / "a.jsonl", ["t\nb", "c"], train_data_columns="[title,body]")


@pytest.mark.parametrize("kind", ["large_string", "binary", "dictionary"])
def test_parquet_text_of_any_string_type(tmp_path, kind):
    column = pyarrow.array(DOCUMENTS)
    column = column.dictionary_encode() if kind == "dictionary" else column.cast(kind)
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    assert_reads(tmp_path, tmp_path / "a.parquet", DOCUMENTS)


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
        ("a.jsonl.zst", CLEAN, "line 1: the Zstandard archive is cut off or damaged"),
        *[
            (f"a.{ending}", LFS_POINTER, "line 1: this is a Git LFS")
            for ending in [*ENDINGS, "bin"]
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_content_exits_2_with_the_file_and_line(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert f"{tmp_path / name}, {expected}" in refusal(tmp_path, tmp_path / name)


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
def test_a_wrong_column_lists_those_present(tmp_path, ending, expected):
    path = write(tmp_path / f"a.{ending}", DOCUMENTS, column="content")
    assert f"{path}, {expected}" in refusal(tmp_path, path)
    assert_reads(tmp_path, path, DOCUMENTS, train_data_columns="content")


@pytest.mark.parametrize("ending", ["parquet", "arrow", "array_record"])
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_a_cut_off_table_is_refused(tmp_path, ending, kept):
    path = write(tmp_path / f"a.{ending}", DOCUMENTS)
    os.truncate(path, int(path.stat().st_size * kept) + 1)
    message = refusal(tmp_path, path)
    assert str(path) in message and "cut off" in message


def test_bad_records_in_tables_name_their_place(tmp_path):
    column = pyarrow.array([b"good", b"caf\xe9"]).view(pyarrow.string())
    pyarrow.parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
    assert "row 2: `text` is not valid UTF-8" in refusal(tmp_path, tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], ["text"] * 2), tmp_path / "b.parquet")
    assert "exists 2 times" in refusal(tmp_path, tmp_path / "b.parquet")
    write_records(tmp_path / "a.array_record", [b"plain text"])
    assert "record 1: this record is not a tf.Example" in refusal(
        tmp_path, tmp_path / "a.array_record"
    )


def test_an_endless_line_is_refused_before_it_is_all_read(tmp_path):
    # 100 GB of one line: reading it all would outlast any test run.
    frame = zstandard.compress(b"a" * 100_000_000)
    (tmp_path / "a.jsonl.zst").write_bytes(zstandard.compress(CLEAN) + frame * 1000)
    assert "line 6: a record may hold 64 MiB" in refusal(tmp_path, tmp_path / "a.jsonl.zst")


@pytest.mark.parametrize(("ending", "place"), [("parquet", "row"), ("array_record", "record")])
def test_the_record_limit_holds_in_tables(tmp_path, monkeypatch, ending, place):
    monkeypatch.setattr(streams, "MAX_RECORD_BYTES", 100)
    path = write(tmp_path / f"a.{ending}", DOCUMENTS)
    assert f"{place} 4: a record may hold" in refusal(tmp_path, path)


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
    for page, record in zip(texts, records, strict=True):
        # The record's other features are a short address and a few headers.
        assert page.encode("latin-1") in record and len(record) - len(page) < 1000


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
    assert "Save it as JSON Lines" in refusal(tmp_path, tmp_path / "a.json")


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
        assert "data_encoding" in refusal(tmp_path, tmp_path / name)
    assert_reads(tmp_path, tmp_path / "*.*", ["café €5", "é", "ß", "naïve"], data_encoding=encoding)


def test_bytes_that_the_named_encoding_lacks_are_located(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\ntwo \x81")
    assert "line 2: this is not valid cp1252" in refusal(
        tmp_path, tmp_path / "a.txt", data_encoding="windows-1252"
    )
    assert re.search(
        "data_encoding=utf-16 can't read this file",
        refusal(tmp_path, tmp_path / "a.txt", data_encoding="utf-16"),
    )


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
            message = refusal(tmp_path, folder, max_bad_documents=limit)
            assert re.search(rf"a\.jsonl, line 2: .*max_bad_documents={limit}", message)
            continue
        assert_reads(tmp_path, folder, ["one", "two"], max_bad_documents=limit)
        assert "passed over: 3" in caplog.text
        assert "a.jsonl, line 3: there is no" in caplog.text and "b.csv, line 2" in caplog.text
    assert "3 broken records" in summary(tmp_path, folder, max_bad_documents=3)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('id, text\n1, "a, b"\n2, "she said ""hi"""\n3, bare\n', ["a, b", 'she said "hi"', "bare"]),
        ('id,text\n1, "a, b"\n2, kept space\n', ["a, b", " kept space"]),
        ('id,text\n1," ""a"""\n2,"two\nlines, 5"\n', [' "a"', "two\nlines, 5"]),
    ],
    ids=["typed", "one typed row", "written by a program"],
)
def test_the_quotes_of_csv_stay_out_of_the_text(tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert_reads(tmp_path, tmp_path / "a.csv", expected)


@pytest.mark.parametrize(("name", "gap"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_quote_that_seems_to_swallow_rows_needs_csv_quoting(tmp_path, name, gap):
    (path := tmp_path / name).write_text('id|text\n1|"Late\n2|Asleep\n3|Over"\n'.replace("|", gap))
    message = refusal(tmp_path, path, max_bad_documents=9)
    assert (
        "line 2: a quote opens a cell that runs to line 4" in message and "csv_quoting" in message
    )
    assert_reads(tmp_path, path, [f"Late\n2{gap}Asleep\n3{gap}Over"], csv_quoting=True)
    assert_reads(tmp_path, path, ['"Late', "Asleep", 'Over"'], csv_quoting=False)


def test_no_tolerance_passes_over_the_rows_behind_an_open_quote(tmp_path):
    (tmp_path / "a.csv").write_text('text\nfirst\n"never closed\nsecond\nthird\n')
    assert "line 3: broken quoting" in refusal(tmp_path, tmp_path / "a.csv", max_bad_documents=9)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("one\n</s>\ntwo\n</s>\n", ["one", "two"]),
        ("</s>\none\r\n</s> \r\n</s>\n\ntwo", ["one", "two"]),
        ("one</s>", ["one"]),
        ("one</s> \n", ["one"]),
        ("a</s>b</s>\nc\n</s>d", ["a</s>b</s>\nc\n</s>d"]),
    ],
)
def test_the_eos_spelling_ends_a_document_on_its_own_line_or_at_the_end(
    tmp_path, name, content, expected
):
    library = write_tokenizer(tmp_path / "tokenizer.json")
    library.encode_special_tokens = True
    path = write(tmp_path / "data" / name, [content])
    ids = [[1, *library.encode(each).ids, 0] for each in expected]
    assert documents(tmp_path, path, tokenizer_path=tmp_path) == ids


def test_an_eos_that_is_spelled_out_counts_without_add_eos(tmp_path):
    library = write_tokenizer(tmp_path / "tokenizer.json")
    path = write(tmp_path / "a.jsonl", ["one</s>", "\ntwo\n"])
    one, two = ([1, *library.encode(each).ids] for each in ("one", "\ntwo\n"))
    assert documents(tmp_path, path, tokenizer_path=tmp_path, add_eos=False) == [[*one, 0], two]


def test_document_separator(tmp_path):
    content = "one\n<|endoftext|>\ntwo\n\nthree<|endoftext|>"
    (path := tmp_path / "a.txt").write_bytes(content.replace("\n", "\r\n").encode())
    assert_reads(tmp_path, path, [content])
    assert_reads(tmp_path, path, ["one", "two\n\nthree"], document_separator="<|endoftext|>")
    assert_reads(tmp_path, path, content.split("\n\n"), document_separator=r"\n\n")
    message = refusal(tmp_path, path, document_separator="xyz")
    assert re.search("document_separator=xyz.*nowhere in the text", message)


@settings(derandomize=True, deadline=None)
@given(fragments=st.lists(st.text("ab \n") | st.sampled_from(["E", "OS", "EOS", "a" * 50])))
def test_splitting_at_the_eos_does_not_depend_on_the_fragments(fragments):
    whole, apart = (
        ["".join(document) for document in text.split_at_eos(each, "EOS")]
        for each in (["".join(fragments)], fragments)
    )
    assert apart == whole
    assert (len(whole) > 1) == text.has_eos("".join(fragments), "EOS")


@settings(derandomize=True, deadline=None)
@given(fragments=st.lists(st.text("ab\n")), separator=st.text("ab\n", min_size=1, max_size=3))
def test_splitting_does_not_depend_on_the_fragments(fragments, separator):
    found = ["".join(document) for document in text.split(fragments, separator)]
    assert found == [each.strip("\n") for each in "".join(fragments).split(separator)]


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


def test_no_other_column_stands_in_for_a_mistyped_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "b", "prompt": "p", "completion": "c"}')
    assert "no column `bdy`, only: body, prompt, completion" in refusal(
        tmp_path, tmp_path / "a.jsonl", train_data_columns="bdy"
    )
