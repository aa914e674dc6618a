"""The order of a campaign's rows, by arithmetic alone: token i of a source is the number i."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data.order.mixture import MixtureSpec, SourceSpec, shares_of
from durax.data.order.shuffle import block_size, shuffled
from durax.data.order.timeline import Timeline, skips_of
from durax.errors import InputError

NAMES = "abc"
SIZES = st.tuples(*[st.integers(1, 400)] * 3)
PHASES = st.lists(
    st.fixed_dictionaries(
        {
            "steps": st.integers(1, 12),
            "rows": st.integers(1, 5),
            "length": st.sampled_from([4, 8, 12, 16, 20]),
            "weights": st.tuples(*[st.integers(0, 3)] * 3).filter(any),
        }
    ),
    min_size=1,
    max_size=5,
)


def spec(sizes, phase, identities=NAMES, seed=7, **options):
    chosen = [n for n in range(3) if phase["weights"][n]]
    shares = shares_of([phase["weights"][n] for n in chosen])
    sources = [
        SourceSpec(NAMES[n], identities[n], sizes[n], sizes[n], share, seed)
        for n, share in zip(chosen, shares, strict=True)
    ]
    return MixtureSpec(sources, phase["length"], **options)


def planned(sizes, phases, timeline=None, after=0):
    timeline, start = timeline or Timeline(), 0
    lengths = {phase["length"] for phase in phases}
    for phase in phases:
        if start + phase["steps"] > after:
            asked = spec(sizes, phase, run_lengths=lengths)
            timeline = timeline.changed(max(start, after), phase["rows"], asked)
        start += phase["steps"]
    return timeline


def rows_of(timeline, step):
    """Each row's source, start and stop."""
    segment = timeline.segment_of(step)
    numbers = segment.row_after(step - 1) + np.arange(segment.rows_per_step)
    rows, mixture = {}, segment.mixture
    for member, places, starts, stops in mixture.deal(numbers):
        name = mixture.cursors[mixture.members[member]].name
        rows |= {p: (name, int(a), int(b)) for p, a, b in zip(places, starts, stops, strict=True)}
    return [rows[place] for place in sorted(rows)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes=SIZES, phases=PHASES)
def test_every_token_comes_once_an_epoch_through_any_phases(sizes, phases):
    timeline, longest = planned(sizes, phases), max(phase["length"] for phase in phases)
    block = block_size({phase["length"] for phase in phases})
    lengths = [phase["length"] for phase in phases for _ in range(phase["steps"])]
    seen = {name: set() for name in NAMES}
    last_length, changes, trained = {}, dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
    for step, length in enumerate(lengths, 1):
        for name, start, stop in rows_of(timeline, step):
            size, tokens = sizes[NAMES.index(name)], set(range(start, stop))
            assert 0 < stop - start <= length and start // block == (stop - 1) // block
            changes[name] += last_length.get(name, length) != length
            if tokens & seen[name]:
                # A token may return only when all have come, less what new lengths left out.
                assert size - len(seen[name]) <= changes[name] * (longest - 1)
                # After a change of length, the epoch may have begun a row earlier than it shows.
                seen[name], changes[name] = set(), min(changes[name], 1)
            seen[name] |= tokens
            last_length[name] = length
            trained[name] += len(tokens)
        segment = timeline.segment_of(step)
        metrics = segment.mixture.metrics(segment.row_after(step), by_source=True)
        assert {name: metrics.get(f"data/{name}/tokens", 0) for name in NAMES} == trained


@settings(derandomize=True, deadline=None, max_examples=60)
@given(sizes=SIZES, phases=PHASES)
def test_with_one_length_no_token_is_ever_left_out(sizes, phases):
    timeline = planned(sizes, phases := [phase | {"length": 8} for phase in phases])
    counts = {name: np.zeros(size, int) for name, size in zip(NAMES, sizes, strict=True)}
    for step in range(1, 1 + sum(phase["steps"] for phase in phases)):
        for name, start, stop in rows_of(timeline, step):
            counts[name][start:stop] += 1
            assert np.ptp(counts[name]) <= 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(sizes=SIZES, phases=PHASES, share=st.floats(0, 1))
def test_a_timeline_planned_again_from_any_checkpoint_gives_the_same_rows(sizes, phases, share):
    straight, total = planned(sizes, phases), sum(phase["steps"] for phase in phases)
    step = int(share * total)
    saved = Timeline.from_json(json.loads(json.dumps(straight.until(step).to_json())))
    resumed = planned(sizes, phases, saved, after=step)
    assert all(rows_of(resumed, n) == rows_of(straight, n) for n in range(1, total + 1))


def test_new_weights_at_row_a_million_go_on_where_each_source_stood():
    sizes, before = (10**8,) * 3, {"steps": 1000, "rows": 1000, "length": 16, "weights": (9, 1, 0)}
    timeline = planned(sizes, [before, before | {"weights": (1, 1, 0)}])
    firsts = {name: start for name, start, _ in reversed(rows_of(timeline, 1001))}
    for number, (name, draws) in enumerate([("a", 900_000), ("b", 100_000)]):
        assert firsts[name] == 16 * shuffled(np.array([draws]), 10**8 // 16, number << 32 | 7)[0]


SHORT = {"steps": 3, "rows": 1, "length": 8, "weights": (1, 1, 0)}
LONG = SHORT | {"length": 16}


def epochs_of(timeline):
    mixture = timeline.segments[-1].mixture
    return [cursor.epochs(mixture.length) for cursor in mixture.cursors]


def test_a_longer_length_added_in_mid_epoch_needs_permission_and_an_epoch_to_spare():
    sizes = (64, 64, 64)
    begun = planned(sizes, [SHORT])
    with pytest.raises(InputError, match=r"=16 would repeat text of `a`.*blocks of 8.*allow_data"):
        begun.changed(3, 1, spec(sizes, LONG))
    with pytest.raises(InputError, match="raise num_epoch"):
        begun.changed(3, 1, spec(sizes, LONG, epochs=1, allow_data_change=True))
    assert epochs_of(begun.changed(3, 1, spec(sizes, LONG, allow_data_change=True))) == [1, 1]
    assert epochs_of(begun.changed(16, 1, spec(sizes, LONG))) == [1, 1], "at the epoch's end"


def test_unshuffled_text_goes_on_at_any_longer_length():
    sizes, alone = (100, 100, 100), {"weights": (1, 0, 0)}
    timeline = Timeline().changed(0, 1, spec(sizes, SHORT | alone, seed=None))
    timeline = timeline.changed(13 + 4, 1, spec(sizes, LONG | alone, seed=None))
    rows = [rows_of(timeline, step)[0][1:] for step in (17, 18, 19)]
    assert rows == [(24, 32), (32, 48), (48, 64)] and int(epochs_of(timeline)[0]) == 1


def test_changed_files_of_an_earlier_phase_need_permission():
    sizes = (64, 64, 64)
    begun = planned(sizes, [SHORT, SHORT | {"weights": (0, 0, 1)}])
    with pytest.raises(InputError, match=r"`a` in train_files has changed.*allow_data_change"):
        begun.changed(6, 1, spec(sizes, SHORT, "Abc"))
    allowed = begun.changed(6, 1, spec(sizes, SHORT, "Abc", allow_data_change=True))
    assert epochs_of(allowed) == [1, 1 / 8, 3 / 8]


@pytest.mark.parametrize("lengths", [(3072, 4096), (4096, 100_000), (2047, 2048), (16, 24, 64)])
def test_rows_are_full_at_lengths_that_do_not_divide_the_longest(lengths):
    phases = [{"steps": 1, "rows": 2000, "length": n, "weights": (1, 0, 0)} for n in lengths]
    timeline = planned((10**12,) * 3, phases)
    for step, length in enumerate(lengths, 1):
        sizes = [stop - start for _, start, stop in rows_of(timeline, step)]
        assert np.mean(sizes) > 0.989 * length


def test_the_stored_form_names_each_source_once():
    phases = [SHORT | {"rows": n, "weights": (n, 1, n % 2)} for n in range(1, 9)]
    timeline = planned((64, 64, 64), phases)
    stored = json.dumps(timeline.to_json())
    assert [stored.count(f'"name": "{name}"') for name in NAMES] == [1, 1, 1]
    assert Timeline.from_json(json.loads(stored)) == timeline


def test_version_1_of_the_stored_form_goes_on_with_its_own_blocks():
    """The release that stored this, for lengths of 12 and 16, went on with these rows."""
    cursor = {"name": "a", "identity": "a", "tokens": 400, "extent": 400, "seed": 7, "block": 16}
    cursors = [cursor | {"position": 0, "trained_tokens": 0}]
    blend = {"length": 12, "members": [0], "shares": [10**6], "cursors": cursors}
    stored = [{"step": 0, "rows_per_step": 2, "row": 0, "end": None, "blend": blend}]
    first = {"steps": 3, "rows": 2, "length": 12, "weights": (1, 0, 0)}
    phases = [first, first | {"length": 16, "weights": (1, 1, 0)}]
    timeline = planned((400,) * 3, phases, Timeline.from_json(stored), after=2)
    assert rows_of(timeline, 3) == [("a", 0, 12), ("a", 12, 16)]
    assert rows_of(timeline, 4) == [("a", 368, 384), ("b", 144, 160)]


@settings(derandomize=True, deadline=None)
@given(skips=st.lists(st.tuples(st.integers(1, 20), st.integers(1, 5)), max_size=4))
def test_each_rewind_skips_steps_as_they_were_numbered_then(skips):
    batches = list(range(100))
    for first, count in skips:
        del batches[first - 1 : first - 1 + count]
    phase = {"steps": 30, "rows": 2, "length": 4, "weights": (1, 0, 0)}
    timeline = planned((1000,) * 3, [phase])
    rewinds = [{"skip": None}] + [{"skip": [first, first + n - 1]} for first, n in skips]
    for step, count in sorted(skips_of(rewinds).items()):
        timeline = timeline.skipping(step - 1, count, ahead=timeline)
    assert [timeline.segment_of(n + 1).row_after(n) // 2 for n in range(30)] == batches[:30]
