"""Rotary positions in config.json, as transformers 4 or 5 lays them out."""

import math
from typing import Any

from durax.config import ModelConfig
from durax.convert.hf.families import Family, Json
from durax.model.rope import yarn_gain

LLAMA3_KEYS = {
    "rope_scaling_factor": "factor",
    "rope_low_frequency_factor": "low_freq_factor",
    "rope_high_frequency_factor": "high_freq_factor",
    "rope_original_length": "original_max_position_embeddings",
}
YARN_KEYS = {
    "rope_factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
    "beta_fast": "beta_fast",
    "beta_slow": "beta_slow",
    "rope_truncate": "truncate",
}


def read_rope(family: Family, hf: Json) -> dict[str, Any]:
    rope = hf.get("rope_parameters") or {}
    options = {}
    if family.has_local_rope:
        local = rope.get("sliding_attention") or {}
        if _rope_type(local) != "default":
            raise ValueError(
                f"the RoPE type `{_rope_type(local)}` is not supported in local layers"
            )
        base = hf.get("rope_local_base_freq", hf["rope_theta"])
        options["local_rope_max_timescale"] = local.get("rope_theta", base)
        # Here alone, transformers adds rope_scaling to the other parameters, and always truncates.
        rope = (rope.get("full_attention") or {}) | (hf.get("rope_scaling") or {})
        rope |= {"truncate": True}
    elif rope.keys() & {"sliding_attention", "full_attention"}:
        raise ValueError("rope_parameters that differ by layer type are not supported")
    else:
        rope = hf.get("rope_scaling") or rope

    share = rope.get("partial_rotary_factor", hf.get("partial_rotary_factor")) or 1
    if share != 1 and "partial_rotary_factor" not in family.keys:
        raise ValueError(f"partial_rotary_factor={share} is not supported in this family")
    options["partial_rotary_factor"] = share
    options["rope_max_timescale"] = rope.get("rope_theta", hf["rope_theta"])
    if length := hf.get("original_max_position_embeddings"):
        rope = rope | {"original_max_position_embeddings": length}
    match _rope_type(rope):
        case "default":
            return options
        case "linear":
            return options | {"rope_linear_scaling_factor": rope["factor"]}
        case "llama3":
            stretch = {ours: rope[theirs] for ours, theirs in LLAMA3_KEYS.items()}
            return options | stretch | {"rope_type": "llama3.1"}
        case "yarn":
            return options | _read_yarn(rope, hf)
        case other:
            raise ValueError(f"the RoPE type `{other}` is none of default, linear, llama3, yarn")


def _rope_type(rope: Json) -> str:
    return str(rope.get("rope_type", rope.get("type", "default")))


def _read_yarn(rope: Json, hf: Json) -> dict[str, Any]:
    length = hf.get("max_position_embeddings")
    unsaid = {"original_max_position_embeddings": length, "beta_fast": 32, "beta_slow": 1}
    rope = {k: v for k, v in [*unsaid.items(), *rope.items()] if v is not None}
    factor, all_dim = rope["factor"], rope.get("mscale_all_dim", 0)
    gain = usual_gain = yarn_gain(factor)
    if rope.get("mscale") and all_dim:
        gain = yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, all_dim)
    gain = rope.get("attention_factor", gain)
    if not (math.isclose(gain, 1, rel_tol=1e-6) or math.isclose(gain, usual_gain, rel_tol=1e-6)):
        raise ValueError(f"YaRN's attention factor {gain:g} is neither 1 nor 1 + 0.1 ln(factor)")
    return {
        **{ours: ({"truncate": True} | rope)[theirs] for ours, theirs in YARN_KEYS.items()},
        "rope_type": "yarn",
        "rope_attention_scaling": not math.isclose(gain, 1, rel_tol=1e-6),
        "mscale": all_dim,
    }


def write_rope(family: Family, model: ModelConfig) -> dict[str, Any]:
    """In the layout that both versions read."""
    if "rope_theta" not in family.defaults:
        return {}
    hf: dict[str, Any] = {"rope_theta": model.rope_max_timescale}
    if scaling := _scaling(model):
        hf["rope_scaling"] = scaling
    local_base = model.local_rope_max_timescale
    if local_base <= 0:
        local_base = model.rope_max_timescale
    if "rope_local_base_freq" in family.defaults:
        hf["rope_local_base_freq"] = local_base
    elif family.has_local_rope:
        # transformers 5 takes the local layers' base from here alone.
        bases = {"sliding_attention": local_base, "full_attention": model.rope_max_timescale}
        hf["rope_parameters"] = {
            kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()
        }
    return hf


def _scaling(model: ModelConfig) -> dict[str, Any] | None:
    if model.rope_type == "llama3.1":
        stretch = {theirs: getattr(model, ours) for ours, theirs in LLAMA3_KEYS.items()}
        return {"rope_type": "llama3", **stretch}
    if model.rope_type == "yarn":
        stretch = {theirs: getattr(model, ours) for ours, theirs in YARN_KEYS.items()}
        gain = yarn_gain(model.rope_factor) if model.rope_attention_scaling else 1.0
        if model.attention_type == "mla":
            stretch |= {"mscale": model.mscale, "mscale_all_dim": model.mscale}
        return {"rope_type": "yarn", **stretch, "attention_factor": gain}
    if model.rope_type == "default" and model.rope_linear_scaling_factor != 1:
        return {"rope_type": "linear", "factor": model.rope_linear_scaling_factor}
    return None
