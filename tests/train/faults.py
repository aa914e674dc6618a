"""Faults that a test, or a command through `callbacks=[...]`, plants in a run."""

import os
import signal
import threading

import durax
from durax.data.datasets import SyntheticData
from durax.data.held_out import HeldOut
from durax.errors import RetryableError
from durax.kernels.choice import Chooser
from durax.logging import JsonLinesWriter
from durax.parallel import watchdog
from durax.train.state import RunState


class HangsAtStepThree(durax.Callback):
    step = 3

    def on_step_end(self, trainer, status):
        if status.step == self.step:
            threading.Event().wait()


class HangsAtStep180(HangsAtStepThree):
    step = 180


class HangsAloneBeforeAnEvaluation(HangsAtStepThree):
    def on_step_end(self, trainer, status):
        if trainer.process_index == 1:
            super().on_step_end(trainer, status)


class HangsAfterAnEvaluation(durax.Callback):
    def on_eval_end(self, trainer, status):
        trainer._loop.watchdog.note("training", "a callback")  # which has the shortest limit
        threading.Event().wait()


class BlocksOnEveryLog(durax.Callback):
    suffix = ".jsonl"

    def on_step_end(self, trainer, status, write=JsonLinesWriter.write):
        def blocking(file, record):
            if file._location.endswith(self.suffix):
                threading.Event().wait()
            write(file, record)

        if status.step == 3:
            JsonLinesWriter.write, watchdog._SECONDS_TO_LEAVE = blocking, 3


class BlocksOnItsMetrics(BlocksOnEveryLog):
    suffix = "metrics.jsonl"


class ExitsBadlyIfAThreadStillListens(durax.Callback):
    """Such a thread crashes only now and then, so this looks for the thread itself."""

    def on_fit_end(self, trainer, status):
        import jax

        def listeners():
            return [thread for thread in threading.enumerate() if "listening" in thread.name]

        if not listeners():
            os._exit(98)  # then the check below could never fail
        shutdown = jax.distributed.shutdown
        jax.distributed.shutdown = lambda: os._exit(99) if listeners() else shutdown()


class DiesAtTheFatalStep(durax.Callback):
    def on_step_end(self, trainer, status):
        if status.step >= float(os.environ["FATAL_STEP"]):
            os.kill(os.getpid(), signal.SIGKILL)


class LosesItsDataInTheLastProcess(durax.Callback):
    def on_fit_start(self, trainer, status):
        import jax

        if trainer.process_index == jax.process_count() - 1:
            SyntheticData.take = unreadable_from(row=16 * 8)


class LosesItsHeldOutDataInTheLastProcess(durax.Callback):
    def on_fit_start(self, trainer, status):
        import jax

        if trainer.process_index == jax.process_count() - 1:
            HeldOut.take = unreadable_from(row=0)


class HangsWhileLoading(durax.Callback):
    def __init__(self):
        watchdog.SECONDS_OF_SLOW_WORK = 1
        RunState.restore = lambda state: threading.Event().wait()


class HangsWhileChoosingKernels(durax.Callback):
    def __init__(self):
        watchdog.SECONDS_OF_SLOW_WORK = 1
        Chooser.attention = lambda *arguments: threading.Event().wait()


class HangsAtTheEnd(durax.Callback):
    def on_fit_end(self, trainer, status):
        threading.Event().wait()


def unreadable_from(row, take=SyntheticData.take):
    def read(self, numbers):
        if numbers.max() >= row:
            raise RetryableError("the token store is away")
        return take(self, numbers)

    return read


def fails_in_process_0(trainer):
    if trainer.process_index == 0:
        raise OSError("this host lacks the probe's file")
    return {"score": 1.0}


def fails_in_process_1_before_scoring(trainer):
    if trainer.process_index == 1:
        raise OSError("this host lacks the probe's file")
    return {"score": trainer.score([("a", "b")])[0]}


def scores(trainer):
    return {"score": trainer.score([("a", "b")])[0]}
