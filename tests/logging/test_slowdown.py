import types

import numpy as np
import pytest

import durax
from durax.logging.slowdown import Slowdown


def slowdowns(seconds, tokens=lambda step: 1000, phase_at=None):
    found, watch = [], Slowdown()
    events = types.SimpleNamespace(emit=lambda kind, step, **fields: found.append((step, fields)))
    for step, each in enumerate(seconds, 1):
        if step == phase_at:
            watch.on_event(None, {"event_type": "phase"})
        metrics = {"perf/step_time_seconds": each}
        metrics["perf/per_device_tokens_per_sec"] = tokens(step) / each
        status = durax.Status("training", step, len(seconds), metrics=metrics)
        watch.on_step_end(types.SimpleNamespace(events=events), status)
    return found


def noisy(steps, seconds=1.0, seed=0):
    return seconds * np.random.default_rng(seed).lognormal(0, 0.15, steps)


@pytest.mark.parametrize("seed", range(3))
def test_noise_a_slow_start_and_a_passing_dip_are_no_slowdown(seed):
    seconds = noisy(10_000, seed=seed)
    seconds[0], seconds[5000] = 200, 900
    seconds[7000:7015] *= 3
    assert not slowdowns(seconds)


def test_a_lasting_fall_is_reported_once_within_minutes():
    [(step, fields)] = slowdowns([*noisy(500), *noisy(5000, 1.6)])
    assert 530 <= step <= 600
    assert fields == pytest.approx({"seconds": 1.6, "usual_seconds": 1.0}, rel=0.1)


def test_so_is_a_slow_drift():
    [(step, _)] = slowdowns(np.linspace(1, 1.5, 10_000))
    assert step == pytest.approx(5200, abs=200)


def test_another_phase_or_batch_may_take_longer():
    seconds = [*noisy(500), *noisy(500, 2)]
    assert slowdowns(seconds)
    assert not slowdowns(seconds, phase_at=501)
    assert not slowdowns(seconds, tokens=lambda step: 1000 if step <= 500 else 2000)
