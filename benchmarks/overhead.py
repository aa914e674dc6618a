"""The two sides of speed.py's `overhead`. Each writes a line after each step.

The arguments are a JSON object of settings, and the file to write. With `train_files`, this is a
full run that logs every step, writes TensorBoard and saves. Without, it is a bare loop that gives
the compiled step one random batch again and again.
"""

import json
import logging
import sys
import time
from pathlib import Path
from typing import TextIO

import jax
import numpy as np

import durax
from durax.cli.huge_pages import restart_with_huge_pages
from durax.parallel.mesh import create_mesh
from durax.parallel.runtime import start_runtime
from durax.parallel.sharding import filled
from durax.train.step import TrainStep


class CountSaves(durax.Callback):
    def __init__(self, lines: TextIO) -> None:
        self.lines, self.saves, self.first_save = lines, 0, 0.0

    def on_checkpoint(self, trainer: durax.Trainer, status: durax.Status) -> None:
        self.saves += 1
        self.first_save = self.first_save or time.time()

    def on_step_end(self, trainer: durax.Trainer, status: durax.Status) -> None:
        # Starting half a period late puts the next save in the middle of the measurement.
        period = trainer.config.checkpoint_period_seconds
        if self.saves and time.time() - self.first_save > period / 2:
            print(json.dumps({"saves": self.saves}), file=self.lines, flush=True)


def full_run(config: durax.Config, lines: TextIO) -> None:
    with durax.Trainer(config, [CountSaves(lines)]) as trainer:
        trainer.fit(steps=1)  # its save imports Orbax, which a run does only once
        trainer.fit()


def bare_loop(config: durax.Config, lines: TextIO) -> None:
    start_runtime(config)
    step = TrainStep(config, create_mesh(config))
    compiled, template = step.lower().compile(), step.batch_template
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=step.shape)
    batch = filled(template, type(template)(tokens, tokens, 1, np.arange(step.shape.length)))
    state = step.initial_state(step.model.init(0))
    while True:
        state, _ = jax.block_until_ready(compiled(state, batch, np.float32(1e-4)))
        print("{}", file=lines, flush=True)


restart_with_huge_pages()  # as `durax train` does
logging.basicConfig(level=logging.INFO)
settings, path = json.loads(sys.argv[1]), Path(sys.argv[2])
config = durax.load_config(**settings, base_output_directory=str(path.parent))
with path.open("w") as lines:
    (full_run if "train_files" in settings else bare_loop)(config, lines)
