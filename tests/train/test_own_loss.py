import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import durax
from durax.data.batch import has_loss
from durax.train.step import TrainStep
from tests.helpers import losses, tiny_arguments, tiny_config
from tests.steps import Driver, assert_close, configure, on_host, packed_batch
from tests.stock_models import Bigram
from tests.trainers import events

SMOOTHED = "tests.train.test_own_loss:smoothed"


def smoothed(logits, targets, share=0.2):
    wanted = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), share)
    return optax.softmax_cross_entropy(logits, wanted)


def undefined_at_zero(logits, targets):
    """Zero is what a token without a target is given."""
    return smoothed(logits, targets) * jnp.where(targets == 0, jnp.nan, 1)


@pytest.mark.slow
@pytest.mark.parametrize("model", [None, pytest.param(Bigram, marks=pytest.mark.long)])
def test_masks_microbatches_and_a_mesh_work_as_on_whole_logits(model):
    plain_descent = {"opt_type": "sgd", "adam_weight_decay": 0, "gradient_clipping_threshold": 0}
    name = "tests.train.test_own_loss:undefined_at_zero"
    layout = "fsdp=2 tensor=2 microbatches=2"
    driver = Driver(layout, model, loss_factory=name, vocab_size=65, **plain_descent)
    rows = packed_batch(0)
    rows = rows._replace(  # each row is one document, as `logits` takes it
        targets=rows.targets + 1,
        segment_ids=np.minimum(rows.segment_ids, 1),
        positions=np.indices(rows.inputs.shape)[1],
    )
    rows.targets[:5, :9] = -1
    state = driver.start()
    before = on_host(state["params"])
    state, metrics = driver.run(state, [rows], rate=1)

    alone = TrainStep(*configure(vocab_size=65), model).model

    def whole(params):
        logits, counts = alone.logits(params, rows.inputs), has_loss(rows)
        mean = functools.partial(jnp.mean, where=counts)
        return mean(smoothed(logits, rows.targets)), mean(smoothed(logits, rows.targets, 0))

    with alone.context():
        expected, gradients = jax.jit(jax.value_and_grad(whole, has_aux=True))(before)
    assert_close((metrics["loss"][0], metrics["lm_loss"][0]), expected, rtol=1e-5)
    assert_close(jax.tree.map(np.subtract, before, state["params"]), gradients, atol=1e-5)


def fit(folder, steps=None, loss=None, **settings):
    config = tiny_config(folder, **settings)
    with durax.Trainer(config, devices=jax.devices()[:1], loss=loss) as trainer:
        trainer.fit(steps)
    return trainer.run_dir


@pytest.mark.slow
def test_a_resume_needs_the_loss_and_notices_another(tmp_path, durax_says):
    straight = fit(tmp_path / "straight", loss=smoothed)
    run = fit(tmp_path, 2, smoothed)
    branch = tiny_arguments(tmp_path, run_name="branch", load_full_state_path=run)
    for arguments in tiny_arguments(tmp_path), [f"{run}/config.yml"], branch:
        assert "a loss of its own, smoothed" in durax_says("train", *arguments, code=2)
    fit(tmp_path, 2, loss_factory=SMOOTHED)
    assert losses(run).items() <= losses(straight).items()

    fit(tmp_path, 1, functools.partial(smoothed, share=0.5))
    fit(tmp_path, 1, loss_factory="")
    noticed = ["loss" in event["changes"] for event in events(run, "config_change")]
    assert noticed == [False, True, True]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda *arrays: smoothed(*arrays).mean(), r"for targets of shape \(7,\), it gave \(\)"),
        (lambda logits, targets: (targets, {}), "it gave tuple"),
        (lambda logits, targets: targets, "it gave int32"),
        (lambda logits: logits, "takes 1 positional argument"),
    ],
)
def test_a_wrong_function_is_refused(tmp_path, loss, message):
    with pytest.raises(durax.ConfigError, match=f"give each token's loss .*{message}"):
        fit(tmp_path, loss=loss)
