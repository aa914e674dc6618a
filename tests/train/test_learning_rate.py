"""The rate of a run whose length or phases change on the way."""

import numpy as np
import pytest

import durax
from tests.helpers import read_lines
from tests.trainers import tiny_trainer

WSD = {"lr_schedule_type": "wsd", "learning_rate": 1e-2}


def train(folder, rounds=None, /, **settings):
    """The rate of each step so far, by step."""
    with tiny_trainer(folder, **settings) as trainer:
        trainer.fit(rounds)
    lines = read_lines(f"{trainer.run_dir}/metrics.jsonl")
    return {line["step"]: line["learning/current_learning_rate"] for line in lines}


@pytest.mark.parametrize("trained", [2, 15, 30])
@pytest.mark.parametrize("steps", [31, 90])
def test_a_run_of_another_length_goes_on_from_its_rate_to_its_final_one(tmp_path, trained, steps):
    planned = train(tmp_path / "planned", steps=30)
    train(tmp_path, trained, steps=30)
    train(tmp_path, 7, steps=steps)
    rates = train(tmp_path, steps=steps)
    assert rates[trained + 1] == pytest.approx(planned.get(trained + 1, planned[30]))
    assert rates[steps] == pytest.approx(3e-4)
    assert max(rates.values()) == pytest.approx(3e-3, rel=0.01)
    after_peak = [rates[step] for step in range(max(rates, key=rates.get), steps + 1)]
    assert after_peak == sorted(after_peak, reverse=True)


def test_a_shortened_run_decays_from_its_rate_too(tmp_path):
    before = train(tmp_path, 20, steps=100)
    rates = train(tmp_path, steps=30)
    assert rates[21] == pytest.approx(before[20], rel=0.02)
    assert rates[30] == pytest.approx(3e-4)


def test_on_the_flat_part_of_wsd_it_becomes_the_longer_run(tmp_path):
    train(tmp_path, 20, steps=30, **WSD)
    rates, whole = train(tmp_path, steps=60), train(tmp_path / "whole", steps=60, **WSD)
    assert [rates[step] for step in range(21, 61)] == [whole[step] for step in range(21, 61)]


@pytest.mark.parametrize(
    ("keys", "peak", "last"),
    [({"learning_rate": 1e-3}, 1e-3, 1e-4), ({"learning_rate_final_fraction": 0}, 3e-4, 0)],
)
@pytest.mark.parametrize("is_branch", [False, True])
def test_new_keys_for_the_added_steps_take_over_from_the_last_rate(
    tmp_path, keys, peak, last, is_branch
):
    train(tmp_path, steps=10)
    if is_branch:
        keys = keys | {"run_name": "branch", "load_full_state_path": tmp_path / "default"}
    train(tmp_path, 9, steps=40, **keys)
    rates = train(tmp_path, steps=40, **keys)
    added = [rates[step] for step in range(11, 41)]
    assert [added[0], max(added), added[-1]] == pytest.approx([3e-4, peak, last])


def test_steps_past_the_schedules_end_keep_its_last_rate(tmp_path):
    rates = train(tmp_path, steps=14, learning_rate_schedule_steps=10)
    assert [rates[step] for step in range(10, 15)] == pytest.approx([3e-4] * 5)


def test_steps_that_would_have_the_rate_0_are_refused(tmp_path):
    to_zero = {"learning_rate_final_fraction": 0}
    with pytest.raises(durax.ConfigError, match=r"learning_rate_schedule_steps=4.*learn nothing"):
        train(tmp_path, steps=6, learning_rate_schedule_steps=4, **to_zero)
    train(tmp_path, steps=6, **to_zero)
    with pytest.raises(durax.ConfigError, match=r"learning_rate_final_fraction=0.*`phases`"):
        train(tmp_path, steps=7)
    phases = [{"name": "main", "steps": 6}, {"name": "more", "steps": 3} | to_zero]
    with pytest.raises(durax.ConfigError, match=r"phase `more`.*learn nothing"):
        train(tmp_path, phases=phases)


def test_a_cool_down_falls_from_its_first_step_under_wsd_and_can_be_lengthened(tmp_path):
    def phases(steps):
        cool = {"name": "cool", "steps": steps, "learning_rate_final_fraction": 0}
        return [{"name": "main", "steps": 10}, cool]

    train(tmp_path, 13, phases=phases(11), **WSD)
    rates = train(tmp_path, 3, phases=phases(11), **WSD)
    np.testing.assert_allclose([rates[n] for n in range(11, 17)], np.linspace(1e-2, 5e-3, 6))
    rates = train(tmp_path, phases=phases(15), **WSD)
    expected = np.linspace(4e-3, 0, 9)
    np.testing.assert_allclose([rates[n] for n in range(17, 26)], expected, atol=1e-12)


def test_the_schedule_spans_the_epochs_that_end_the_run(tmp_path):
    (text := tmp_path / "text.txt").write_text("a" * 256 * 20)
    rates = train(tmp_path, dataset_type="files", train_files=text, steps=300, num_epoch=1)
    assert (len(rates), rates[21]) == (21, pytest.approx(3e-4))
