"""Durax beside MaxText and PyTorch on this machine's CPU. docs/performance.md has the method.

    python benchmarks/speed.py [MEASURE ...] --peers FOLDER --text tinyshakespeare.txt

Within each round the contestants take turns. A figure is the median of the rounds' ratios.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chart import bar_chart
from trainers import HERE, durax, maxtext, pytorch, run_alone, run_process, script, workload
from turns import take_turns

WORKLOADS = {
    "vocab": workload(256, 1024, 32000, 512, 4),
    "dense": workload(768, 2048, 4096, 512, 4),
    "long": workload(256, 1024, 4096, 4096, 1),
}
PEERS = {"MaxText": maxtext, "PyTorch": pytorch}


class Ratio(NamedTuple):
    name: str
    numerator: float
    denominator: float


def steps(options: argparse.Namespace) -> Iterator[Ratio]:
    for name, settings in WORKLOADS.items():
        for peer, train in PEERS.items():
            ours, theirs = take_turns(durax(settings), train(options.peers, settings))
            yield Ratio(f"{name}: step seconds, {peer} / Durax", theirs.step, ours.step)
            yield Ratio(f"{name}: peak GB, {peer} / Durax", theirs.peak_gb, ours.peak_gb)


def ceiling(options: argparse.Namespace) -> Iterator[Ratio]:
    size = 3072
    large_product = script("peers/large_product.py", {"size": size})
    for name, settings in WORKLOADS.items():
        run, product = take_turns(durax(settings), large_product)
        line = run.metrics[-1]
        tflops = line["perf/per_device_tflops_per_sec"] * line["perf/step_time_seconds"]
        rates = tflops / run.step, 2e-12 * size**3 / product.step
        yield Ratio(f"{name}: TFLOP/s, Durax / one large product", *rates)


def _plot_steps(medians: dict[str, float], path: Path) -> None:
    def bars(measure: str) -> dict[str, float]:
        return {"Durax": 1.0} | {peer: medians[f"{measure}, {peer} / Durax"] for peer in PEERS}

    titles = {"step seconds": "Time a step, over Durax's", "peak GB": "Peak memory, over Durax's"}
    panels = {t: {w: bars(f"{w}: {key}") for w in WORKLOADS} for key, t in titles.items()}
    path.write_text(bar_chart(panels))


def length(options: argparse.Namespace) -> Iterator[Ratio]:
    settings = WORKLOADS["long"] | {"steps": 3}
    long, short = (run_alone(durax(settings | {"max_target_length": n})) for n in (16384, 4096))
    yield Ratio("peak GB, length 16,384 / 4,096", long.peak_gb, short.peak_gb)


def startup(options: argparse.Namespace) -> Iterator[Ratio]:
    tiny = workload(128, 384, 256, 128, 8) | {"steps": 1}
    theirs = run_alone(maxtext(options.peers, tiny)).seconds_to_last_metrics
    with tempfile.TemporaryDirectory() as folder:
        kept = {"base_output_directory": folder, "jax_cache_dir": f"{folder}/cache"}
        settings = tiny | kept | {"enable_checkpointing": True}
        runs = (run_alone(durax(settings | {"steps": n})) for n in (1, 2))
        cold, warm = (run.seconds_to_last_metrics for run in runs)
    yield Ratio("seconds to the first step, MaxText / Durax", theirs, cold)
    yield Ratio("seconds to the first step, MaxText / Durax restarting", theirs, warm)


def overhead(options: argparse.Namespace) -> Iterator[Ratio]:
    # The run's clock goes on during the other's turns, so 120 s is a minute of its own.
    real = {"dataset_type": "files", "train_files": str(options.text), "log_period": 1}
    sides = WORKLOADS["dense"], WORKLOADS["dense"] | real | {"checkpoint_period_seconds": 120}
    bare_loop, full_run = (script("overhead.py", side) for side in sides)
    bare, full = take_turns(bare_loop, full_run, seconds=60)
    if (saves := full.metrics[-1]["saves"] - full.metrics[0]["saves"]) != 1:
        sys.exit(f"the measured minute held {saves} saves, not one")
    means = (statistics.mean(side.seconds) for side in (full, bare))
    yield Ratio("mean step seconds, full run / bare loop", *means)


def experts(options: argparse.Namespace) -> Iterator[Ratio]:
    mixture = {"num_experts": 8, "num_experts_per_tok": 2}
    for name in ("dense", "vocab"):
        dense = WORKLOADS[name]
        sparse = dense | mixture | {"base_moe_mlp_dim": dense["base_mlp_dim"] // 2}
        runs = take_turns(durax(sparse), durax(dense))
        yield Ratio(f"{name}: step seconds, experts / dense", *(run.step for run in runs))


def shakespeare(options: argparse.Namespace) -> Iterator[Ratio]:
    text = options.text.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        files = {key: Path(folder, f"{key}.txt") for key in ("train_files", "eval_files")}
        files["train_files"].write_bytes(text[: len(text) * 9 // 10])
        files["eval_files"].write_bytes(text[len(text) * 9 // 10 :])
        recipe = "configs/examples/shakespeare-fast.yml"
        ours = run_alone(durax(files | {"enable_checkpointing": True}, recipe))
        peer = options.peers / "pytorch/bin/python", HERE / "peers/pytorch_shakespeare.py"
        output, _ = run_process([*peer, files["train_files"]])
    if (loss := ours.metrics[-1]["eval/avg_loss"]) > 1.88:
        sys.exit(f"the recipe ended at an evaluation loss of {loss:.3f}, above 1.88")
    theirs = json.loads(output)["seconds"]
    yield Ratio("seconds to 1.88, nanoGPT stand-in / Durax", theirs, ours.seconds_to_last_metrics)


def main() -> None:
    functions = steps, ceiling, length, startup, overhead, experts, shakespeare
    measures = {function.__name__: function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=measures, metavar="MEASURE", help="%(choices)s")
    parser.add_argument("--peers", type=Path, help="the folder that peers/install.sh filled")
    parser.add_argument("--text", type=Path, help="tinyshakespeare.txt")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to draw `steps` in")
    options = parser.parse_args()
    needs = {"peers": {"steps", "startup", "shakespeare"}, "text": {"overhead", "shakespeare"}}
    for option, needy in needs.items():
        if needy & set(options.names) and not getattr(options, option):
            parser.error(f"these measures need --{option}")

    for name in options.names:
        rounds, medians = defaultdict(list), {}
        for _ in range(options.rounds):
            for ratio in measures[name](options):
                print(ratio, file=sys.stderr)
                rounds[ratio.name].append(ratio)
        for label, ratios in rounds.items():
            values = sorted(ratio.numerator / ratio.denominator for ratio in ratios)
            top, bottom = (statistics.median(ratio[side] for ratio in ratios) for side in (1, 2))
            spread = f"{values[0]:.3f} to {values[-1]:.3f}; {top:.3g} / {bottom:.3g}"
            medians[label] = statistics.median(values)
            print(f"{label}: {medians[label]:.3f} ({spread})", flush=True)
        if name == "steps" and options.plot:
            _plot_steps(medians, options.plot)


if __name__ == "__main__":
    main()
