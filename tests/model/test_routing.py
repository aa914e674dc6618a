import jax
import numpy as np
import pytest

import durax
from durax.data.batch import NO_LOSS
from tests.helpers import read_lines, tiny_config
from tests.model.architectures import MODELS, new_model, packed_batch, random_params, run
from tests.steps import Driver, assert_close, on_host
from tests.steps import packed_batch as step_rows

SHALLOW = {"base_num_decoder_layers": 1}


def test_each_routers_bias_moves_against_its_own_load_and_stays_in_float32():
    model = new_model(**MODELS["latent"], weight_dtype="bfloat16")
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), model.template)
    load = np.float32([[9, 1, 5, 5, 5, 5, 5, 5], [0, 8, 0, 0, 0, 0, 0, 0]])
    moved = model.update_buffers(params, {"expert_load": load})
    main, ahead = moved["layers"]["mlp"], moved["mtp"]["depth_1"]["layer"]["mlp"]
    np.testing.assert_array_equal(main["routing_bias"], np.float32([[-0.01, 0.01, *[0] * 6]]))
    np.testing.assert_array_equal(ahead["routing_bias"], np.float32([0.01, -0.01, *[0.01] * 6]))
    assert not params["layers"]["mlp"]["routing_bias"].any()
    assert params["layers"]["mlp"]["routing_bias"].dtype == np.float32


def test_random_routing_spreads_tokens_that_the_router_would_not():
    model = new_model(num_experts=4, num_experts_per_tok=2, use_random_routing=True)
    params = random_params(model)
    params["layers"]["mlp"]["router"]["kernel"][...] = 0  # equal scores choose experts 0 and 1
    load = run(model, model.loss, params, packed_batch())[1]["expert_load"]
    np.testing.assert_allclose(load, load.mean(), rtol=0.25)
    assert (load[0] != load[1]).any()


def router_gradient(**settings):
    model = new_model(num_experts=4, load_balance_loss_weight=0, **SHALLOW, **settings)
    with_gradients = jax.value_and_grad(model.loss, has_aux=True)
    (loss, _), gradients = run(model, with_gradients, random_params(model), packed_batch())
    return loss, np.abs(gradients["layers"]["mlp"]["router"]["kernel"]).max()


@pytest.mark.parametrize("scores", ["softmax", pytest.param("sigmoid", marks=pytest.mark.slow)])
def test_a_top_1_router_learns_though_its_weight_is_always_1(scores):
    loss, gradient = router_gradient(routed_score_func=scores)
    plain_loss, rounding = router_gradient(routed_score_func=scores, straight_through_router=False)
    assert loss == pytest.approx(plain_loss, rel=1e-6)
    assert rounding < 1e-4 and gradient > 0.1


def test_masking_the_prompts_changes_neither_the_balancing_loss_nor_its_gradient():
    # Without a straight-through gradient, only the balancing loss moves a top-1 router.
    settings = {"num_experts": 4, "straight_through_router": False, "load_balance_loss_weight": 1}
    settings |= {"opt_type": "sgd", "gradient_clipping_threshold": 0}
    driver = Driver("microbatches=2", **settings, **SHALLOW)
    first = on_host(driver.start())

    def after_a_step(prompt_length):
        rows = step_rows(0)
        rows.targets[:12, :prompt_length] = NO_LOSS
        state, history = driver.run(driver.place(first), [rows], rate=1.0)
        return history["moe_lb_loss"], state["params"]["layers"]["mlp"]["router"]["kernel"]

    whole, masked = after_a_step(0), after_a_step(30)
    assert 1 < whole[0] < 2
    assert np.abs(whole[1] - first["params"]["layers"]["mlp"]["router"]["kernel"]).max() > 0.01
    assert_close(masked, whole, atol=1e-5)


def extreme_loads(folder, text, steps, **settings):
    """The idlest and the busiest expert's load in any layer, over the run's last fifth."""
    settings |= {"dataset_type": "files", "train_files": str(text), "global_batch_size": 32}
    config = tiny_config(folder, enable_checkpointing=False, steps=steps, **settings)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit()
    lines = read_lines(f"{config.run_dir}/metrics.jsonl")
    last = lines[-steps // 5 :]
    return [np.mean([x[f"learning/expert_load_{end}"] for x in last]) for end in ("min", "max")]


@pytest.mark.slow
def test_by_default_no_expert_falls_idle(test_data, tmp_path):
    idlest, busiest = extreme_loads(tmp_path, test_data / "tinyshakespeare.txt", 200, num_experts=8)
    assert idlest > 0.4 and busiest < 1.7


def busiest_load(folder, text, rate, steps):
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
    bias = {"routed_score_func": "sigmoid", "routed_bias": True, "routed_bias_update_rate": rate}
    return extreme_loads(folder, text, steps, **experts, **bias, load_balance_loss_weight=0)[1]


@pytest.mark.parametrize(
    ("rate", "steps"),
    [
        pytest.param(0.005, 100, marks=pytest.mark.slow),
        # At DeepSeek's rate, the bias takes some 800 steps to catch up with a new router.
        pytest.param(0.001, 1500, marks=pytest.mark.long),
    ],
)
def test_on_real_text_the_bias_alone_evens_the_load(rate, steps, test_data, tmp_path):
    assert busiest_load(tmp_path, test_data / "tinyshakespeare.txt", rate, steps) < 1.5


@pytest.mark.long
def test_without_the_bias_the_load_is_uneven(test_data, tmp_path):
    assert busiest_load(tmp_path, test_data / "tinyshakespeare.txt", 0, 100) > 3
