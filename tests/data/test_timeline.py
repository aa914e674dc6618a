"""The order of a campaign's rows, by arithmetic alone: token i of a source is the number i."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data.order import Interleaver, shuffled
from durax.data.order.blend import MixtureSpec
from durax.data.order.cursor import Source
from durax.data.order.timeline import Timeline, skips_of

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


def spec(sizes, phase, identities=NAMES):
    chosen = [n for n in range(3) if phase["weights"][n]]
    shares = Interleaver([phase["weights"][n] for n in chosen]).shares
    sources = [
        Source(NAMES[n], identities[n], sizes[n], sizes[n], share, seed=7)
        for n, share in zip(chosen, shares, strict=True)
    ]
    return MixtureSpec(sources, phase["length"])


def planned(sizes, phases, timeline=None, after=0):
    timeline, start = timeline or Timeline(), 0
    longest = max(phase["length"] for phase in phases)
    for phase in phases:
        if start + phase["steps"] > after:
            asked = spec(sizes, phase)
            timeline = timeline.changed(max(start, after), phase["rows"], asked, longest, NAMES)
        start += phase["steps"]
    return timeline


def rows_of(timeline, step):
    """Each row's source, start and stop."""
    segment = timeline.segment_of(step)
    numbers = segment.row_after(step - 1) + np.arange(segment.rows_per_step)
    rows, blend = {}, segment.blend
    for member, places, starts, stops in blend.deal(numbers):
        name = blend.cursors[blend.members[member]].name
        rows |= {p: (name, int(a), int(b)) for p, a, b in zip(places, starts, stops, strict=True)}
    return [rows[place] for place in sorted(rows)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(sizes=SIZES, phases=PHASES)
def test_every_token_comes_once_an_epoch_through_any_phases(sizes, phases):
    timeline, longest = planned(sizes, phases), max(phase["length"] for phase in phases)
    lengths = [phase["length"] for phase in phases for _ in range(phase["steps"])]
    seen = {name: set() for name in NAMES}
    last_length, changes, trained = {}, dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
    for step, length in enumerate(lengths, 1):
        for name, start, stop in rows_of(timeline, step):
            size, tokens = sizes[NAMES.index(name)], set(range(start, stop))
            assert 0 < stop - start <= length and start // longest == (stop - 1) // longest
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
        metrics = segment.blend.metrics(segment.row_after(step), by_source=True)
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


def test_longer_rows_or_other_files_start_a_new_epoch_with_a_notice():
    sizes, phase = (64, 64, 64), {"steps": 3, "rows": 1, "length": 8, "weights": (1, 1, 0)}
    begun = planned(sizes, [phase])
    longer = begun.changed(3, 1, spec(sizes, phase | {"length": 16}), 16, NAMES)
    edited = begun.changed(3, 1, spec(sizes, phase, "Abc"), 8, "Abc")
    for timeline, epochs, cause in (longer, [1, 1], "blocks of 8"), (edited, [1, 1 / 8], "files"):
        blend = timeline.segments[-1].blend
        assert [cursor.epochs(blend.length) for cursor in blend.cursors] == epochs
        assert "a starts a new epoch" in blend.notices[0] and cause in blend.notices[0]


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
