import argparse
import json
from collections.abc import Iterator

from durax.cli.arguments import parse_with_config
from durax.config import Config
from durax.config.phases import read_phases
from durax.doctor import Check, hardware, output, training
from durax.parallel import hosts
from durax.parallel.mesh import create_mesh
from durax.parallel.runtime import start_runtime
from durax.train.resolve import resolve, with_vocabulary


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    config, options = parse_with_config(parser, arguments)

    checks = []
    for check in _all_checks(config):
        checks.append(check)
        if hosts.index() == 0 and not options.json:
            print(f"{'ok' if check.ok else 'FAIL':<5}{check.name:<32} {check.detail}", flush=True)
    is_well = all(check.ok for check in checks)
    if hosts.index() == 0 and options.json:
        print(
            json.dumps({"ok": is_well, "checks": [check._asdict() for check in checks]}), flush=True
        )
    hosts.barrier("doctor")  # or a process that leaves with 1 would look lost to the others
    return 0 if is_well else 1


def _all_checks(config: Config) -> Iterator[Check]:
    # A cache would outlast the command, and would answer for the machine.
    config = config.replace(jax_cache_dir="")
    start_runtime(config)
    phases = read_phases(with_vocabulary(resolve(config)))
    mesh = create_mesh(phases[0].config)

    yield hardware.versions()
    yield hardware.devices(config.run.hardware, mesh)
    yield from training.kernels(phases[0].config, mesh)
    # Measured now, since a device's peak memory would include the next checks' large arrays.
    steps = list(training.real_steps(phases, mesh))
    yield hardware.matrix_rates(mesh)
    yield from hardware.collectives(mesh)
    yield output.write_and_read(config.run.base_output_directory)
    yield from output.deleted_checkpoints(config.run.base_output_directory)
    yield from steps
