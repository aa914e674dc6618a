"""All the checks, in the order of their report."""

from collections.abc import Iterator

from durax.config import Config
from durax.config.phases import read_phases
from durax.doctor import hardware, kernels, output, software, step
from durax.doctor.check import Check
from durax.parallel.mesh import create_mesh
from durax.parallel.runtime import start_runtime
from durax.train.phase_setup import with_vocabulary
from durax.train.starting_point import find_start


def examine(config: Config) -> Iterator[Check]:
    # A cache would outlast the command, and would answer for the machine.
    config = config.replace(jax_cache_dir="")
    start_runtime(config)
    phases = read_phases(with_vocabulary(find_start(config).config))
    mesh = create_mesh(phases[0].config)

    yield software.versions()
    yield hardware.devices(config.run.hardware, mesh)
    yield from kernels.against_references(phases[0].config, mesh)
    # Measured now, since a device's peak memory would include the next checks' large arrays.
    steps = list(step.real_steps(phases, mesh))
    yield hardware.matrix_rates(mesh)
    yield from hardware.collectives(mesh)
    yield output.write_and_read(config.run.base_output_directory)
    yield from steps
