"""Files as their makers publish them: quantized, in older layouts, or beside a vision tower."""

import numpy as np
import pytest

from durax.config import load_config
from durax.convert.architecture import differences
from durax.convert.sources import open_weights
from durax.errors import InputError
from tests.convert.hf import reference
from tests.convert.hf.reference import torch, transformers
from tests.convert.hf.test_importing import edit_config, model_of, params_of

safetensors = pytest.importorskip("safetensors.torch")
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 6]}


def load(folder):
    return safetensors.load_file(folder / "model.safetensors")


def save(tensors, folder):
    safetensors.save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")


def test_block_fp8_with_partial_blocks(tmp_path):
    reference.save_tiny("deepseek-v3", tmp_path).to(torch.bfloat16).save_pretrained(tmp_path)
    plain, quantized = load(tmp_path), load(tmp_path)
    for name in [name for name in plain if "proj" in name and name.endswith("weight")]:
        rows, columns = plain[name].shape
        values = torch.empty(rows, columns, dtype=torch.float8_e4m3fn)
        scales, plain[name] = torch.empty(-(-rows // 8), -(-columns // 6)), plain[name].float()
        for i, j in np.ndindex(scales.shape):
            block = slice(8 * i, 8 * i + 8), slice(6 * j, 6 * j + 6)
            scales[i, j] = plain[name][block].abs().max() / 448
            values[block] = (plain[name][block] / scales[i, j]).to(values.dtype)
            plain[name][block] = values[block].float() * scales[i, j]
        quantized |= {name: values, f"{name}_scale_inv": scales}
    save(plain, tmp_path)
    expected = params_of(tmp_path)
    save(quantized, tmp_path)
    edit_config(tmp_path, quantization_config=FP8, model_type="kimi_k2")
    np.testing.assert_equal(params_of(tmp_path), expected)
    assert open_weights(str(tmp_path), load_config()).dtype == "bfloat16"

    edit_config(tmp_path, quantization_config=FP8 | {"weight_block_size": [128, 128]})
    with pytest.raises(InputError, match=r"weight_scale_inv .* doesn't match the blocks"):
        params_of(tmp_path)
    edit_config(tmp_path, ["quantization_config"])
    with pytest.raises(InputError, match=r"doesn't use: .*weight_scale_inv"):
        params_of(tmp_path)


def test_mxfp4_gives_what_transformers_unpacks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference.save_tiny("gpt-oss", tmp_path, intermediate_size=64)
    plain, quantized, random = load(tmp_path), load(tmp_path), np.random.default_rng(0)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = plain[name].shape
        shape = experts, outputs, inputs // 32
        blocks = torch.tensor(random.integers(256, size=(*shape, 16), dtype=np.uint8))
        scales = torch.tensor(random.integers(115, 130, shape, np.uint8))
        plain[name] = convert_moe_packed_tensors(blocks, scales)
        quantized |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        del quantized[name]
    assert len(quantized) == len(plain) + 6
    save(plain, tmp_path)
    expected = params_of(tmp_path)
    save(quantized, tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    np.testing.assert_equal(params_of(tmp_path), expected)


VISION = {"hidden_size": 8, "intermediate_size": 8}
MULTIMODAL = {
    "qwen3.5-moe": ("qwen3_5_moe", VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32}),
    "gemma4-moe": ("gemma4", VISION | {"num_hidden_layers": 1, "position_embedding_size": 4}),
}


@pytest.mark.parametrize("case", MULTIMODAL)
def test_the_text_model_of_a_multimodal_checkpoint(case, tmp_path, caplog):
    (model_type, vision), (text_type, text) = MULTIMODAL[case], reference.CASES[case]
    alone = reference.save_tiny(case, tmp_path)
    expected_model, expected_params = model_of(tmp_path), params_of(tmp_path)
    text = text | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config, **reference.EAGER)
    whole.model.language_model, whole.lm_head = alone.model, alone.lm_head
    reference.assert_same_logits(reference.their_logits(whole), reference.their_logits(alone))
    # As published: the experts are stacked, and the config has no entries for single layers.
    whole.save_pretrained(tmp_path)
    save(whole.state_dict(), tmp_path)
    edit_config(tmp_path, text_config=text | {"model_type": text_type})
    assert any(name.endswith("experts.gate_up_proj") for name in load(tmp_path))

    np.testing.assert_equal(params_of(tmp_path), expected_params)
    assert "without its vision tower" in caplog.text
    assert not differences(model_of(tmp_path), expected_model)


@pytest.mark.parametrize("case", ["deepseek-v3", "gpt-oss", "qwen3-next"])
def test_the_transformers_4_layout(case, tmp_path):
    rope = reference.save_tiny(case, tmp_path).config.rope_parameters
    expected = model_of(tmp_path)
    scaling = {"type" if key == "rope_type" else key: value for key, value in rope.items()}
    old = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    edit_config(tmp_path, ["rope_parameters", "layer_types"], full_attention_interval=3, **old)
    assert model_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob=True"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func=softmax"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("smollm3", {"no_rope_layers": [0, 1, 1]}, "no_rope_layers"),
        ("qwen3-next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0"),
        ("gemma4", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input=8"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers=2"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention=all"),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 20}}}, "per_layer_config"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate=False"),
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(case, changes, message, tmp_path):
    model_type, settings = reference.CASES[case]
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        model_of(tmp_path)
