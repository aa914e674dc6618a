"""A process that saves or restores a small state, for test_partners.py. It prints its events."""

import json
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from durax.checkpoint.partners import Partners
from durax.parallel import distributed, hosts
from tests.checkpoint.support import Job, template_of
from tests.helpers import tiny_config

AXES = {"rows": ("x",), "columns": (None, "x"), "whole": (), "step": ()}


def make_state(step, devices):
    mesh = Mesh(np.array(devices), ("x",))
    values = np.random.default_rng(step).normal(size=(24, 60))
    arrays = {"rows": values.astype("float32"), "columns": values.astype("bfloat16")}
    arrays |= {"whole": values[0] > 0, "step": np.array(step, "int32")}
    return {
        name: jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, PartitionSpec(*AXES[name])), array.__getitem__
        )
        for name, array in arrays.items()
    }


def restore(job, devices):
    restored = job.checkpointer.restore_latest(template_of(make_state(0, devices)))
    for name, expected in make_state(restored.step, devices).items():
        pairs = zip(
            restored.state[name].addressable_shards, expected.addressable_shards, strict=True
        )
        for ours, theirs in pairs:
            assert np.asarray(ours.data).tobytes() == np.asarray(theirs.data).tobytes()
    return restored.step


def save(job):
    """Step 2's copies are held up, so step 3 is left out. Step 4 is a signal's, and goes ahead."""
    copy, may_copy = Partners.copy, threading.Event()

    def start_save(step, reason):
        job.start_save(step, [reason], state=make_state(step, jax.devices()))

    start_save(1, "local")
    job.checkpointer.wait()
    with mock.patch.object(Partners, "copy", lambda *given: (may_copy.wait(), copy(*given))):
        start_save(2, "local")
        start_save(3, "local")
        with mock.patch("durax.checkpoint.durable.DurableTier.save"):  # as in an outage
            start_save(4, "preemption")
        while len(job.events("local_commit")) < 3:
            time.sleep(0.01)
        may_copy.set()


def ask_for_what_is_not_served(disk):
    (partners := Partners(disk)).meet()
    requests = [("process_0/4", "file", name) for name in ("durax.json", "../../../private", "x")]
    requests += [("process_0/4/../../..", "file", "private"), ("..", "chunks")]
    requests += [("process_0/9", "chunks"), ("process_0/4", "array", "../rows")]
    served = []
    for request in requests:
        try:
            with partners.ask(0, *request):
                served.append(request)
        except FileNotFoundError:
            pass
    assert served == requests[:1], served
    hosts.barrier("asked")


if __name__ == "__main__":
    what, runs, disk = sys.argv[1:]
    distributed.initialize(tiny_config(runs).run)
    job = Job(runs, local_checkpoint_directory=disk)
    if what == "save":
        save(job)
    else:
        restore(job, jax.devices())
    job.checkpointer.close()
    if what == "save":
        ask_for_what_is_not_served(str(next(Path(disk).iterdir())))
    with open(f"{disk}.events", "w") as file:
        json.dump([[event["event_type"], event["step"]] for event in job.emitted], file)
