"""The commands that run Durax and its peers, each as a process of its own."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turns import Command

HERE = Path(__file__).parent
Settings = dict[str, Any]

# Its fastest settings on a CPU, and those that keep it off the network.
_MAXTEXT = {
    "attention": "dot_product",
    "remat_policy": "none",
    "scan_layers": False,
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_checkpointing": False,
    "log_period": 1,
}


@dataclasses.dataclass
class Measured:
    metrics: list[dict[str, Any]]
    peak_gb: float
    seconds_to_last_metrics: float  # from the start of the process
    kernels: str


def workload(width: int, mlp: int, vocab: int, length: int, rows: int) -> dict[str, Any]:
    return {
        "base_num_decoder_layers": 4,
        "base_emb_dim": width,
        "base_num_query_heads": width // 64,
        "base_num_kv_heads": width // 64,
        "head_dim": 64,
        "base_mlp_dim": mlp,
        "vocab_size": vocab,
        "max_target_length": length,
        "per_device_batch_size": rows,
        "dtype": "float32",
        "dataset_type": "synthetic",
        "eval_interval": -1,
        "steps": 10**5,
    }


def run_process(command: Sequence[Any]) -> tuple[str, float]:
    """The process's output, and its peak resident memory in GB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        log.seek(0)
        if status:
            sys.exit(f"{' '.join(words)} failed:\n{log.read()[-3000:]}")
        return output.read(), usage.ru_maxrss * 1024 / 1e9


def run_alone(command: Command) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        metrics, started = Path(folder, "metrics.jsonl"), time.time()
        _, peak = run_process(command(Path(folder)))
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        return Measured(lines, peak, metrics.stat().st_mtime - started, kernels_of(Path(folder)))


def kernels_of(folder: Path) -> str:
    """What a Durax run chose; nothing for a peer."""
    file = folder / "run/kernels.json"
    phases = json.loads(file.read_text())["phases"].values() if file.exists() else []
    names = "attention", "grouped_matmul", "remat_policy"
    return " ".join(f"{name}={chosen[name]}" for chosen in phases for name in names if chosen[name])


def durax(settings: Settings, config: str = "base.yml") -> Command:
    command = [sys.executable, "-m", "durax", "train", config]
    return _train(command, {"enable_checkpointing": False, **settings})


def maxtext(peers: Path, settings: Settings) -> Command:
    config = next((peers / "maxtext").glob("lib/*/site-packages/maxtext/configs/base.yml"))
    python = ["env", "DECOUPLE_GCLOUD=TRUE", peers / "maxtext/bin/python"]
    return _train([*python, "-m", "maxtext.trainers.pre_train.train", config], settings | _MAXTEXT)


def pytorch(peers: Path, settings: Settings) -> Command:
    return script("peers/pytorch_llama.py", settings, python=peers / "pytorch/bin/python")


def script(name: str, settings: Settings, python: Path | str = sys.executable) -> Command:
    return lambda folder: [python, HERE / name, json.dumps(settings), folder / "metrics.jsonl"]


def _train(command: list[Any], settings: Settings) -> Command:
    def in_folder(folder: Path) -> list[Any]:
        own = {"base_output_directory": folder, "metrics_file": folder / "metrics.jsonl"}
        keys = {"run_name": "run", **own, "jax_cache_dir": "", **settings}
        return [*command, *(f"{key}={value}" for key, value in keys.items())]

    return in_folder
