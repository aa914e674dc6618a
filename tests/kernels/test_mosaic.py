"""The grouped product for Hopper, interpreted and compiled. Both need JAX's newest release."""

import json
import os
import subprocess

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.long

# JAX's kernel asks the first device how many cores it has.
WITH_CORES = """
import json, sys, types, jax
from jax.experimental.pallas.ops.gpu import transposed_ragged_dot_mgpu
class Jax:
    def __getattr__(self, name): return getattr(jax, name)
    def devices(self): return [types.SimpleNamespace(core_count=4)]
transposed_ragged_dot_mgpu.jax = Jax()
argument = json.loads(sys.argv[1])
"""
INTERPRET = """
from jax._src.pallas.mosaic_gpu.interpret.params import force_gpu_interpret_mode
from durax.kernels.choice import compare
from durax.kernels.jobs import ExpertsJob
trial = ExpertsJob("bfloat16", "default", 192, 128, "", (512, 4)).trial(argument)
with force_gpu_interpret_mode():
    print(compare(trial, {}))
"""
COMPILE = """
import dataclasses
from durax.config import load_config
from durax.model.execution import Execution
from durax.parallel.mesh import create_mesh
from durax.plan.hardware import absent_hardware
from durax.train.step import TrainStep
config = load_config(**argument)
mesh = create_mesh(config, absent_hardware(config).devices, 1)
execution = dataclasses.replace(Execution.choose(config, mesh), grouped_matmul="mosaic")
print(TrainStep(config, mesh, execution=execution).lower().compile().as_text())
"""


def output_of(script, argument):
    if not (python := os.environ.get("DURAX_GPU_PYTHON")):
        pytest.skip("set DURAX_GPU_PYTHON to a Python 3.12 with the gpu extra")
    variables = {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT / "src")}
    command = [python, "-c", WITH_CORES + script, json.dumps(argument)]
    return subprocess.check_output(command, env=os.environ | variables, text=True)


@pytest.mark.parametrize("kernel", ["mosaic", "mosaic:64"])
def test_values_and_gradients_match_the_reference(kernel):
    assert output_of(INTERPRET, kernel) == "None\n"


@pytest.mark.parametrize("axis", ["fsdp", "expert", "pipeline", "diloco"])
def test_a_step_compiles_for_an_h100(axis):
    model = {"base_emb_dim": 256, "base_mlp_dim": 128, "num_experts": 4, "vocab_size": 512}
    mesh = {"compile_topology": "h100-80gb-2", f"ici_{axis}_parallelism": 2}
    others = {"base_num_decoder_layers": 2, "enable_diloco": axis == "diloco"}
    program = output_of(COMPILE, model | mesh | others)
    # Two matrices, each with its product and two gradients.
    assert program.count('custom_call_target="mosaic_gpu') >= 6
