"""Whole conversations, changes of length and the sources' names, through a run's phases."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.config.phases import read_phases
from durax.data import shards
from durax.data.datasets import load_data_of_phases
from durax.data.held_out import load_evaluation_data
from durax.data.order.timeline import Timeline
from durax.data.packing import pack
from durax.errors import InputError
from tests.data.corpora import DOCUMENTS, files_config, load, prepare, write

SIZES = [9 + (7 * number) % 24 for number in range(60)]


def write_chats(path, sizes=SIZES):
    """Each conversation has this many targets, and starts with its own number."""
    pairs = [
        {"prompt": f"{number:03}", "completion": "c" * (size - 4)}
        for number, size in enumerate(sizes)
    ]
    path.write_text("\n".join(map(json.dumps, pairs)))
    return path


def segments_of(batch):
    """The inputs of each segment."""
    for inputs, _, segment_ids, positions in zip(*batch, strict=True):
        for segment_id in range(1, segment_ids.max() + 1):
            own = segment_ids == segment_id
            assert positions[own].tolist() == list(range(own.sum()))
            yield inputs[own].tolist()


def chats_in(batch):
    """The number and size of each conversation that starts in these rows."""
    return [(int(bytes(ids[1:4])), len(ids)) for ids in segments_of(batch) if ids[0] == 256]


def datasets_of(folder, files, *phases, **overrides):
    named = [{"name": f"p{number}", "steps": 1} | phase for number, phase in enumerate(phases)]
    config = files_config(folder, files, phases=named, enable_data_shuffling=True, **overrides)
    return load_data_of_phases(read_phases(config))


def lengths(*each):
    return [{"max_target_length": length} for length in each]


def next_step(timeline, step, rows, data):
    """The timeline with this step added, as a checkpoint would store it, and the step's rows."""
    stored = json.dumps(timeline.changed(step - 1, rows, data.spec).to_json())
    timeline = Timeline.from_json(json.loads(stored))
    segment = timeline.segment_of(step)
    batch = data.along(segment.mixture, segment.end).rows(segment.row_after(step - 1), rows)
    return timeline, batch


@settings(derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 64), min_size=1, max_size=60),
    shorter=st.lists(st.sampled_from([8, 16, 24, 32]), unique=True),
)
def test_no_row_of_any_length_cuts_a_document_that_fits_it(sizes, shorter):
    placed, end = list(pack(sizes, [*shorter, 64])), 0
    assert sorted(number for number, _ in placed) == list(range(len(sizes)))
    for number, start in placed:
        assert start >= end
        end = start + sizes[number]
        for length in (*shorter, 64):
            assert sizes[number] > length or start // length == (end - 1) // length


@pytest.mark.parametrize("lengths", [[2048], [2048, 16384]])
@pytest.mark.parametrize("median", [100, 600, 1000])
def test_rows_are_nearly_as_few_as_any_packing_needs(lengths, median):
    sizes = np.random.default_rng(0).lognormal(np.log(median), 0.7, 5000).astype(int) + 1
    sizes = sizes[sizes <= 2048].tolist()
    rows = 1 + max(position for _, position in pack(sizes, lengths)) // 2048
    # Two documents of over half a row never share one.
    assert rows < 1.04 * max(sum(sizes) / 2048, sum(size > 1024 for size in sizes))


def test_the_packing_never_changes():
    """Checkpoints hold a position in it. If this fails, mend the code, not the numbers."""
    assert list(pack([3, 5, 4, 1, 7, 2], [8])) == [
        (0, 0),
        (1, 3),
        (2, 8),
        (5, 12),
        (3, 14),
        (4, 16),
    ]


@pytest.mark.parametrize("shard_bytes", [400, 10**6])
def test_an_epoch_and_an_evaluation_have_each_conversation_whole(
    tmp_path, monkeypatch, shard_bytes
):
    monkeypatch.setattr(shards, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    path = write_chats(tmp_path / "chat.jsonl")
    data = load(tmp_path, path, enable_data_shuffling=True)
    held_out = load_evaluation_data(files_config(tmp_path, "builtin:manual", eval_files=path))
    numbers = np.arange(data.total_rows)
    assert sorted(chats_in(data.take(numbers))) == list(enumerate(SIZES))
    assert sorted(chats_in(held_out.take(numbers))) == list(enumerate(SIZES))
    assert data.metrics(data.total_rows) == {"data/tokens": sum(SIZES), "data/epochs": 1}
    assert set(data.origins(numbers)) == {("chat", str(path))}


def test_a_conversation_longer_than_a_row_starts_one_and_its_rest_sees_no_other(tmp_path):
    data = load(tmp_path, write_chats(tmp_path / "chat.jsonl", [10, 40, 10]))
    batch = data.rows(0, data.total_rows)
    assert sorted(map(len, segments_of(batch))) == [8, 10, 10, 32]
    assert sorted(chats_in(batch)) == [(0, 10), (1, 32), (2, 10)]


def test_conversations_stay_whole_and_come_once_through_changes_of_length(tmp_path):
    path = write_chats(tmp_path / "chat.jsonl")
    timeline, seen = Timeline(), []
    datasets = datasets_of(tmp_path, path, *lengths(32, 128, 64, 32), num_epoch=1)
    for step, (rows, data) in enumerate(zip([4, 2, 3, 100], datasets, strict=True), 1):
        timeline, batch = next_step(timeline, step, rows, data)
        seen += chats_in(batch)
    assert sorted(seen) == list(enumerate(SIZES))


def test_conversations_keep_their_rows_when_a_later_phase_is_dropped(tmp_path):
    path = write_chats(tmp_path / "chat.jsonl")
    planned, _ = datasets_of(tmp_path, path, *lengths(32, 48))
    [edited] = datasets_of(tmp_path, path, *lengths(32))
    begun, _ = next_step(Timeline(), 1, 5, planned)
    np.testing.assert_array_equal(*(next_step(begun, 2, 50, data)[1] for data in (planned, edited)))


def test_a_length_that_conversations_were_not_packed_for_is_refused(tmp_path):
    path = write_chats(tmp_path / "chat.jsonl")
    begun, _ = next_step(Timeline(), 1, 5, *datasets_of(tmp_path, path, *lengths(64)))
    _, appended = datasets_of(tmp_path, path, *lengths(64, 32))
    with pytest.raises(InputError, match=r"packed for rows of 64.*allow_data_change"):
        next_step(begun, 2, 5, appended)


def test_a_run_that_cut_conversations_names_that_and_goes_on_with_permission(tmp_path):
    path = write_chats(tmp_path / "chat.jsonl")
    data = load(tmp_path, path)
    [source] = data.spec.sources
    as_released = data.spec._replace(sources=[source._replace(extent=sum(SIZES), row_lengths=())])
    begun = Timeline().changed(0, 5, as_released)
    trained = data.along(begun.segments[0].mixture, None).rows(0, 5)
    assert trained.segment_ids.all(), "its past steps are still shown as they were"
    with pytest.raises(InputError, match=r"cut the conversations of `chat`.*allow_data_change"):
        next_step(begun, 2, 100, data)
    _, batch = next_step(begun, 2, 100, load(tmp_path, path, allow_data_change=True))
    assert sorted(chats_in(batch)) == list(enumerate(SIZES))


def test_without_packing_a_new_length_is_refused_in_mid_epoch_only(tmp_path):
    path = write(tmp_path / "a.jsonl", ["one", "two", "six"])
    short, long = datasets_of(tmp_path, path, *lengths(32, 64), packing=False)
    with pytest.raises(InputError, match=r"would repeat text of `a`.*packing=false"):
        next_step(next_step(Timeline(), 1, 2, short)[0], 2, 3, long)
    timeline, _ = next_step(next_step(Timeline(), 1, 3, short)[0], 2, 3, long)
    assert timeline.segments[-1].mixture.metrics(3) == {"data/tokens": 24, "data/epochs": 2}


def names_of(folder, *mixtures):
    phases = [{"train_files": ";".join(f"{file},1" for file in files)} for files in mixtures]
    datasets = datasets_of(folder, "", *phases, dataset_path=folder)
    return [[source.name for source in data.spec.sources] for data in datasets]


def test_a_source_keeps_one_name_of_its_own_through_all_phases(tmp_path):
    web, code, math = (f"{name}/en/train.jsonl" for name in ("web", "code", "v1.5"))
    for file in web, code, math, "a.jsonl", "a.csv":
        write(tmp_path / file, [file])
    shutil.copy(tmp_path / web, tmp_path / "copy.jsonl")
    assert names_of(tmp_path, [web, code], [code, math], [f"./{math}", "copy.jsonl"]) == [
        ["web_en_train", "code_en_train"],
        ["code_en_train", "v1_5_en_train"],
        ["v1_5_en_train", "web_en_train"],
    ]
    appended = [["train"], ["code_en_train", "train"]]
    assert names_of(tmp_path, [web], [code, web]) == appended
    assert names_of(tmp_path, ["a.jsonl", "a.csv"], ["a.csv"]) == [["a_0", "a_1"], ["a_1"]]
    assert names_of(tmp_path, [web, "copy.jsonl"], ["copy.jsonl"]) == [["train", "copy"], ["copy"]]


def test_domains_are_named_in_any_alphabet(tmp_path):
    files = ["हिन्दी/test.jsonl", "中文/test.jsonl", "कि.jsonl", "की.jsonl"]
    for file in files:
        write(tmp_path / file, [file])
    config = files_config(tmp_path, "", eval_files=";".join(files), dataset_path=tmp_path)
    names = [domain.name for domain in load_evaluation_data(config).domains]
    assert names == ["हिन्दी_test", "中文_test", "कि", "की"]


def test_moved_files_keep_their_place_under_their_new_name(tmp_path):
    begun, _ = next_step(Timeline(), 1, 3, load(tmp_path, write(tmp_path / "a.jsonl", DOCUMENTS)))
    moved, _ = next_step(begun, 2, 3, load(tmp_path, write(tmp_path / "b.jsonl", DOCUMENTS)))
    [before], [after] = (each.segments[-1].mixture.cursors for each in (begun, moved))
    assert after == dataclasses.replace(before, name="b") and moved.segments[-1].row == 3


@pytest.mark.parametrize("other", [{"documents": ["a"]}, {"data_factory": "builtins:list"}])
def test_documents_beside_train_files_are_refused(tmp_path, other):
    with pytest.raises(InputError, match=r"train_files.*Give only one of the two"):
        prepare(tmp_path, write(tmp_path / "a.jsonl", DOCUMENTS), **other)
