"""Tokens a second and MFU on this machine's GPUs, beside published rates:  python benchmarks/gpu.py

Both models train on packed rows of the default text, Python's own source, in bfloat16.
"""

import statistics
import sys

from trainers import durax, run_alone, run_process

SHARED = {"hardware": "gpu", "dtype": "bfloat16", "steps": 30, "eval_interval": -1}
CASES = {
    "GPT-2 124M (llm.c publishes 468,000 tokens a second on an H100)": {
        "model_name": "gpt2",
        "vocab_size": 50304,
        "max_target_length": 1024,
        "per_device_batch_size": 64,
    },
    "Llama 3.2 1B (the aim is 50% MFU)": {
        "model_name": "llama3.2-1b",
        "max_target_length": 2048,
        "per_device_batch_size": 8,
    },
}

device, _ = run_process([sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"])
for name, settings in CASES.items():
    overrides = dict(word.split("=", 1) for word in sys.argv[1:])
    lines = run_alone(durax(SHARED | settings | overrides)).metrics[5:]
    rate = statistics.median(line["perf/per_device_tokens_per_sec"] for line in lines)
    shares = [line["perf/mfu"] for line in lines if "perf/mfu" in line]
    mfu = f"{statistics.median(shares):.1%}" if shares else "unknown"
    print(f"{name} on {device.strip()}: {rate:,.0f} tokens a second a device, MFU {mfu}")
