"""Drives the compiled step by itself, on packed rows that a tiny model can learn."""

import jax
import numpy as np

from durax.data.batch import Batch
from durax.parallel.mesh import create_mesh
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.helpers import tiny_config

ROWS, LENGTH, VOCAB = 16, 32, 64


def packed_batch(seed):
    """Documents that count in threes, with uneven padding so that shards hold unequal tokens."""
    random, index = np.random.default_rng(seed), np.arange(LENGTH)
    starts = (random.random((ROWS, LENGTH)) < 0.1) | (index == 0)
    positions = index - np.maximum.accumulate(starts * index, axis=1)
    segment_ids = starts.cumsum(1) * (index < random.integers(8, 2 * LENGTH, (ROWS, 1)))
    inputs = (random.integers(VOCAB, size=(ROWS, 1)) + 3 * index) % VOCAB
    return Batch(inputs, (inputs + 3) % VOCAB, segment_ids, positions)


def configure(layout="", **settings):
    """`layout` is like `fsdp=2 dcn_data=2 microbatches=2`. Gives the config and its mesh."""
    sizes = {name: int(size) for name, size in (word.split("=") for word in layout.split())}
    settings["gradient_accumulation_steps"] = sizes.pop("microbatches", 1)
    for name, size in sizes.items():
        settings[f"{name if '_' in name else 'ici_' + name}_parallelism"] = size
    config = tiny_config("unused", **{"global_batch_size": ROWS, "vocab_size": VOCAB} | settings)
    return config, create_mesh(config, jax.devices("cpu")[: np.prod([1, *sizes.values()])])


class Driver:
    def __init__(self, layout="", model=None, optimizer=None, **settings):
        self.step = TrainStep(*configure(layout, **settings), model, optimizer)
        self.compiled = self.step.lower().compile()

    def start(self, params=None):
        model = self.step.model
        if params is not None:
            return self.step.initial_state(filled(model.template, params))
        with model.context():
            params = model.init(0)
        return self.step.initial_state(params)

    def place(self, state_on_host):
        return filled(self.step.state_template, state_on_host)

    def batch(self, rows):
        rows = packed_batch(rows) if isinstance(rows, int) else rows
        return filled(self.step.batch_template, Batch(*(x.reshape(self.step.shape) for x in rows)))

    def run(self, state, batches, rate=3e-3):
        """The last state and each metric's history. A batch is its rows, or its seed."""
        history = []
        for rows in batches:
            state, metrics = self.compiled(state, self.batch(rows), np.float32(rate))
            history.append(jax.device_get(metrics))
        return state, jax.tree.map(lambda *values: np.array(values), *history)


def on_host(tree):
    """A copy, which outlives the donation of its source."""
    return jax.tree.map(np.array, tree)


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, on_host(found), on_host(expected))


def assert_close(found, expected, **tolerance):
    def check(a, b):
        np.testing.assert_allclose(np.float32(a), np.float32(b), **tolerance)

    jax.tree.map(check, on_host(found), on_host(expected))
