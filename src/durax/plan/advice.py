"""What to change when a step doesn't fit. Each change keeps the tokens of a step."""

import math

from durax.parallel.sharding import RULES
from durax.train.step import TrainStep


def advice(step: TrainStep, state_share: float) -> list[str]:
    """What to change, the cheapest first. `state_share` is of a chip's memory."""
    # The gradients add a third to Adam's state, and no smaller batch mends that.
    changes = _less_activation_memory(step) if state_share < 0.75 else []
    if state_share > 0.25:
        changes += _less_state(step)
    return [*changes, "a larger compile_topology, or more slices with dcn_fsdp_parallelism=-1"]


def _less_activation_memory(step: TrainStep) -> list[str]:
    asked, execution, mesh = step.config.execution, step.model.execution, step.mesh
    changes = []
    if execution.attention == "dot_product":
        changes.append("attention=autoselected never holds all the scores")
    if not execution.scan_layers and mesh.size > 1:
        changes.append("scan_layers=true gathers one layer's parameters at a time")
    rows = step.shape.rows // math.prod(mesh.shape[axis] for axis in RULES["batch"])
    if rows > 1:
        pieces = next(count for count in range(2, rows + 1) if rows % count == 0)
        keys = f"gradient_accumulation_steps={step.shape.microbatches * pieces}"
        if not asked.global_batch_size:
            keys = f"per_device_batch_size={asked.per_device_batch_size / pieces:g} {keys}"
        changes.append(f"{keys} makes the same update from smaller microbatches")
    if execution.remat_policy != "full":
        changes.append("remat_policy=full keeps only each layer's input for the backward pass")
    if rows == 1 and mesh.shape["fsdp"] % 2 == 0 and step.shape.length % 2 == 0:
        keys = f"ici_context_parallelism={2 * abs(asked.ici_context_parallelism)}"
        if asked.ici_fsdp_parallelism != -1:
            keys += " ici_fsdp_parallelism=-1"
        if not asked.global_batch_size:
            keys += f" per_device_batch_size={asked.per_device_batch_size / 2:g}"
        keys += f" gradient_accumulation_steps={step.shape.microbatches * 2}"
        changes.append(f"{keys} splits each row over twice the chips")
    return changes


def _less_state(step: TrainStep) -> list[str]:
    config, changes = step.config, []
    if config.ici_data_parallelism != 1:
        changes.append("ici_data_parallelism=1 ici_fsdp_parallelism=-1 shards what is now copied")
    if step.mesh.shape["data"] > 1 and config.compile_topology_num_slices > 1:
        changes.append("dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 shards across the slices")
    if config.opt_type in ("adamw", "muon"):
        if (config.mu_dtype or config.weight_dtype) == "float32":
            changes.append("mu_dtype=bfloat16 halves the first moment")
        changes.append("opt_type=adafactor keeps almost no optimizer state")
    return changes
