"""Each layer's metrics, against what the step itself does."""

import jax
import numpy as np

from durax.model.params import by_name
from tests.steps import Driver, assert_close, assert_equal, on_host
from tests.stock_models import Bigram

RATE = 0.5
# At a known rate and without clipping, SGD's update tells the gradient.
SGD = {"opt_type": "sgd", "gradient_clipping_threshold": 0}


def probed(driver):
    """The layers' metrics, and the parameters before and after that step, with its metrics."""
    state = driver.start()
    before = on_host(state)
    health = driver.step.lower_health().compile()(state, driver.batch(0), np.float32(RATE))
    assert_equal(state, before)
    after, metrics = driver.run(state, [0], RATE)
    return on_host(health), before["params"], on_host(after["params"]), metrics


def assert_norms(health, before, after, layers_of):
    def norms(params):
        flat = ([x.ravel() for x in jax.tree.leaves(layer)] for layer in layers_of(params))
        return np.array([np.linalg.norm(np.concatenate(arrays)) for arrays in flat])

    updates = norms(jax.tree.map(np.subtract, after, before))
    assert_close(health["layers/param_norm"], norms(after), rtol=1e-4)
    assert_close(health["layers/update_norm"], updates, rtol=1e-4)
    assert_close(health["layers/grad_norm"], updates / RATE, rtol=1e-4)


def test_a_dense_layer_and_expert_layers_each_have_their_own():
    experts = {"num_experts": 4, "first_num_dense_layers": 1, "base_num_decoder_layers": 3}
    driver = Driver("fsdp=2", attention="dot_product", remat_policy="none", **experts, **SGD)
    health, before, after, metrics = probed(driver)

    def layers_of(params):
        places = ("dense_layers", 0), ("layers", 0), ("layers", 1)
        return [[x[row] for x in by_name(params[group]).values()] for group, row in places]

    assert_norms(health, before, after, layers_of)
    # The embedding starts with an RMS of 1, and each layer adds to it.
    assert (np.diff([1, *health["layers/residual_rms"], 3]) > 0).all()
    # Unit queries and keys give normal scores, of which each layer has about ten thousand.
    assert all(3 < health[f"layers/max_attention_score/{layer}"] < 10 for layer in range(3))
    assert health["layers/expert_load"].shape == (2, 4)
    assert_close(health["layers/expert_load"].max(), metrics["expert_load_max"][0], rtol=1e-6)


def test_the_layers_of_a_stock_model_are_the_entries_of_its_list():
    health, before, after, _ = probed(Driver(model=Bigram, **SGD))
    assert_norms(health, before, after, lambda params: params["layers"].values())
