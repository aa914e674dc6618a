"""For `callbacks=[...]` in jobs on Ray. They import nothing else of the tests."""

import itertools
import os
import time

import jax

import durax


class Paced(durax.Callback):
    """While RUN_DIR.slow exists, a step takes a second, which leaves time for faults.

    While RUN_DIR.held exists, none ends.
    """

    def on_step_end(self, trainer, status):
        deadline = time.monotonic() + 1
        while os.path.exists(f"{trainer.run_dir}.slow") and time.monotonic() < deadline:
            time.sleep(0.02)
        while os.path.exists(f"{trainer.run_dir}.held"):
            time.sleep(0.2)


class OwnDisk(durax.Callback):
    """Makes /proc/self/cwd a folder of this node's own, under DURAX_TEST_DISKS."""

    def __init__(self):
        disk = os.path.join(os.environ["DURAX_TEST_DISKS"], os.environ["NODE_NAME"])
        os.makedirs(disk, exist_ok=True)
        os.chdir(disk)


class Strikes(durax.Callback):
    """DURAX_TEST_FAULT="NODE KIND" strikes early in each attempt. NODE may be `any`."""

    critical = True

    def on_fit_start(self, trainer, status):
        names = "NODE_NAME", "NODE_RANK", "MEGASCALE_SLICE_ID", "CUDA_VISIBLE_DEVICES"
        print("worker", *(os.environ.get(name) or "-" for name in names), flush=True)
        node, kind = os.environ.get("DURAX_TEST_FAULT", "none none").split()
        self.kind = kind if node in ("any", os.environ.get("NODE_NAME")) else None
        self.step = status.step + 3
        if self.kind == "memory" and jax.process_count() == 1:
            raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
        if self.kind == "replay":
            give_unsteady_results(trainer._state.setup.programs.step)

    def on_step_end(self, trainer, status):
        kind = self.kind if status.step == self.step else None
        if kind == "stop":
            trainer.request_stop()
        elif kind == "crash":
            os._exit(139)
        elif kind in ("device", "bug"):
            raise RuntimeError("CUDA_ERROR_ECC_UNCORRECTABLE" if kind == "device" else "a bug")


def give_unsteady_results(compilation):
    update, calls = compilation.result(), itertools.count()

    def unsteady(*arguments):
        state, metrics = update(*arguments)
        return state, metrics | {"learning/grad_norm": jax.numpy.float32(next(calls))}

    compilation.result = lambda: unsteady
