"""What a student gains by starting from SmolLM2-135M's layers, and by distilling it.

    python benchmarks/adapting.py TRAIN_FILES EVAL_FILES [key=value ...]

First it adds tokens to the model, and compares the old tokens' logits on a sentence. Then it
trains one small shape three ways, on the same rows and at two rates, and prints each held-out loss.
It exits 1 if the logits moved, or if the cut student's best doesn't beat that of random weights.
"""

import itertools
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import durax
from durax.convert.resize import resize
from durax.data.tokenizer import load_tokenizer

MODEL, PRESET, LAYERS = "hf://HuggingFaceTB/SmolLM2-135M", "smollm2-135m", 6
NEW_TOKENS = ["Größenordnung", " pretraining", "日本語"]
PROMPT = "The quick brown fox jumps over the lazy dog, and then it goes home to read a book."
# What learning_rate=auto gives at this width: for loaded weights, and for random ones.
RATES = 2.1e-4, 2.1e-3
SETTINGS = {
    "steps": 32,
    "global_batch_size": 4,
    "max_target_length": 128,
    "eval_interval": 10**6,
    "eval_steps": 12,
    "enable_checkpointing": False,
    "enable_tensorboard": False,
}


def resized(out: Path, **changes: Any) -> Path:
    resize(durax.load_config(load_parameters_path=MODEL, **changes), str(out))
    return out


def held_out(metrics: Mapping[str, float]) -> str:
    return f"{metrics['eval/avg_loss']:.3f} on {metrics['eval/total_weights']:.0f} held-out tokens"


def new_tokens_change_nothing(folder: Path, settings: dict[str, Any]) -> bool:
    with durax.Trainer(durax.load_config(**settings, load_parameters_path=MODEL)) as trainer:
        tokenizer = load_tokenizer(trainer.config.data)
        tokens = np.array([tokenizer.encode(PROMPT)])
        before, old_params = trainer.logits(tokens), trainer.get_params()
        print(f"the teacher: {held_out(trainer.evaluate())}", flush=True)
    tokenizer.backend.add_tokens(NEW_TOKENS)
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    extended = resized(folder / "extended", tokenizer_path=folder / "tokenizer.json")
    config = durax.load_config(**settings, load_parameters_path=extended, run_name="extended")
    with durax.Trainer(config) as trainer:
        after, params = trainer.logits(tokens), trainer.get_params()
    kept = jax.tree.map(lambda old, new: np.array_equal(old, new[: len(old)]), old_params, params)
    moved = np.abs(after[..., : before.shape[-1]] - before).max()
    print(
        f"{before.shape[-1]} tokens became {after.shape[-1]}. The old weights are the same: "
        f"{jax.tree.all(kept)}. Logits of up to {np.abs(before).max():.1f} moved by {moved:.2g}",
        flush=True,
    )
    # A product with a longer table may sum in another order, so the logits' last bits can differ.
    return jax.tree.all(kept) and bool(moved < 1e-4)


def main(folder: Path, train_files: str, eval_files: str, *overrides: str) -> int:
    files = {"train_files": train_files, "eval_files": eval_files, "base_output_directory": folder}
    settings = SETTINGS | files | dict(word.split("=", 1) for word in overrides)
    is_unchanged = new_tokens_change_nothing(folder, settings)

    cut = resized(folder / "cut", base_num_decoder_layers=LAYERS)
    students = {
        "random": {"model_name": PRESET, "base_num_decoder_layers": LAYERS, "add_bos": False},
        "cut": {"load_parameters_path": cut},
        "cut-and-distilled": {"load_parameters_path": cut, "teacher_path": MODEL},
    }
    best = dict.fromkeys(students, np.inf)
    for rate, (name, own) in itertools.product(RATES, students.items()):
        run = {"run_name": f"{name}-{rate}", "learning_rate": rate}
        with durax.Trainer(durax.load_config(**settings | own | run)) as trainer:
            metrics = trainer.fit().metrics
        print(f"{name} at a rate of {rate:g}: {held_out(metrics)}", flush=True)
        best[name] = min(best[name], metrics["eval/avg_loss"])
    return int(not is_unchanged or best["cut"] >= best["random"])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *sys.argv[1:]))
