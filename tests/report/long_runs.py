"""Five made-up runs with phases, sources, layers and a spike, to look at the pages of:

python -m tests.report.long_runs FOLDER 100000 && durax report FOLDER/*
"""

import math
import sys
from pathlib import Path

import numpy as np

from tests.report.story import Story

RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2
LAYERS, SPIKING_LAYER, EXPERTS = 16, 11, 8
MIXTURES = {
    "ramp": {"web": 0.9, "code": 0.1},
    "main": {"web": 0.7, "code": 0.3},
    "cooldown": {"web": 0.4, "code": 0.3, "math": 0.3},
}


def spike_step(steps):
    return steps * 3 // 5


def long_run(folder, rate, steps):
    """The fourth rate has a spike that spreads from one layer, and the fifth diverges in it."""
    place, random = RATES.index(rate), np.random.default_rng(0)
    rows, period = 512 if place % 2 else 256, max(steps // 1000, 1)
    settings = {"learning_rate": rate, "global_batch_size": rows}
    story = Story(Path(folder, f"lr-{rate:g}"), f"lr-{rate:g}", steps, settings).start()
    story.tokens_a_step, read = rows * 4096, {}

    def loss(step):
        return 2.2 + 0.03 * (place - 2.3) ** 2 + 8 / (step * 1e5 / steps) ** 0.25

    def spike(step, layer):
        since = (step - spike_step(steps)) / period - abs(layer - SPIKING_LAYER)
        return 1 + 20 * math.exp(-since / 4) if place >= 3 and since >= 0 else 1

    def metrics(step):
        for name, share in MIXTURES[phase].items():
            read[f"data/{name}/tokens"] = read.get(f"data/{name}/tokens", 0) + share * rows * 4096
        done = step / steps
        line = read | {
            "learning/loss": loss(step) * spike(step, 9) ** 0.1 + 0.03 * random.normal(),
            "learning/raw_grad_norm": spike(step, 9) * (0.3 + step**-0.3),
            "learning/current_learning_rate": rate * min(20 * done, 1, 5 - 5 * done),
        }
        for layer in range(LAYERS if step % period == 0 else 0):
            unrest = random.uniform(0.9, 1.1) * spike(step, layer)
            line[f"layers/grad_norm/{layer}"] = (0.3 + step**-0.3) / (2 + layer) * unrest
            line[f"layers/update_norm/{layer}"] = 100 * rate * unrest
            line[f"layers/param_norm/{layer}"] = 100 + (10 + layer) * (9 * done) ** 0.5
            line[f"layers/residual_rms/{layer}"] = (1 + layer) * spike(step, layer) ** 0.5
            for expert in range(EXPERTS if layer else 0):
                line[f"layers/expert_load/{layer}/{expert}"] = 50 + expert * layer / step**0.1
        return line

    for part in range(50):
        if phase_begins := {0: "ramp", 5: "main", 40: "cooldown"}.get(part):
            story.emit("phase", name=(phase := phase_begins))
        if part == 20:
            changes = {"checkpoint_period": {"old": 1000, "new": 2000}}
            story.spend("down", steps / 50).emit("config_change", changes=changes).start()
        if part == 25:
            before = dict(read)
            story.stall(30 + steps / 100).train(steps // 60, metrics=metrics)
            story.rollback(story.saved[-1])
            read.update(before)
        story.train(steps // 50, rows / 400, metrics)
        if part == 30 and place == 4:
            return story.train(1, metrics=lambda _: {"learning/loss": None}).give_up()
        score = loss(story.step)
        story.evaluate(score).lines[-1] |= {
            "eval/web/avg_loss": score + 0.2,
            "eval/code/avg_loss": score - 0.9,
            "eval/hellaswag/accuracy_norm": 1.3 / score + 0.003 * random.normal(),
        }
        story.save()
    return story.end()


if __name__ == "__main__":
    for rate in RATES:
        long_run(sys.argv[1], rate, int(sys.argv[2])).write()
