import numpy as np
import optax
import pytest

from durax import load_config
from durax.optim.guards import initial_guard, judge
from durax.optim.schedule import learning_rate


def rates(steps, **settings):
    config = load_config(learning_rate=1, **settings).optimizer
    return [learning_rate(config, steps, finished) for finished in range(steps)]


def test_cosine_warms_up_and_ends_on_the_final_rate():
    reference = optax.warmup_cosine_decay_schedule(0, 1, 10, 99, 0.1)
    np.testing.assert_allclose(rates(100), reference(np.arange(100)), atol=1e-6)


def test_wsd_stays_and_then_decays():
    found = rates(
        10, lr_schedule_type="wsd", warmup_steps_fraction=0.2, wsd_decay_steps_fraction=0.4
    )
    assert found == pytest.approx([0, 0.5, 1, 1, 1, 1, 1, 0.7, 0.4, 0.1])


def test_the_rate_is_zero_after_its_schedule():
    assert rates(5, learning_rate_schedule_steps=3) == pytest.approx([1, 0.55, 0.1, 0, 0])


def judged(observations, scales_loss=False, **settings):
    config = load_config(**settings).optimizer
    guard, history = initial_guard(config), []
    for loss, norm in np.float32(observations):
        accepted, guard = judge(config, guard, loss, norm, scales_loss)
        history.append({"accepted": bool(accepted)} | guard)
        assert all(np.isfinite(value).all() for value in guard.values()), "it couldn't be saved"
    return {key: [entry[key] for entry in history] for key in history[0]}


def test_a_finite_step_ends_a_streak():
    history = judged([(1, 1), (np.nan, 1), (1, np.inf), (1, 1)], skip_step_on_spikes=True)
    assert history["accepted"] == [True, False, False, True]
    assert history["nonfinite_streak"] == [0, 1, 2, 0]


def test_the_loss_scale_halves_on_overflow_and_grows_back():
    observations = [(1, np.inf)] * 3 + [(1, 1)] * 4
    history = judged(
        observations, True, dtype="float16", loss_scale_initial=4, loss_scale_growth_interval=2
    )
    assert history["loss_scale"] == [2, 1, 1, 1, 2, 2, 4]
    assert history["nonfinite_streak"][:3] == [0, 0, 1]


def test_a_spike_is_skipped_but_a_lasting_change_is_not():
    calm = [(2 + 0.1 * (-1) ** step, 1) for step in range(8)]
    history = judged(calm + [(3e19, 1)] * 6, skip_step_on_spikes=True, skip_step_interval=8)
    assert history["accepted"][:9] == [True] * 8 + [False]
    lasting = judged(calm + [(9, 1)] * 3, skip_step_on_spikes=True, skip_step_interval=8)
    assert lasting["accepted"][8:] == [False, True, True]
