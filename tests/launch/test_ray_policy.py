"""Who is blamed for a fault of a job on Ray, and who trains next."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.launch.ray.policy import Roster, Worker, final_exit_code, find_cause

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
KILLED = {"exit_code": 137, "was_killed": True}
BEREFT = {"exit_code": 42, "fault": "peer"}


def attempt(*endings):
    """Workers on the machines a, b and c. Unless it says otherwise, the first ended first."""
    return [
        Worker(0, name, **{"ended_at": rank} | ending)
        for rank, (name, ending) in enumerate(zip("abc", endings, strict=False))
    ]


@pytest.mark.parametrize(
    ("endings", "cause", "blamed"),
    [
        ([BEREFT, {"loss": "node_lost"}, KILLED], "node_lost", "b"),
        ([{"exit_code": 42, "fault": "device"}, {"loss": "node_frozen"}], "node_frozen", "b"),
        ([{"exit_code": 42}, {"exit_code": 137}, KILLED], "process_lost", "b"),
        ([BEREFT, {"exit_code": 42, "fault": "device"}], "device_fault", "b"),
        ([{"exit_code": 42, "fault": "device"}], "device_fault", "a"),
        ([{"exit_code": 42, "fault": "device"}] * 2, "device_fault", ""),
        ([{"exit_code": 143}, {"exit_code": 143, "fault": "signal"}], "preempted", "b"),
        ([{"exit_code": 42}, {"exit_code": 42, "fault": "own"}], "process_lost", "b"),
        ([BEREFT, {"exit_code": 42}, {"exit_code": 42}], "process_lost", "b"),
        ([BEREFT, KILLED], "process_lost", ""),
    ],
)
def test_the_surest_evidence_names_the_machine(endings, cause, blamed):
    workers = attempt(*endings)
    assert final_exit_code(workers) is None
    assert find_cause(workers) == (cause, set(blamed))


@pytest.mark.parametrize(
    ("endings", "code"),
    [
        ([BEREFT, {"exit_code": 2, "fault": "final"}], 2),
        ([{"exit_code": 1}, KILLED], 1),
        ([{"exit_code": 1, "fault": "final"}, {"exit_code": 139}], 1),
        ([{"exit_code": 1}, {"loss": "node_lost"}], None),
    ],
)
def test_a_failure_is_final_unless_a_loss_may_have_caused_it(endings, code):
    assert final_exit_code(attempt(*endings)) == code


def after_faults(roster, machines, *blamed, cause="process_lost", now=0):
    for name in blamed:
        roster.record_start(roster.choose(machines, now))
        roster.record_fault(cause, {name}, now)
    return "".join(roster.choose(machines, now))


def test_a_spare_takes_the_rank_of_the_blamed():
    assert after_faults(Roster([1, 2, 3]), "abcd", "a") == "dbc"


def test_without_a_spare_a_machine_is_left_out_for_an_hour_after_its_third_fault():
    roster = Roster([1, 2, 3])
    assert after_faults(roster, "abc", "a", "a") == "abc"
    assert after_faults(roster, "abc", "a") == "cb"
    assert len(roster.choose("abc", now=3599)) == 2
    assert len(roster.choose("abc", now=3600)) == 3


def test_a_job_rather_uses_a_failing_machine_than_stops_but_never_a_faulty_device():
    assert after_faults(Roster([2]), "ab", "a", "a", "a") == "ab"
    assert after_faults(roster := Roster([2]), "ab", "a", cause="device_fault") == ""
    assert roster.choose("ab", now=10**9) == []


def test_each_growth_doubles_the_wait_for_the_next_until_things_are_calm():
    roster, waits = Roster([1, 2]), []
    for now in 0, 100, 200, 10_000:
        waits.append(roster.seconds_to_settle(now))
        roster.record_growth(now)
    assert waits == [10, 20, 40, 10]


def test_a_team_without_enough_memory_is_not_tried_again():
    roster = Roster([1, 2, 4])
    roster.record_start("ab")
    assert roster.record_lack_of_memory() and roster.choose("abc", 0) == []
    roster.record_start("abcd")
    assert not roster.record_lack_of_memory() and roster.sizes == [4]


@seeded
@given(
    st.sets(st.integers(1, 5), min_size=1),
    st.lists(st.tuples(st.sets(st.sampled_from("abcdefg")), st.sampled_from("abcdefg"))),
)
def test_a_team_is_as_large_as_can_be_and_survivors_keep_their_ranks(sizes, history):
    roster, survivors = Roster(sizes), []
    for hour, (present, blamed) in enumerate(history):
        team = roster.choose(sorted(present), now := 3600 * hour)
        assert len(team) == len({*team} & present)
        assert len(team) == max((size for size in sizes if size <= len(present)), default=0)
        for rank, name in enumerate(survivors[: len(team)]):
            assert team[rank] == name or name not in present
        if team:
            roster.record_start(team)
            roster.record_fault("node_lost", {blamed}, now)
            survivors = [None if name == blamed else name for name in team]
