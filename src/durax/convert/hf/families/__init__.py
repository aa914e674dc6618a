"""The family table: how each `model_type` spells the decoder's options and parameters."""

from durax.convert.hf.families import deepseek, gpt_oss, llama, olmo, qwen3_next
from durax.convert.hf.families.family import Family, Json, Part, Whole

# An export takes the first family that can express the model, so plainer ones come first.
FAMILIES: dict[str, Family] = {
    **llama.FAMILIES,
    **olmo.FAMILIES,
    **deepseek.FAMILIES,
    **gpt_oss.FAMILIES,
    **qwen3_next.FAMILIES,
}

__all__ = ["FAMILIES", "Family", "Json", "Part", "Whole"]
