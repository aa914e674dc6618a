"""An Optax rule sees each of the decoder's matrices alone, as it would in a plain Flax model."""

import functools
import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import durax
from durax.errors import ConfigError
from durax.model.params import by_name
from durax.parallel.sharding import filled
from durax.train.step import TrainStep
from tests.helpers import read_lines
from tests.steps import assert_close, configure, on_host

MODEL = {"num_experts": 2, "mlp_bias": True}
# Enough kinds of arrays to cover each way of stacking and fusing, and few enough to compile fast.
TRAINED = ["qkv/kernel", "mlp/up", "mlp_norm", "final_norm"]


def apart(tree):
    """Those arrays, as a model without stacks or fused products would hold them."""
    named = by_name(on_host(tree))
    arrays = {"final_norm": named["final_norm/scale"]}
    for layer in range(2):
        arrays[f"{layer}/norm"] = named["layers/mlp_norm/scale"][layer]
        qkv = named["layers/attention/qkv/kernel"][layer]  # [embed, kv heads, q q k v, head_dim]
        for name, part in (("q", qkv[:, :, :2]), ("k", qkv[:, :, 2]), ("v", qkv[:, :, 3])):
            arrays[f"{layer}/{name}"] = part.reshape(32, -1)
        for expert, half in np.ndindex(2, 2):
            kernel, bias = (named[f"layers/mlp/up/{n}"][layer, expert] for n in ("kernel", "bias"))
            arrays[f"{layer}/{expert}/{half}/kernel"] = kernel[:, half]
            arrays[f"{layer}/{expert}/{half}/bias"] = bias[half]
    return arrays


def uneven(template, seed):
    """Each slice along each axis has a size of its own, so that a shared norm would show."""
    random = np.random.default_rng(seed)

    def draw(leaf):
        sizes = np.ix_(*(random.lognormal(0, 0.5, size) for size in leaf.shape))
        return np.float32(functools.reduce(np.multiply, sizes, random.normal(size=leaf.shape)))

    return jax.tree.map(draw, template)


def decaying_matrices(rate):
    return optax.adamw(rate, weight_decay=1.0, mask=lambda tree: jax.tree.map(is_matrix, tree))


def is_matrix(array):
    return array.ndim == 2


def clipped_lars(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.lars(rate, 0.1, 1.0))


@pytest.mark.parametrize(
    ("factory", "layout"),
    [
        (optax.lamb, ""),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (decaying_matrices, "fsdp=2 expert=2 tensor=2"),
                (functools.partial(optax.adafactor, min_dim_size_to_factor=2), ""),
                (optax.contrib.muon, ""),
                (clipped_lars, "expert=2"),
            ]
        ),
    ],
)
def test_the_update_is_that_of_separate_arrays(factory, layout):
    step = TrainStep(*configure(layout, **MODEL, trainable_parameters_mask=TRAINED), None, factory)
    optimizer, template = step.optimizer, step.optimizer.trainable
    params = filled(template, uneven(template, 0))
    state, update = optimizer.initial_state(params), jax.jit(optimizer.update)
    plain, expected = factory(0.1), apart(params)
    plain_state, plain_update = plain.init(expected), jax.jit(plain.update)
    for seed in (1, 2):
        gradients = uneven(template, seed)
        with step.model.context():
            params, state = update(params, filled(template, gradients), state, 0.1)
        changes, plain_state = plain_update(apart(gradients), plain_state, expected)
        expected = jax.tree.map(np.add, expected, on_host(changes))
    assert_close(apart(params), expected, atol=2e-4, rtol=1e-4)


def test_each_layer_draws_its_own_noise():
    settings = {"trainable_parameters_mask": ["mlp_norm", "attention_norm"]}
    noisy = functools.partial(optax.noisy_sgd, key=0)
    optimizer = TrainStep(*configure(**settings), None, noisy).optimizer
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), optimizer.trainable)
    noise, _ = jax.jit(optimizer.update)(zeros, zeros, optimizer.initial_state(zeros), 1.0)
    first, second = noise["layers"]["mlp_norm"]["scale"]
    assert (first != second).all()


def test_the_state_is_split_like_the_parameters():
    config, mesh = configure("fsdp=2 expert=2 tensor=2", **MODEL, trainable_parameters_mask=TRAINED)
    state = by_name(TrainStep(config, mesh, None, optax.lion).optimizer.template)
    gate, key = (
        state[f"optax/0/mu/layers/{name}/kernel"] for name in ("mlp/up/gate", "attention/qkv/key")
    )
    assert (gate.shape, key.shape) == ((2, 2, 32, 64), (2, 32, 16))
    assert gate.sharding.spec == jax.P(None, "expert", "fsdp", "tensor")
    assert key.sharding.spec == jax.P(None, ("fsdp", "expert"), "tensor")


def test_too_many_separate_arrays_are_refused_with_the_key_that_stacks_them():
    def clipped(rate):
        return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate, 0.9))

    settings = {"num_experts": 2048, "trainable_parameters_mask": ["mlp/up"]}
    with pytest.raises(ConfigError, match=r"8,192 matrices.*optax_stacked_layers=true"):
        TrainStep(*configure(**settings), None, clipped)
    step = TrainStep(*configure(**settings, optax_stacked_layers=True), None, clipped)
    trace = by_name(step.optimizer.template)["optax/1/0/trace/layers/mlp/up/kernel"]
    assert trace.shape == (2, 2048, 32, 2, 64)


@pytest.mark.slow
def test_a_released_run_of_lamb_and_a_top_1_router_resumes_on_its_curve(tmp_path, monkeypatch):
    """Commit 5dc0a41 wrote the archive, at step 4 of 12. No later one may write it again."""
    with tarfile.open(Path(__file__).with_name("released_run.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    with durax.Trainer(durax.load_config("run.yml"), devices=jax.devices()[:1]) as trainer:
        assert trainer.step == 4
        trainer.fit()
    curve = json.loads(Path("curve.json").read_text())
    for line, expected in zip(read_lines("runs/default/metrics.jsonl"), curve, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-4)
