"""For `callbacks=[...]` in jobs on Ray. They import nothing else of the tests."""

import os
import time

import durax


class Paced(durax.Callback):
    """While RUN_DIR.slow exists, a step takes a second, which leaves time for faults."""

    def on_step_end(self, trainer, status):
        deadline = time.monotonic() + 1
        while os.path.exists(f"{trainer.run_dir}.slow") and time.monotonic() < deadline:
            time.sleep(0.02)


class Strikes(durax.Callback):
    """DURAX_TEST_FAULT="NODE KIND" strikes at the third step of each attempt. NODE may be `any`."""

    critical = True

    def on_fit_start(self, trainer, status):
        self.step = status.step + 3
        names = "NODE_NAME", "NODE_RANK", "MEGASCALE_SLICE_ID", "CUDA_VISIBLE_DEVICES"
        print("worker", *(os.environ.get(name) or "-" for name in names), flush=True)

    def on_step_end(self, trainer, status):
        node, kind = os.environ.get("DURAX_TEST_FAULT", "none none").split()
        if status.step == self.step and node in ("any", os.environ.get("NODE_NAME")):
            if kind == "stop":
                trainer.request_stop()
            elif kind == "crash":
                os._exit(139)
            else:
                raise RuntimeError({"device": "CUDA_ERROR_ECC_UNCORRECTABLE", "bug": "a bug"}[kind])
