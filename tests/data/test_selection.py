"""Which files of a folder are read: every data file, and none that is held out."""

import json
import os
import shutil

import numpy as np
import pytest

import durax
from tests.data.corpora import DOCUMENTS, files_config, json_lines, write, write_megatron
from tests.data.reading import assert_reads, documents, refusal, rows, summary

ENDINGS = "txt txt.gz md jsonl json.gz jsonl.zst csv tsv.xz parquet arrow array_record".split()
SIDE_FILES = """
    .DS_Store _SUCCESS ._a.jsonl README.md LICENSE CHANGELOG.md SHA256SUMS dataset_info.json
    tokenizer.json tokenizer.model vocab.json merges.txt chat_template.jinja meta.pkl metadata.json
""".split()


@pytest.mark.parametrize("pattern", ["corpus", "corpus/", "corpus/*", "corpus/**"])
def test_side_files_and_empty_shards_change_nothing(tmp_path, caplog, pattern):
    folder = tmp_path / "corpus"
    write(folder / "a.jsonl", DOCUMENTS[:2])
    write(folder / "deeper/b.parquet", DOCUMENTS[2:])
    for name in SIDE_FILES:
        (folder / name).write_text('{"rows": 5}')
    write(folder / "_temporary/c.jsonl", ["half-written"])
    for ending in [*ENDINGS, "bin", "done"]:
        (folder / f"no-bytes.{ending}").touch()
    for ending in ENDINGS:
        write(folder / f"no-documents.{ending}", [])
    assert_reads(tmp_path, pattern, DOCUMENTS, dataset_path=tmp_path)
    assert "WARNING" not in caplog.text


def test_a_side_file_is_read_if_it_is_named_or_has_the_column(tmp_path):
    (tmp_path / "README.md").write_text("named")
    write(tmp_path / "corpus/metadata.json", ["has text"])
    assert_reads(tmp_path, "README.md;corpus", ["named", "has text"], dataset_path=tmp_path)


def test_subfolders_are_data_whatever_their_names(tmp_path):
    names = ["_2024", "license", "readme"]
    for name in [*names, "_temporary", "__pycache__", ".git"]:
        write(tmp_path / f"corpus/{name}/a.jsonl", [name])
    for pattern in "corpus", "corpus/*/*.jsonl":
        assert_reads(tmp_path, tmp_path / pattern, names)


def test_every_format_in_a_folder_is_read_whatever_its_size(tmp_path):
    write(tmp_path / "corpus/a.jsonl", DOCUMENTS)
    (tmp_path / "corpus/notes.md").write_text("b")
    assert_reads(tmp_path, tmp_path / "corpus", [*DOCUMENTS, "b"])


def test_token_files_of_every_kind_are_read_beside_their_tokenizer_and_caches(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_megatron(folder / "a", [[[1, 2, 70000]]], "<i4")
    np.save(folder / "a_1ns_shuffle_idx.npy", np.arange(9))
    np.save(folder / "b.npy", np.array([[3, 4]]))
    (folder / "merges.txt").write_text("a b\n" * 999)
    assert documents(tmp_path, folder) == [[1, 2, 70000], [3, 4]]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("part-1.jsonl.1", json_lines(["lost"]), "has no format that Durax reads"),
        ("raw/paper.pdf", b"%PDF", "has no format that Durax reads"),
        ("offsets.npy", b"\x93NUMPY", "may hold ids, or describe"),
        ("stats.csv", b"file,rows\na.json,5\n", "there is no column `text`, only: file, rows"),
        ("b.json", b'[{"content": "real"}]', "there is no column `text`, only: content"),
        ("b.jsonl", json_lines(["real"], "content"), "there is no column `text`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_in_doubt_is_named_until_it_is_excluded(tmp_path, name, content, problem):
    write((folder := tmp_path / "raw") / "a.jsonl", DOCUMENTS)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    message = refusal(tmp_path, folder)
    assert f"{folder}/{name}" in message and problem in message and "exclude_files" in message
    for excluded in name, folder / name, f"other;{name[0]}*":
        assert_reads(tmp_path, folder, DOCUMENTS, exclude_files=excluded)


def test_a_folder_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"text": DOCUMENTS}).save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    assert_reads(tmp_path, tmp_path / "saved", DOCUMENTS)


def test_the_runs_own_files_inside_the_corpus_folder_are_no_data(tmp_path):
    write(tmp_path / "a.jsonl", DOCUMENTS)
    inside_the_run = write(tmp_path / "out/default/samples.jsonl", ["written by the run"])
    for _ in range(2):  # the second time, the store is there too
        assert_reads(tmp_path, tmp_path, DOCUMENTS)
    assert_reads(tmp_path, inside_the_run, ["written by the run"])


@pytest.mark.parametrize("key", ["eval_files", "eval_tasks"])
def test_a_held_out_file_is_never_trained_on_under_any_name(tmp_path, key):
    write((folder := tmp_path / "corpus") / "a.jsonl", ["one"])
    held_out = write(folder / "val.jsonl", ["two"])
    shutil.copy(held_out, folder / "y.jsonl")
    (folder / "z.jsonl").symlink_to(held_out)
    assert_reads(tmp_path, folder, ["one", "two", "two", "two"])
    assert_reads(tmp_path, folder, ["one"], **{key: held_out})
    assert_reads(tmp_path, "corpus", ["one"], dataset_path=tmp_path, **{key: "corpus/v*"})
    on_purpose = {key: held_out, "eval_on_training_data": True}
    assert_reads(tmp_path, held_out, ["two"], **on_purpose)
    assert_reads(tmp_path, folder, ["one"], **on_purpose)
    assert f"since {held_out} is held out" in refusal(tmp_path, held_out, **{key: held_out})


def test_a_shard_that_only_starts_like_the_held_out_one_is_trained_on(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("x" * 70_000 + name)
    lines = summary(tmp_path, tmp_path / "*.txt", eval_files=tmp_path / "b.txt")
    assert ": 1 file, 1 document" in lines.splitlines()[0]


def test_a_held_out_megatron_file_is_left_out_with_its_index(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    write_megatron(folder / "train", [[[1, 2]]])
    write_megatron(folder / "val", [[[3, 4]]])
    assert documents(tmp_path, folder, eval_files=folder / "val") == [[1, 2]]


def test_an_empty_entry_of_eval_files_is_left_out_unless_all_are_empty(tmp_path, caplog):
    for name, text in {"a": "trained", "b": "held out", "empty": ""}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    lines = summary(tmp_path, "a.txt", dataset_path=tmp_path, eval_files="empty.txt;b.txt")
    assert "eval b:" in lines and "eval empty" not in lines
    assert "left out empty, which holds no text" in caplog.text
    message = refusal(tmp_path, "a.txt", dataset_path=tmp_path, eval_files="empty.txt")
    assert "there is no text in empty" in message


@pytest.mark.slow
def test_the_run_records_each_source_once(tmp_path):
    write((folder := tmp_path / "corpus") / "a.jsonl", DOCUMENTS)
    held_out = write(folder / "val.jsonl", ["held out"])
    (folder / "README.md").write_text("About it.")
    config = files_config(tmp_path, folder, eval_files=held_out, eval_interval=1)
    phases = [{"name": name, "steps": 1} for name in "abc"]
    for _ in range(2):
        with durax.Trainer(config.replace(phases=phases)) as trainer:
            record = json.loads((tmp_path / "out/default/data.json").read_text())
            assert trainer.step == 0
    train, scored = record["sources"]
    assert (record["version"], train["split"], scored["split"]) == (1, "train", "eval")
    assert (train["documents"], train["first_files"]) == (5, [f"{folder}/a.jsonl"])
    assert train["left_out"] == {
        "side files": {"count": 1, "first": [f"{folder}/README.md"]},
        "held-out files": {"count": 1, "first": [str(held_out)]},
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("nothing/*.jsonl", "no data file matches"),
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
        ("ftp://host/a.jsonl", "neither a local path nor"),
    ],
)
def test_bad_patterns_are_refused(tmp_path, files, expected):
    write(tmp_path / "a.jsonl", DOCUMENTS)
    write(tmp_path / "empty.jsonl", [""])
    (tmp_path / "a.pdf").write_text("text\n")
    (tmp_path / "link.jsonl").symlink_to("gone")
    assert expected in refusal(tmp_path, files, dataset_path=tmp_path)


def test_the_built_in_text_needs_no_files(tmp_path):
    mixture = rows(tmp_path, "builtin:held_out,1;builtin:manual,1", dataset_path=tmp_path)
    names = {row["source"]: os.path.basename(row["file"]) for row in mixture}
    assert (sorted(names), names["manual"]) == (["held_out", "manual"], "topics.py")
    held_out = summary(tmp_path, "builtin:held_out").splitlines()[0].partition(":")[2]
    assert f"eval python:{held_out}" in summary(tmp_path, "")
