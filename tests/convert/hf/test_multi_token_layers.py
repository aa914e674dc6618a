"""Multi-token prediction under its published names, with the arithmetic of vLLM's drafters."""

import functools
import json

import jax
import numpy as np
import pytest

from durax.config import load_config
from durax.errors import ConfigError, InputError
from durax.model import Model
from durax.parallel.mesh import create_mesh
from tests.convert.hf import reference
from tests.convert.hf.reference import load_in_durax, torch
from tests.convert.hf.test_importing import model_of, params_of
from tests.convert.hf.test_published_layouts import load, save
from tests.convert.hf.test_recent_families import BATCH, INPUTS, TARGETS
from tests.helpers import TINY
from tests.model.architectures import DELTA_NET, random_params, run

# The embedding's norm, the state's norm, the joining matrix, the layer and the last norm.
DEEPSEEK = [
    f"model.layers.3{end}" for end in (".enorm", ".hnorm", ".eh_proj", "", ".shared_head.norm")
]
QWEN = [
    f"mtp.{end}"
    for end in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0", "norm")
]


def save_with_predictor(case, folder):
    """Gives the model, and the predictor as a function from its last states to logits."""
    *names, layer_name, norm_name = DEEPSEEK if case == "deepseek-v3" else QWEN
    generator = torch.Generator().manual_seed(1)
    # The last layer of another model has attention, and experts where the family has them.
    donor = reference.save_tiny(case, folder, vocab_size=7, bos_token_id=0, eos_token_id=0)
    last = {name: tensor for name, tensor in load(folder).items() if "model.layers.2." in name}
    tensors = {name.replace("model.layers.2", layer_name): tensor for name, tensor in last.items()}
    shapes = zip([*names, norm_name], [(32,), (32,), (32, 64), (32,)], strict=True)
    own = {
        f"{name}.weight": 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes
    }
    theirs = reference.save_tiny(case, folder)
    tensors |= load(folder) | own
    if case == "deepseek-v3":
        tensors[f"{layer_name}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{layer_name}.shared_head.head.weight"] = tensors["lm_head.weight"]
    save(tensors, folder)
    embedding_scale, state_scale, join, last_scale = own.values()

    def norm(x, scale):
        unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return unit * (scale if case == "deepseek-v3" else 1 + scale)

    def predict(state, next_tokens):
        embedded, length = theirs.model.embed_tokens(next_tokens), next_tokens.shape[1]
        x = torch.cat([norm(embedded, embedding_scale), norm(state, state_scale)], -1) @ join.T
        rotation = theirs.model.rotary_emb(x, torch.arange(length)[None])
        causal = torch.full((length, length), -1e9).triu(1)
        x = donor.model.layers[-1](x, position_embeddings=rotation, attention_mask=causal)
        return theirs.lm_head(norm(x, last_scale))

    return theirs, predict


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("deepseek-v3", marks=pytest.mark.slow),
        pytest.param("qwen3.5-moe", marks=pytest.mark.slow),
        pytest.param("qwen3-next", marks=pytest.mark.long),
        pytest.param("qwen3.5", marks=pytest.mark.long),
    ],
)
def test_a_published_layer_is_trained_and_exported(case, durax_says, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    theirs, predict = save_with_predictor(case, source)
    state = theirs.model(torch.tensor(INPUTS)).last_hidden_state
    logits = predict(state[:, :-1], torch.tensor(INPUTS[:, 1:]))
    targets = torch.tensor(TARGETS[:, 1:])
    expected = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="sum").item()

    _, model, params = load_in_durax(source)
    assert run(model, model.loss, params, BATCH)[1]["mtp_loss"] == pytest.approx(
        0.1 * expected, 1e-5
    )

    durax_says("export", f"load_parameters_path={source}", "--out", out)
    torch.testing.assert_close(load(out), load(source), rtol=0, atol=0)
    if key := {
        "deepseek-v3": "num_nextn_predict_layers",
        "qwen3.5-moe": "mtp_num_hidden_layers",
    }.get(case):
        assert json.loads((out / "config.json").read_text())[key] == 1


@pytest.mark.parametrize("case", ["deepseek-v3", "qwen3.5"])
def test_only_the_user_drops_the_layer(case, tmp_path):
    save_with_predictor(case, tmp_path)
    kept = params_of(tmp_path)
    assert kept.pop("mtp").keys() == {"depth_1"}
    np.testing.assert_equal(params_of(tmp_path, mtp_num_layers=0), kept)
    with pytest.raises(ConfigError, match="has mtp_num_layers=1"):
        model_of(tmp_path, mtp_num_layers=2)

    save({name: x for name, x in load(tmp_path).items() if x.shape != (32, 64)}, tmp_path)
    with pytest.raises(InputError, match=r"lacks the tensors \S+(eh_proj|fc)\.weight$"):
        params_of(tmp_path)


def test_the_index_alone_tells_whether_there_is_a_layer(tmp_path):
    save_with_predictor("qwen3.5", tmp_path)
    index = {"weight_map": dict.fromkeys(load(tmp_path), "not-downloaded.safetensors")}
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert model_of(tmp_path).mtp_num_layers == 1


def test_an_export_keeps_the_depths_that_its_family_has_room_for(tmp_path, caplog):
    caplog.set_level("INFO")
    # With a factor that the export has to fold into each norm before the head.
    own = {"model_name": "qwen3.5-2b", "mixer_pattern": "DA", "normalize_embedding_logits": True}
    settings = TINY | DELTA_NET | own | {"vocab_size": 261, "normalization_layer_epsilon": 1e-12}
    config = load_config(**settings, mtp_num_layers=2)
    mesh = create_mesh(config, jax.devices()[:1])
    params = random_params(Model(config, mesh))
    reference.export(config, params, tmp_path)
    assert "no place for 1 of the layers of multi-token prediction" in caplog.text

    original = Model(config.replace(mtp_num_layers=1), mesh), params
    found, expected = (
        run(model, functools.partial(model.loss, weights), BATCH)[1]["mtp_loss"]
        for model, weights in (load_in_durax(tmp_path)[1:], original)
    )
    assert found == pytest.approx(expected, rel=1e-5)
