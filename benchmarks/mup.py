"""Does the best learning rate stay put as the model widens?

    python benchmarks/mup.py [key=value ...]

Trains a small byte model on Python's own source at each width and rate, and prints the mean loss
of the last quarter of the steps. No text is seen twice. It exits 1 if the best rate moves by more
than one factor of two. Try `opt_type=muon`, or `mup_base_emb_dim=None` to see what muP changes.
"""

import sys
import sysconfig
from pathlib import Path

import jax
import numpy as np

from durax.config import Config, load_config
from durax.data.batch import Batch
from durax.optim.schedule import learning_rate
from durax.parallel.mesh import create_mesh
from durax.train.step import TrainStep

WIDTHS = 32, 64, 128, 256
# Multiples of learning_rate.
FACTORS = 1 / 8, 1 / 4, 1 / 2, 1, 2, 4
SETTINGS = {
    "mup_base_emb_dim": WIDTHS[0],
    "learning_rate": 2**-6,
    "steps": 200,
    "base_num_decoder_layers": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "global_batch_size": 16,
    "max_target_length": 32,
}


def at_width(width: int, overrides: dict[str, str]) -> Config:
    heads = dict.fromkeys(("base_num_query_heads", "base_num_kv_heads"), width // 16)
    return load_config(**SETTINGS | overrides, base_emb_dim=width, base_mlp_dim=2 * width, **heads)


def batches(step: TrainStep) -> list[Batch]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = np.frombuffer(b"".join(map(Path.read_bytes, files)), np.uint8).astype(np.int32)
    steps, length = step.config.run.steps, step.shape.length
    rows = text[: len(text) - len(text) % (length + 1)].reshape(-1, length + 1)
    chosen = np.random.default_rng(0).choice(len(rows), (steps, *step.shape[:2]), replace=False)
    positions = np.broadcast_to(np.arange(length, dtype=np.int32), step.shape)
    segments = np.ones_like(positions)
    return [Batch(each[..., :-1], each[..., 1:], segments, positions) for each in rows[chosen]]


def losses_by_rate(config: Config) -> list[float]:
    step = TrainStep(config, create_mesh(config))
    update, data, steps = step.lower().compile(), batches(step), config.run.steps
    with step.model.context():
        first = step.model.init(config.run.init_weights_seed)

    def train(factor: float) -> float:
        state, losses = step.initial_state(jax.device_put(first, may_alias=False)), []
        for finished, batch in enumerate(data):
            rate = factor * learning_rate(config.optimizer, steps, finished)
            state, metrics = update(state, batch, np.float32(rate))
            losses.append(float(metrics["loss"]))
        return float(np.mean(losses[-steps // 4 :]))

    return [train(factor) for factor in FACTORS]


def main() -> int:
    overrides = dict(argument.split("=", 1) for argument in sys.argv[1:])
    middle = at_width(WIDTHS[0], overrides).optimizer.learning_rate
    print("width", *(f"{middle * factor:>8.2g} " for factor in FACTORS))
    best = []
    for width in WIDTHS:
        losses = losses_by_rate(at_width(width, overrides))
        best.append(int(np.nanargmin(losses)))
        cells = (f"{loss:8.3f}{' *'[index == best[-1]]}" for index, loss in enumerate(losses))
        print(f"{width:5}", *cells, flush=True)
    moved = max(best) - min(best)
    print(f"The best rate (*) moves by a factor of {2**moved}.")
    if at_an_edge := {0, len(FACTORS) - 1} & set(best):
        print("One is at the edge of the grid, so it may move further. Try another learning_rate.")
    return int(moved > 1 or bool(at_an_edge))


if __name__ == "__main__":
    sys.exit(main())
