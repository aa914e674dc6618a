"""The balancing loss keeps its strength through import and export."""

import json

import numpy as np
import pytest

from durax.config import load_config
from durax.config.loading import preset_names
from durax.data.batch import Batch
from tests.convert.hf import reference
from tests.convert.hf.reference import TOKENS, torch, transformers
from tests.convert.hf.test_importing import edit_config, model_of
from tests.model.architectures import run


def save_config(case, folder, **changes):
    model_type, settings = reference.CASES[case]
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    edit_config(folder, **changes)


@pytest.mark.parametrize("case", ["mixtral", pytest.param("qwen3-moe", marks=pytest.mark.long)])
def test_the_same_weights_get_the_balancing_loss_of_transformers(case, tmp_path):
    # transformers pools rows and layers before it judges the load, so there is one of each.
    theirs = reference.save_tiny(case, tmp_path, num_hidden_layers=1, router_aux_loss_coef=0.02)
    row = TOKENS[:1]
    expected = 0.02 * theirs(torch.tensor(row), output_router_logits=True).aux_loss.item()
    _, model, params = reference.load_in_durax(tmp_path)
    batch = Batch(row, row, np.ones_like(row), np.arange(row.size)[None])
    sums = run(model, model.loss, params, batch)[1]
    assert sums["moe_lb_loss"] / row.size == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("case", "stated", "weight", "bias_rate"),
    [
        ("qwen3-moe", {"router_aux_loss_coef": 0.01}, 0.03, 0),
        ("qwen3-next", {}, 0.002, 0),
        ("gpt-oss", {"router_aux_loss_coef": 0.9}, 0.002, 0),
        ("gpt-oss", {"router_aux_loss_coef": 0.01}, 0.02, 0),
        # These have two layers of experts.
        ("deepseek-v2", {}, 0.002, 0),
        ("deepseek-v3", {}, 0.0002, 0.001),
        ("deepseek-v3", {"model_type": "kimi_k2", "aux_loss_alpha": 0.001}, 0.002, 0.001),
    ],
)
def test_an_import_is_balanced_as_its_makers_did_it(case, stated, weight, bias_rate, tmp_path):
    save_config(case, tmp_path, **stated)
    model = model_of(tmp_path)
    assert (model.load_balance_loss_weight, model.routed_bias_update_rate) == (weight, bias_rate)
    assert model_of(tmp_path, load_balance_loss_weight=0).load_balance_loss_weight == 0


@pytest.mark.parametrize(
    ("case", "key"), [("gpt-oss", "router_aux_loss_coef"), ("deepseek-v3", "aux_loss_alpha")]
)
def test_an_export_states_the_coefficient_in_its_familys_terms(case, key, durax_says, tmp_path):
    reference.save_tiny(case, tmp_path / "in")
    asked = f"load_parameters_path={tmp_path}/in", "load_balance_loss_weight=0.06"
    durax_says("export", *asked, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())[key] == 0.03
    assert model_of(tmp_path / "out").load_balance_loss_weight == 0.06


def test_each_preset_with_experts_has_its_published_coefficient():
    for_each_layer = {"deepseek2-16b": 1e-3, "deepseek3-671b": 1e-4, "kimi-k2-1t": 1e-4}
    models = {name: load_config(model_name=name).model for name in preset_names()}
    models = {name: model for name, model in models.items() if model.num_experts > 1}
    assert len(models) > 10
    for name, model in models.items():
        if name in for_each_layer:
            expected = for_each_layer[name] * (model.num_layers - model.first_num_dense_layers)
        elif name == "gemma4-26b":  # Google publishes none, and this is the one in MaxText
            expected = 0.001
        else:
            expected = (0.02 if name == "mixtral-8x7b" else 0.001) * model.num_experts_per_tok
        assert model.load_balance_loss_weight == pytest.approx(expected), name
