"""Files as DeepSeek, Moonshot, OpenAI and Qwen publish them: quantized, with further layers."""

import jax
import numpy as np
import pytest

from durax.config import load_config
from durax.convert.sources import open_weights
from durax.errors import InputError
from tests.convert.hf import reference
from tests.convert.hf.reference import torch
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


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("deepseek-v3", ["model.layers.3.eh_proj.weight", "model.layers.3.mlp.gate.weight"]),
        ("qwen3-next", ["mtp.fc.weight"]),
    ],
)
def test_layers_of_multi_token_prediction_are_left_out_aloud(case, names, tmp_path, caplog):
    reference.save_tiny(case, tmp_path)
    save(load(tmp_path) | dict.fromkeys(names, torch.ones(2)), tmp_path)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params_of(tmp_path)))
    assert "without its multi-token prediction" in caplog.text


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
    ],
)
def test_a_variant_that_we_lack_is_refused_by_name(case, changes, message, tmp_path):
    model_type, settings = reference.CASES[case]
    reference.transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(InputError, match=message):
        model_of(tmp_path)
