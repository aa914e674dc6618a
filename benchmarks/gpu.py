"""Durax beside compiled PyTorch on one GPU of this machine. docs/performance.md has the method.

    python benchmarks/gpu.py [WORKLOAD ...] [key=value ...] [--peers FOLDER] [--toy]

The keys go to every run, so `train_files=... tokenizer_path=...` replaces the default text.
"""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainers import Settings, durax, kernels_of, run_alone, run_process, script
from turns import Command

from durax.config import load_config

WORKLOADS: dict[str, Settings] = {
    "gpt2": {
        "model_name": "gpt2",
        "vocab_size": 50304,
        "max_target_length": 1024,
        "per_device_batch_size": 64,
    },
    "llama1b": {"model_name": "llama3.2-1b", "max_target_length": 2048, "per_device_batch_size": 8},
    "wide": {
        "model_name": "llama3.1-8b",
        "base_num_decoder_layers": 6,
        "vocab_size": 32768,
        "max_target_length": 8192,
        "per_device_batch_size": 2,
    },
    "moe": {
        "model_name": "qwen3-30b-a3b",
        "base_num_decoder_layers": 4,
        "num_experts": 64,
        "vocab_size": 32768,
        "max_target_length": 2048,
        "per_device_batch_size": 8,
    },
}
SHARED = {"hardware": "gpu", "dtype": "bfloat16", "eval_interval": -1, "steps": 40}
# Python's library, cut between its definitions, has documents about as long as web text's.
DEFAULT_TEXT = {"document_separator": r"\n\n\n"}
# Each workload keeps its kind of layers, at a size that a CPU can try.
TOY = {
    "hardware": "cpu",
    "steps": 15,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_moe_mlp_dim": 32,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "vocab_size": 512,
    "max_target_length": 64,
    "per_device_batch_size": 2,
}
WARM_UP_STEPS, PROFILED_STEPS = 10, 3


def contestants(settings: Settings, torch_python: Any) -> dict[str, Command]:
    """The peer comes first, and Durax with its defaults second."""
    default = durax(settings)
    flags = f"XLA_FLAGS={os.environ.get('XLA_FLAGS', '')} --xla_gpu_deterministic_ops=false"
    return {
        "PyTorch": script(
            "peers/pytorch_compiled.py", load_config(**settings).values(), torch_python
        ),
        "Durax": default,
        "  one document a row": durax(settings | {"dataset_type": "synthetic"}),
        "  not deterministic": lambda folder: ["env", flags, *default(folder)],
        "  fp8": durax(settings | {"quantization": "fp8"}),
    }


def compare(settings: Settings, torch_python: Any) -> Iterator[str]:
    config, seconds = load_config(**settings), {}
    tokens = config.per_device_batch_size * config.max_target_length
    yield f"{'Tokens a second':>38}{'MFU':>8}{'Over PyTorch':>14}{'Over Durax':>12}  Ran with"
    for name, command in contestants(settings, torch_python).items():
        try:
            run = run_alone(command)
        except SystemExit as failure:  # the others' figures are still worth their time
            print(failure, file=sys.stderr)
            yield f"{name:<22}{'failed':>16}"
            continue
        lines = run.metrics[WARM_UP_STEPS:]
        seconds[name] = statistics.median(line["perf/step_time_seconds"] for line in lines)
        shares = [line["perf/mfu"] for line in lines if "perf/mfu" in line]
        mfu = f"{statistics.median(shares):.1%}" if shares else ""
        over_pytorch, over_durax = (
            f"{seconds[other] / seconds[name]:.2f}x" if other in seconds else ""
            for other in ("PyTorch", "Durax")
        )
        rate = tokens / seconds[name]
        yield f"{name:<22}{rate:>16,.0f}{mfu:>8}{over_pytorch:>14}{over_durax:>12}  {run.kernels}"


def profile(settings: Settings) -> Iterator[str]:
    """What the run chose, and each kernel's time in a step, the longest first."""
    from jax.profiler import ProfileData

    traced = {"skip_first_n_steps_for_profiler": WARM_UP_STEPS, "profiler_steps": PROFILED_STEPS}
    with tempfile.TemporaryDirectory() as folder:
        run_process(durax(settings | traced | {"profiler": "xplane"})(Path(folder)))
        yield kernels_of(Path(folder))
        trace = ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))

    # A GPU's streams hold its kernels. A CPU has only the host's threads, among which XLA's run.
    planes = list(trace.planes)
    on_gpu = [line for p in planes if "GPU" in p.name for line in p.lines if "Stream" in line.name]
    milliseconds: dict[str, float] = collections.defaultdict(float)
    for line in on_gpu or (line for plane in planes for line in plane.lines):
        for event in line.events:
            if on_gpu or "hlo_op" in dict(event.stats):
                # XLA numbers the copies of a fusion, one for each layer.
                name = event.name.rstrip("0123456789").rstrip("._")
                milliseconds[name] += event.duration_ns / 1e6 / PROFILED_STEPS
    total = sum(milliseconds.values())
    for name, own in sorted(milliseconds.items(), key=lambda item: -item[1]):
        yield f"{own:9.3f} ms {own / total:6.1%}  {name}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="WORKLOAD | key=value", help=" ".join(WORKLOADS)
    )
    parser.add_argument("--peers", type=Path, help="what peers/install.sh filled; else this Python")
    parser.add_argument("--profiles", type=Path, default=Path("runs/gpu-profiles"))
    parser.add_argument("--toy", action="store_true", help="try the script itself, on a CPU")
    options = parser.parse_intermixed_args()
    overrides = dict(word.split("=", 1) for word in options.words if "=" in word)
    names = [word for word in options.words if "=" not in word] or list(WORKLOADS)
    if unknown := set(names) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    torch_python = options.peers / "pytorch/bin/python" if options.peers else sys.executable

    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    describe = "import jax; print(jax.devices()[0].device_kind, 'with jax', jax.__version__)"
    needs = "import torch" + ("" if options.toy else "; assert torch.cuda.is_available()")
    if subprocess.run([torch_python, "-c", needs], capture_output=True).returncode:
        parser.error(
            f"{torch_python} has no PyTorch for this GPU. "
            "Run `benchmarks/peers/install.sh FOLDER pytorch`, and give --peers FOLDER"
        )
    hardware = run_process([sys.executable, "-c", describe])[0].strip()
    options.profiles.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for name in names:
        text = {} if "train_files" in overrides else DEFAULT_TEXT
        settings = SHARED | text | WORKLOADS[name] | (TOY if options.toy else {}) | overrides
        print(f"\n{name} on {hardware}")
        for line in compare(settings, torch_python):
            print(line, flush=True)
            has_failed |= line.endswith("failed")
        file = options.profiles / f"{name}.txt"
        try:
            file.write_text("\n".join(profile(settings)) + "\n")
            print(f"The kernel profile is in {file}")
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
