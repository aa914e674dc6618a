"""A tiny run, for tests that drive the whole trainer."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from durax.config import load_config

ROOT = Path(__file__).resolve().parents[1]

# Tests that keep these sizes share compiled programs through the cache.
TINY = {
    "base_emb_dim": 32,
    "base_mlp_dim": 64,
    "base_num_decoder_layers": 2,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "max_target_length": 32,
    "global_batch_size": 8,
    "dtype": "float32",
    "dataset_type": "synthetic",
    "steps": 6,
    "eval_interval": -1,
    "enable_tensorboard": False,
    "jax_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", ""),
}


def tiny_config(folder, **overrides):
    return load_config(**TINY | {"base_output_directory": folder} | overrides)


def tiny_arguments(folder, **overrides):
    settings = TINY | {"base_output_directory": folder} | overrides
    return [f"{key}={value}" for key, value in settings.items()]


def start_durax(*arguments, devices=1, env=None, **options):
    """Start the real command as a process, with its output captured."""
    return subprocess.Popen(
        [sys.executable, "-m", "durax", *map(str, arguments)],
        env=os.environ
        | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
    )


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_job(*arguments, processes=2, **options):
    """Start the command as several processes that join over loopback."""
    job = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}", "NNODES": str(processes)}
    return [
        start_durax(*arguments, env=job | {"NODE_RANK": str(rank)}, **options)
        for rank in range(processes)
    ]


def run_job(*arguments, codes=(0, 0), **options):
    """Run the command as a job that ends with these codes. Gives each process's two outputs."""
    job = start_job(*arguments, processes=len(codes), **options)
    try:
        # Side by side, since a process whose pipe is full would hold the others up.
        with ThreadPoolExecutor(len(job)) as threads:
            outputs = list(threads.map(lambda process: process.communicate(timeout=600), job))
    finally:
        for process in job:
            process.kill()
    assert [process.returncode for process in job] == list(codes), outputs
    return outputs


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(run_dir):
    """Each step's loss; after a resume, the last line for a step counts."""
    lines = read_lines(Path(run_dir) / "metrics.jsonl")
    return {line["step"]: line["learning/loss"] for line in lines if "learning/loss" in line}
