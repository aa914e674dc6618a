import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.report.history import History
from tests.report.pages import Page
from tests.report.story import Story


def summary(story):
    """As `durax report --json` gives it, without the time that drawing the page takes."""
    return History(story.write()).summary()


def spent(summary):
    return {activity: seconds for activity, seconds in summary["seconds"].items() if seconds}


def test_a_killed_attempt_ends_at_its_last_step_and_its_unsaved_steps_are_redone(tmp_path):
    story = Story(tmp_path).start().train(10).save().train(7)
    story.spend("down", 100).start().train(20).evaluate(2.5).save().end()
    found = summary(story)

    assert found["seconds"] == {
        "training": 30,
        "evaluating": 3,
        "compiling": 16,
        "saving": 1,
        "restoring": 2,
        "starting": 8,
        "redone": 7,
        "down": 100,
    }
    assert (found["wall_seconds"], found["goodput"]) == (167, 30 / 167)
    assert (found["state"], found["step"], found["tokens"]) == ("completed", 30, 300)
    fields = ("reason", "first_step", "last_step", "redone_steps")
    assert [[attempt[field] for field in fields] for attempt in found["attempts"]] == [
        ["killed", 0, 17, 7],
        ["completed", 10, 30, 0],
    ]


def test_a_fallback_undoes_steps_and_scores_of_attempts_further_back(tmp_path):
    story = Story(tmp_path).start().train(5).save().train(5).evaluate(9.0).save().end("preempted")
    story.start().train(3)
    story.start(corrupt="bad checksum").train(2, metrics=lambda step: {"learning/loss": -step})
    history = History(story.write())

    assert [attempt.redone_steps for attempt in history.attempts] == [5, 3, 0]
    assert [attempt.reason for attempt in history.attempts] == ["preempted", "killed", "unfinished"]
    loss = history.series["learning/loss"]
    assert list(loss.steps) == [1, 2, 3, 4, 5, 6, 7] and list(loss.values[-2:]) == [-6, -7]
    assert "eval/avg_loss" not in history.summary()["metrics"]
    assert [(save.step, save.state) for save in history.checkpoints] == [
        (5, "kept"),
        (10, "corrupt"),
    ]


def test_a_start_that_fails_is_its_own_attempt_and_undoes_nothing(tmp_path):
    story = Story(tmp_path).start().train(10).save().train(2).spend("down", 50)
    started = story.now
    story.spend("starting", 3).end("error", step=0, error="no data", started=started)
    found = summary(story)
    assert [(a["reason"], a["error"]) for a in found["attempts"]] == [
        ("killed", None),
        ("error", "no data"),
    ]
    assert (found["step"], found["redone_steps"], spent(found)) == (12, 0, story.seconds)


def test_a_job_killed_after_its_restore_does_not_lengthen_the_attempt_before(tmp_path):
    story = Story(tmp_path).start().train(10).save().spend("down", 50).spend("restoring", 2)
    story.emit("restore", checkpoint_manager_duration_secs=2).spend("down", 9).start().train(1)
    assert spent(summary(story)) == story.seconds


def test_the_wait_after_a_clean_end_is_not_downtime(tmp_path):
    story = Story(tmp_path).start().train(10).save().end()
    story.now += 86_400
    found = summary(story.start().train(10).save().end())
    assert (found["paused_seconds"], spent(found)) == (86_400, story.seconds)


def test_only_the_last_commit_is_waited_for(tmp_path):
    story = Story(tmp_path).start().train(5).save(commit=False).train(3)
    story.emit("commit", 5).train(2).save(commit=False).spend("saving", 20).commit().end()
    assert summary(story)["seconds"]["saving"] == 21


def test_compiling_beside_a_restore_is_counted_once(tmp_path):
    story = Story(tmp_path).start().train(5).save().start()
    story.events[-1]["seconds"] += 2
    assert spent(summary(story.train(1))) == story.seconds


def test_an_evaluation_made_up_after_a_restart_is_no_step(tmp_path):
    story = Story(tmp_path).start().train(5).save().end("preempted").start()
    story.spend("starting", 1).lines.append(story.lines[-1] | {"time": story.now})
    found = summary(story.evaluate(2.5).end())
    assert (found["tokens"], found["metrics"]["eval/avg_loss"]) == (50, 2.5)
    assert spent(found) == story.seconds


def test_each_save_has_its_fate(tmp_path):
    story = Story(tmp_path).start().train(1).save().train(1).save().emit("delete", 1).save()
    story.train(1).save(commit=False).emit("save_failed").train(1).save(commit=False)
    story.start().train(3).save(commit=False).saved.append(5)  # committed, and killed at once
    fates = [(save["step"], save["state"]) for save in summary(story.start())["checkpoints"]]
    states = ["deleted", "replaced", "kept", "failed", "unfinished", "kept"]
    assert fates == list(zip([1, 2, 2, 3, 4, 5], states, strict=True))


def test_metrics_alone_give_the_last_line_of_each_step(tmp_path):
    lines = [{"step": step, "learning/loss": loss} for step, loss in [(1, 9), (2, 8), (2, 7)]]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    history = History(str(tmp_path))
    assert list(history.series["learning/loss"].values) == [9, 7]
    assert (history.name, history.summary()["goodput"]) == (tmp_path.name, None)


def test_a_rollback_undoes_steps_within_its_attempt(tmp_path):
    story = Story(tmp_path).start().train(5).save().train(5).evaluate(9.0).save().train(2)
    story.rollback(5).train(3, metrics=lambda step: {"learning/loss": -step})
    history = History(story.write())
    found = history.summary()

    assert list(history.series["learning/loss"].values[5:]) == [-6, -7, -8]
    assert "eval/avg_loss" not in found["metrics"]
    assert (found["step"], found["tokens"], found["redone_steps"]) == (8, 80, 7)
    assert (found["seconds"]["training"], found["seconds"]["redone"]) == (8, 8)
    assert [(a["first_step"], a["last_step"]) for a in found["attempts"]] == [(0, 8)]
    assert [save["state"] for save in found["checkpoints"]] == ["kept", "set_aside"]


@pytest.mark.parametrize("ending", ["", "completed"])
def test_a_rewind_counts_before_the_run_has_gone_on(tmp_path, ending):
    story = Story(tmp_path).start().emit("phase", name="main").train(5).save()
    story.emit("phase", name="late").train(2).emit("phase", name="last").train(3).save()
    (story.end() if ending else story).now += 86_400
    found = summary(story.rewind(5))
    assert (found["state"], found["step"], found["tokens"]) == ("rewound", 5, 50)
    assert found["phases"] == [{"name": "main", "after_step": 0}, {"name": "late", "after_step": 5}]
    assert spent(found) == story.seconds

    found = summary(story.start().emit("phase", name="edited").train(5).end())
    assert (found["state"], found["step"]) == ("completed", 10)
    assert [phase["name"] for phase in found["phases"]] == ["main", "edited"]


def test_a_stall_is_no_training_but_a_slow_step_is(tmp_path):
    story = Story(tmp_path / "stalls").start().train(5).stall(100).train(5).stall(1800).end("error")
    assert spent(summary(story)) == story.seconds and story.seconds["stalled"] == 1900

    slow = Story(tmp_path / "slow").start().train(5, seconds=40)
    slow.emit("stall", seconds=30, time=slow.now + 30).train(1, seconds=40)
    assert spent(summary(slow)) == slow.seconds


def test_a_changed_setting_is_no_sign_of_life_of_the_attempt_before(tmp_path):
    story = Story(tmp_path).start().train(5).save().spend("down", 50)
    story.emit("config_change", changes={"steps": {"old": 5, "new": 9}}).start().train(1)
    assert spent(summary(story)) == story.seconds


def test_a_branch_counts_its_trunks_tokens(tmp_path):
    branch = Story(tmp_path)
    branch.saved = [40]
    branch.start().emit("phase", name="cooldown").train(5).end()
    page = Page(branch)
    assert page.summary["tokens"] == 450
    assert page.texts[page.texts.index("40 to 45") + 2] == "50"  # the phase's own


@pytest.mark.parametrize(
    ("ending", "has_diverged"),
    [
        ({"error": "no rollback helped", "diverged": True}, True),
        ({"error": "the run has diverged: the loss jumped from about 2 at step 3"}, True),
        ({"error": "could not write metrics.jsonl"}, False),
    ],
)
def test_a_run_has_diverged_if_training_says_so(tmp_path, ending, has_diverged):
    loss = 50 if has_diverged else None  # one skipped step before a storage fault is no divergence
    story = Story(tmp_path).start().train(2).save()
    story.train(1, metrics=lambda _: {"learning/loss": loss}).end("error", **ending)
    assert (summary(story)["state"], summary(story)["diverged"]) == ("error", has_diverged)
    story.spend("down", 1).end("error", step=0, error="a typo", started=story.now)
    assert summary(story)["diverged"] == has_diverged
    assert not summary(story.spend("down", 1).rewind(2))["diverged"]


def test_a_run_that_recovered_has_not_diverged(tmp_path):
    story = Story(tmp_path).start().train(2).save().train(3).rollback(2).train(3)
    assert not summary(story)["diverged"]
    assert [event["event_type"] for event in summary(story)["events"]] == ["divergence", "rollback"]
    assert summary(story.give_up())["diverged"]
    assert not summary(story.start().train(1))["diverged"]


back = st.none() | st.integers(0, 3)  # which checkpoint to go back to
stretches = st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.booleans(), back), max_size=3)
attempts = st.tuples(stretches, st.sampled_from(["", "preempted", "error"]), st.booleans(), back)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(attempts, min_size=1, max_size=6))
def test_every_second_of_any_story_goes_where_it_was_spent(tmp_path_factory, plot):
    story = Story(tmp_path_factory.getbasetemp() / "story")
    for index, (stretches, ending, damage, rewinds) in enumerate(plot):
        story.spend("down", 37 if index else 0)
        if rewinds is not None and index:
            story.rewind(story.saved[rewinds % len(story.saved)]).spend("down", 5)
        story.start(corrupt="damage" if damage and story.saved[-1] else "")
        for steps, evaluates, saves, rolls_back in stretches:
            story.train(steps)
            if evaluates:
                story.evaluate(2.0)
            if saves:
                story.save()
            if rolls_back is not None:
                story.rollback(story.saved[rolls_back % len(story.saved)])
        if ending:
            story.end(ending)
    found = summary(story)
    assert spent(found) == pytest.approx(dict(story.seconds))
    assert (found["step"], found["tokens"]) == (story.step, 10 * story.step)
    assert found["redone_steps"] == len(story.lines) - story.step
    assert len(found["attempts"]) == len(plot)


def test_recoveries_are_counted_and_the_devices_drawn(tmp_path):
    story = Story(tmp_path).start().train(10).save()
    assert not Page(story).plots("Devices against wall time")
    story.spend("down", 5).emit("recovery", cause="node_lost", nodes=1, seconds=5).start()
    story.events[-2]["devices"] = 4
    story.train(10).emit(
        "straggler", process=1, host="gpu-1", cause="data", seconds=9, usual_seconds=1
    )
    story.save().end("stop_requested").start().emit("recovery", cause="grow", nodes=2, seconds=3)
    page = Page(story.train(10).save().end())

    assert page.summary["recoveries"] == 1 and spent(page.summary) == story.seconds
    assert [note.split()[-2] for note in page.notes("Devices against wall time")] == ["8", "4", "8"]
    assert "1 recovery; 0 steps redone" in page.texts
    assert "on 1 node(s) after 5 s; node_lost" in page.texts
    assert "process 1 on gpu-1; 9 s in place of 1 s; data" in page.texts
