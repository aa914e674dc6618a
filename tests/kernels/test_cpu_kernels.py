"""Each fast kernel against a plain reference, in values and in gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from durax.kernels.grouped_matmul import grouped_matmul
from durax.kernels.loss import LossOptions, cross_entropy
from durax.kernels.rows import add_rows, take_rows
from durax.kernels.xla_attention import blockwise_attention, dot_product_attention


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_same_with_gradients(fast, plain, arrays, tolerance=2e-5):
    def with_gradients(function):
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(jnp.asarray(normal(out.shape)[0], out.dtype))

    found, expected = (jax.jit(functools.partial(with_gradients, f))() for f in (fast, plain))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), atol=tolerance, rtol=tolerance)


def test_the_reference_attention_is_jaxs_own_within_each_document():
    query, key, value = normal((1, 4, 9, 8), (1, 2, 9, 8), (1, 2, 9, 8))
    found = dot_product_attention(query, key, value, jnp.array([[1] * 3 + [2] * 6]), window=4)
    alone = (array[:, :, 3:].swapaxes(1, 2) for array in (query, key, value))
    expected = jax.nn.dot_product_attention(
        *alone, scale=1, is_causal=True, local_window_size=(3, 0)
    )
    np.testing.assert_allclose(found[:, :, 3:], expected.swapaxes(1, 2), atol=1e-5)


def test_a_sink_takes_its_share_of_the_attention():
    # With equal scores, token i spreads its attention over i + 1 keys and a sink worth e^s keys.
    ones, sinks = jnp.ones((1, 2, 4, 3)), jnp.log(jnp.array([1.0, 5.0]))
    found = dot_product_attention(0 * ones, ones, ones, jnp.ones((1, 4)), sinks=sinks)
    keys = np.arange(1, 5)
    np.testing.assert_allclose(found[0, :, :, 0], [keys / (keys + 1), keys / (keys + 5)], rtol=1e-6)


@pytest.mark.parametrize(
    ("length", "kv_heads", "options", "dtype"),
    [
        (64, 4, {}, jnp.float32),
        (50, 2, {"window": 20}, jnp.float32),
        (50, 1, {"soft_cap": 3.0, "window": 5}, jnp.float32),
        (11, 2, {}, jnp.float32),
        (64, 2, {}, jnp.bfloat16),
    ],
)
def test_blockwise_attention(length, kv_heads, options, dtype):
    query, *others = normal((3, 4, length, 8), (3, kv_heads, length, 8), (3, kv_heads, length, 6))
    index = np.arange(length)
    # One document; three that straddle blocks; one and then padding.
    segments = jnp.array([index * 0 + 1, 1 + (index >= 7) + (index >= 37), index < length // 2])
    assert_same_with_gradients(
        functools.partial(blockwise_attention, segment_ids=segments, block=16, **options),
        functools.partial(dot_product_attention, segment_ids=segments, **options),
        [jnp.asarray(array, dtype) for array in (query / 2, *others)],
        2e-5 if dtype == jnp.float32 else 5e-2,
    )


@pytest.mark.parametrize("tiles", [1, 4])
@pytest.mark.parametrize("options", [LossOptions(8), LossOptions(64), LossOptions(7, 2.0, 0.1)])
def test_chunked_loss(options, tiles):
    options = options._replace(vocab_tiles=tiles)
    random = np.random.default_rng(1)
    targets, weights = random.integers(0, 50, (2, 13)), random.choice(np.float32([0, 0.3]), (2, 13))

    def plain(hidden, head):
        logits = hidden @ head.T
        if options.soft_cap:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (weights * (losses + options.z_loss * jax.nn.logsumexp(logits, -1) ** 2)).sum()

    def fast(hidden, head):
        return cross_entropy(hidden, head, targets, weights, options)[0]

    arrays = normal((2, 13, 16), (50, 16))
    assert_same_with_gradients(fast, plain, arrays)
    sums = cross_entropy(*arrays, targets, weights, options)[1]
    np.testing.assert_allclose(0.3 * sum(sums.values()), plain(*arrays), rtol=1e-5)


def test_tiles_whose_logits_are_far_apart_give_the_exact_loss():
    hidden, head = jnp.ones((1, 3, 1)), jnp.array([[-500.0], [-501], [0], [1], [500], [500]])
    labels = jnp.array([[0, 3, 5]]), jnp.ones((1, 3))
    options = LossOptions(8, vocab_tiles=3)
    loss = jax.value_and_grad(lambda head: cross_entropy(hidden, head, *labels, options)[0])
    value, gradient = loss(head)
    np.testing.assert_allclose(value, 1000 + 499 + 3 * np.log(2), rtol=1e-6)
    np.testing.assert_allclose(gradient[:, 0], [-1, 0, 0, -1, 1.5, 0.5], atol=1e-6)


def test_an_accelerators_loss_stores_narrow_logits_only_to_train(like_an_accelerator):
    hidden, head = (jnp.bfloat16(x) for x in normal((1, 64, 16), (50, 16)))
    labels = np.arange(64)[None] % 50, np.full((1, 64), 1 / 64, np.float32)

    def fast(hidden, head):
        return cross_entropy(hidden, head, *labels, LossOptions(64))[0]

    def plain(hidden, head):
        logits = jnp.float32(hidden) @ jnp.float32(head).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[0]).mean()

    assert_same_with_gradients(fast, plain, (hidden, head), tolerance=4e-3)
    np.testing.assert_allclose(jax.jit(fast)(hidden, head), jax.jit(plain)(hidden, head), rtol=1e-6)
    assert "bf16[64,50] = dot_general" in str(jax.make_jaxpr(jax.grad(fast))(hidden, head))


@pytest.mark.parametrize("kernel", ["tiled", "ragged", "triton"])
def test_grouped_matmul(kernel):
    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(product, sizes, rows, matrices, d_out):
        out, pull_back = jax.vjp(lambda *arrays: product(*arrays, sizes), rows, matrices)
        return out, pull_back(d_out)

    def plain(rows, matrices, sizes):
        group = (jnp.arange(len(rows))[:, None] >= jnp.cumsum(sizes)).sum(1)
        return jnp.einsum("rg,ri,gio->ro", jax.nn.one_hot(group, len(sizes)), rows, matrices)

    fast = functools.partial(grouped_matmul, kernel=kernel)
    arrays = normal((300, 70), (4, 70, 40), (300, 40))
    random = np.random.default_rng(0)
    drawn = [
        random.multinomial(n, random.dirichlet([0.5] * 4)) for n in random.integers(301, size=20)
    ]
    for sizes in map(np.int32, [[75] * 4, [0] * 4, [0, 300, 0, 0], [128, 0, 129, 1], *drawn]):
        found, expected = (with_gradients(f, sizes, *arrays) for f in (fast, plain))
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4), found, expected)


@pytest.mark.parametrize("count", [3, 200])
def test_rows_add_up_by_id_without_a_scatter(like_an_accelerator, count):
    table, rows = normal((count, 5), (2, 350, 5))
    gradient = jax.jit(lambda ids: jax.vjp(lambda t: take_rows(t, ids), table)[1](rows)[0])
    sums = jax.jit(lambda ids: add_rows(rows, ids, count))
    random = np.random.default_rng(0)
    # Some ids are out of range, and the commonest fills several blocks.
    drawn = [random.zipf(1.5, (2, 350)).clip(0, 999) - shift for shift in (0, 1, 2)]
    for ids in map(np.int32, [*drawn, np.ones((2, 350)), random.integers(count, size=(2, 350))]):
        expected = np.einsum("abc,abd->cd", ids[..., None] == np.arange(count), rows)
        np.testing.assert_allclose(gradient(ids), expected, atol=1e-4)
        np.testing.assert_allclose(sums(ids), expected, atol=1e-4)
    assert "scatter" not in gradient.lower(ids).as_text()
