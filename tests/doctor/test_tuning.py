"""`durax doctor --tune`: its search on planted times, and real steps on two processes."""

import concurrent.futures
import json
import shlex
from types import SimpleNamespace

import jax
import pytest

from durax.config import load_config_from_arguments
from durax.config.division import rows_per_step
from durax.config.phases import read_phases
from durax.config.settings import as_arguments
from durax.doctor import training, tuning
from durax.model import execution
from durax.parallel.accelerators import as_options
from durax.train.phase_setup import Programs
from tests.helpers import run_job, tiny_arguments


@pytest.fixture
def planted(monkeypatch):
    """A machine that likes two microbatches and a flag, and has no room for remat_policy=none."""

    def compiled(programs):
        is_too_large = programs.train_step.model.execution.remat_policy == "none"
        sizes = dict.fromkeys(("argument", "output", "alias"), 0) | {"temp": is_too_large * 1e15}
        memory = SimpleNamespace(**{f"{name}_size_in_bytes": n for name, n in sizes.items()})
        future = concurrent.futures.Future()
        future.set_result(SimpleNamespace(memory_analysis=lambda: memory))
        return future

    def seconds_of(step):
        options = step.model.execution.compiler_options
        seconds = 10 + (step.model.execution.remat_policy != "minimal_with_context")
        seconds += abs(step.shape.microbatches - 2) - ("xla_cpu_prefer_vector_width" in options)
        return seconds / (1 if step.config.deterministic else 2)

    def time_steps(programs):
        return [seconds_of(each.train_step) for each in programs], [5.0] * len(programs)

    monkeypatch.setattr(Programs, "step", property(compiled))
    monkeypatch.setattr(training, "time_steps", time_steps)


def test_the_fastest_that_fits_is_printed_as_arguments(planted, tmp_path, durax_says):
    arguments = tiny_arguments(tmp_path, global_batch_size=None, per_device_batch_size=2)
    *lines, last = durax_says("doctor", *arguments, "--tune").splitlines()
    assert shlex.split(last) == [
        "remat_policy=minimal_with_context",
        "per_device_batch_size=1.0",
        "gradient_accumulation_steps=2",
        "compile_xla_flags=--xla_cpu_prefer_vector_width=512",
    ]
    assert any("failed  remat_policy=none: it needs" in line for line in lines)
    assert "deterministic=false would change nothing here." in lines
    assert list(tmp_path.iterdir()) == []


def test_giving_up_determinism_is_timed_but_never_chosen(
    planted, tmp_path, durax_says, monkeypatch
):
    def as_on_a_gpu(config, mesh):
        return {"xla_gpu_deterministic_ops": config.deterministic}

    monkeypatch.setattr(execution, "compiler_options", as_on_a_gpu)
    result = json.loads(durax_says("doctor", *tiny_arguments(tmp_path), "--tune", "--json"))
    assert result["settings"] == {"remat_policy": "minimal_with_context"}
    assert result["not_deterministic"]["step_seconds"] == result["step_seconds"] / 2


@pytest.mark.parametrize(
    ("settings", "accumulates"),
    [
        ({"global_batch_size": 16}, True),
        ({"per_device_batch_size": 8, "batch_devices": 4}, True),
        # The second phase would inherit the accumulation, and so double its batch.
        ({"phases": "[{name: a, steps: 2}, {name: b, steps: 2, per_device_batch_size: 1}]"}, False),
    ],
)
def test_no_trial_changes_a_batch(planted, tmp_path, durax_says, settings, accumulates):
    def batches(*more):
        config = load_config_from_arguments([*arguments, *more])
        return [rows_per_step(phase.config, 8) for phase in read_phases(config)]

    batch = {"global_batch_size": None, "per_device_batch_size": 2}
    arguments = tiny_arguments(tmp_path, **batch | settings)
    arguments = [each for each in arguments if not each.startswith("steps=")]
    result = json.loads(durax_says("doctor", *arguments, "--tune", "--json"))
    for trial in result["tried"]:
        assert batches(*shlex.split(as_arguments(trial["settings"]))) == batches()
    assert ("gradient_accumulation_steps" in result["settings"]) == accumulates


def test_this_xla_knows_the_flags_for_cpus_and_gpus():
    sets = [flags for name, own in tuning.FLAG_SETS.items() if name != "tpu" for flags in own]
    jax.jit(abs, compiler_options=as_options(" ".join(sets))).lower(1.0).compile()


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_real_steps_are_timed_and_the_fastest_is_chosen(tmp_path, processes):
    arguments = tiny_arguments(tmp_path, remat_policy="full", global_batch_size=processes)
    outputs = run_job("doctor", *arguments, "--tune", "--json", codes=(0,) * processes)
    result = json.loads(outputs[0][0])
    policies = [trial["settings"]["remat_policy"] for trial in result["tried"]]
    assert policies[:2] == ["full", "none"] and not result["failed"]
    fastest = min(result["tried"], key=lambda trial: trial["step_seconds"])
    assert result["settings"] == fastest["settings"] and fastest["step_seconds"] > 0
