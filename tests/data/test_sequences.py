"""A program's own documents."""

import itertools
import logging

import numpy as np
import pytest

from durax.data.preparation import prepare_split
from durax.data.sources import sequences
from durax.data.tokenizer import ByteTokenizer
from durax.errors import ConfigError, InputError
from tests.data.corpora import DOCUMENTS, assert_corpus_holds, byte_ids, files_config, prepare
from tests.data.test_prepare import prepare_as_hosts

ROWS = [{"id": object(), "text": text} for text in DOCUMENTS]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(sequences, "_BLOCK_DOCUMENTS", 2)


def test_documents_are_known_by_their_content_and_tokenized_once(tmp_path, caplog):
    first = prepare(tmp_path, "", DOCUMENTS)
    assert_corpus_holds(first, byte_ids(DOCUMENTS))
    with caplog.at_level(logging.INFO, "durax"):
        for same in ROWS, np.array(DOCUMENTS), [text.encode() for text in DOCUMENTS]:
            assert prepare(tmp_path, "", same).identity() == first.identity()
    assert "Tokenizing" not in caplog.text
    edited = prepare(tmp_path, "", [*DOCUMENTS[:-1], "other"])
    assert edited.identity()["digest"] != first.identity()["digest"]
    assert edited.files_at(np.array([0, edited.total("pairs") - 1])) == ["data[0:2]", "data[4:5]"]


def test_a_hugging_face_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": DOCUMENTS, "input_ids": byte_ids(DOCUMENTS)})
    assert_corpus_holds(prepare(tmp_path, "", rows), byte_ids(DOCUMENTS))
    as_ids = prepare(tmp_path, "", rows.with_format("numpy"), train_data_columns="input_ids")
    assert_corpus_holds(as_ids, byte_ids(DOCUMENTS))
    with pytest.raises(InputError, match="not a DatasetDict"):
        prepare(tmp_path, "", datasets.DatasetDict(train=rows))


def test_lists_of_ids_stay_as_they_are(tmp_path):
    documents = [[1, 2, 70000], np.array([3, 4], np.uint8), range(5, 9), []]
    corpus = prepare(tmp_path, "", documents)
    assert_corpus_holds(corpus, documents)
    assert corpus.has_token_files and not corpus.is_plain_text


def test_rows_are_read_as_those_of_files_are(tmp_path):
    padded = [{"text": "a", "input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}]
    assert_corpus_holds(prepare(tmp_path, "", padded), byte_ids(["a"]))
    assert_corpus_holds(prepare(tmp_path, "", padded, tokenize_train_data=False), [[5, 6, 7]])
    both = [{"text": "a", "prompt": "b", "completion": "c"}]
    assert_corpus_holds(prepare(tmp_path, "", both, use_sft=True), byte_ids(["bc"]))


def test_no_default_files_are_held_out_for_them(tmp_path):
    assert not prepare_split(files_config(tmp_path, ""), "eval", ByteTokenizer({}), documents=ROWS)


class Changing:
    def __init__(self):
        self.calls = itertools.count()

    def __len__(self):
        return 2

    def __getitem__(self, number):
        return f"call {next(self.calls)}"


@pytest.mark.parametrize(
    ("documents", "expected"),
    [
        ("one text", "not a str"),
        (iter(DOCUMENTS), "not a list_iterator"),
        ([], "not an empty one"),
        (["a", "b", 5], r"data\[2:3\], document 2: .*should hold text, not int"),
        ([{"body": "a"}], "there is no column `text`, only: body"),
        (Changing(), "differ between two readings"),
    ],
)
def test_what_is_not_documents_is_refused(tmp_path, documents, expected):
    with pytest.raises(InputError, match=expected):
        prepare(tmp_path, "", documents)


def rows(config):
    return ROWS[: config.max_target_length // 8]


def test_data_factory_is_called_with_the_config(tmp_path):
    corpus = prepare(tmp_path, "", data_factory="tests.data.test_sequences:rows")
    assert_corpus_holds(corpus, byte_ids(DOCUMENTS[:4]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("builtins:id", "not a int"),
        ("os:getcwd", "TypeError"),
        ("no.such:name", "could not import"),
    ],
)
def test_a_bad_data_factory_names_the_key(tmp_path, name, expected):
    with pytest.raises(ConfigError, match=f"data_factory={name}.*{expected}"):
        prepare(tmp_path, "", data_factory=name)


def test_hosts_divide_the_work_and_need_the_same_documents(tmp_path, monkeypatch):
    monkeypatch.setattr("durax.data.shards.SMALL_FILE_BYTES", 0)
    config = files_config(tmp_path, "", data_factory="tests.data.test_sequences:rows")
    prepare_as_hosts([config] * 2)
    assert len(list(tmp_path.glob("out/token_cache/shards/*"))) == 2
    assert_corpus_holds(prepare(tmp_path, "", DOCUMENTS[:4]), byte_ids(DOCUMENTS[:4]))
    with pytest.raises(InputError, match="data_factory is not the same on every host"):
        prepare_as_hosts([config, config.replace(max_target_length=16)])
