"""Trains tiny models with real MaxText, and packs their checkpoints and losses into an archive.

    python record_maxtext.py ARCHIVE.zip [CASE ...]

Run it with the Python of an environment that has maxtext==0.2.7.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SAVED_STEP = 3  # MaxText counts from 0, so this checkpoint has had four updates

# Durax gets these same arguments. The rate is high, so that every weight leaves its first value.
COMMON = """
    override_model_config=true base_emb_dim=8 base_mlp_dim=12 base_num_query_heads=4
    base_num_kv_heads=2 head_dim=6 base_num_decoder_layers=2 vocab_size=32 max_target_length=16
    dtype=float32 packing=false attention=dot_product remat_policy=none dataset_type=synthetic
    steps=8 learning_rate=0.03 warmup_steps_fraction=0 learning_rate_final_fraction=1
    adam_weight_decay=0 gradient_clipping_threshold=0 load_balance_loss_weight=0
"""
_EXPERTS = "num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=12 sparse_matmul=false"
_GEMMA3 = "model_name=gemma3-4b base_num_decoder_layers=14 sliding_window_size=5"
_OLD_FORMAT = "checkpoint_storage_use_ocdbt=false checkpoint_storage_use_zarr3=false"
_YARN = "rope_type=yarn original_max_position_embeddings=64 rope_factor=4 beta_fast=2"
CASES = {
    "yarn-halves": f"{_YARN} rope_interleave=false rope_attention_scaling=true",
    "llama2-unscanned": f"model_name=llama2-7b scan_layers=false opt_type=adam_pax {_OLD_FORMAT}",
    "llama3.1": "model_name=llama3.1-8b",
    "llama3.3-fused": "model_name=llama3.3-70b base_num_kv_heads=4 fused_qkv=true fused_mlp=true",
    "mistral": "model_name=mistral-7b param_scan_axis=0",
    "mixtral": f"model_name=mixtral-8x7b {_EXPERTS}",
    "qwen2.5": "model_name=qwen2.5-7b",
    "qwen3": "model_name=qwen3-0.6b",
    "qwen3-yarn": f"model_name=qwen3-0.6b {_YARN}",
    "qwen3-moe-unscanned": f"model_name=qwen3-30b-a3b scan_layers=false {_EXPERTS}",
    "gemma": "model_name=gemma-2b",
    "gemma2": "model_name=gemma2-2b sliding_window_size=5",
    "gemma2-unscanned": "model_name=gemma2-2b sliding_window_size=5 scan_layers=false",
    "gemma3": _GEMMA3,
    "gemma3-unscanned": f"{_GEMMA3} base_num_decoder_layers=6 scan_layers=false",
}
_OFFLINE = """
    hardware=cpu jax_cache_dir= skip_jax_distributed_system=true enable_goodput_recording=false
    monitor_goodput=false enable_tensorboard=false async_checkpointing=false per_device_batch_size=2
"""


def record(name, folder):
    """The case's files, by their names in the archive."""
    import jax

    settings = dict(word.split("=") for word in f"{COMMON} {CASES[name]}".split())
    arguments = [f"{key}={value}" for key, value in settings.items()]
    base = Path(importlib.util.find_spec("maxtext").origin).parent / "configs" / "base.yml"
    outputs = [f"base_output_directory={folder}", "run_name=run", f"metrics_file={folder}/metrics"]
    command = [sys.executable, "-m", "maxtext.trainers.pre_train.train", base, *arguments]
    subprocess.run(
        [*command, *outputs, *_OFFLINE.split(), f"checkpoint_period={SAVED_STEP}"],
        env=os.environ | {"DECOUPLE_GCLOUD": "TRUE"},
        check=True,
    )
    lines = map(json.loads, (folder / "metrics").read_text().splitlines())
    facts = {
        "arguments": arguments,
        # MaxText's synthetic data is this one batch, at every step.
        "tokens": jax.random.randint(jax.random.key(0), (2, 17), 0, 32).tolist(),
        "losses": [line["learning/loss"] for line in lines],
    }
    saved = folder / "run" / "checkpoints" / str(SAVED_STEP)
    files = {
        f"{name}/{file.relative_to(folder / 'run')}": file.read_bytes()
        for file in saved.rglob("*")
        if file.is_file()
    }
    return files | {f"{name}/facts.json": json.dumps(facts).encode()}


def main(archive, names):
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            files = record(name, Path(folder))
        if archive.exists():
            with zipfile.ZipFile(archive) as old:
                files |= {n: old.read(n) for n in old.namelist() if not n.startswith(f"{name}/")}
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as new:
            for path in sorted(files):
                new.writestr(path, files[path])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
