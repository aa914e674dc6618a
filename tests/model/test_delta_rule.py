import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from durax.model.delta_net import gated_delta_rule


def token_by_token(query, key, value, log_decay, strength, segment_ids, state):
    def step(state, token):
        query, key, value, log_decay, strength, goes_on = token
        state *= (jnp.exp(log_decay) * goes_on)[..., None, None]
        error = value - jnp.einsum("bhk,bhkv->bhv", key, state)
        state += key[..., None] * (strength[..., None] * error)[..., None, :]
        return state, jnp.einsum("bhk,bhkv->bhv", query, state)

    goes_on = jnp.diff(segment_ids, prepend=segment_ids[:, :1])[:, None] == 0
    tokens = [jnp.moveaxis(x, 2, 0) for x in (query, key, value, log_decay, strength, goes_on)]
    state, outputs = jax.lax.scan(step, state, tokens)
    return jnp.moveaxis(outputs, 0, 2), state


@pytest.mark.parametrize(("length", "chunk_size"), [(29, 7), (70, 64)])
def test_chunks_give_the_values_and_gradients_of_the_recurrence(length, chunk_size):
    random, shape = np.random.default_rng(0), (3, 2, length)
    query, key, value = (random.normal(size=(*shape, width)) for width in (5, 5, 3))
    # One key again and again, written at full strength, is the hardest system to solve.
    key[0], strength = key[0, :, :1], np.where(np.arange(3)[:, None, None], random.random(shape), 1)
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    log_decay = -random.exponential(size=shape) * np.array([1e-3, 30])[:, None]
    # Documents that fill the row, that end with the chunks, and that end anywhere.
    index = np.arange(length)
    segment_ids = np.stack([0 * index, index // chunk_size, (random.random(length) < 0.2).cumsum()])
    arrays = [np.float32(x) for x in (query, key, value, log_decay, strength)]
    arrays.append(np.float32(random.normal(size=(3, 2, 5, 3))))

    def results_and_gradients(rule):
        results, pull_back = jax.vjp(lambda *a: rule(*a[:-1], segment_ids, a[-1]), *arrays)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    rules = functools.partial(gated_delta_rule, chunk_size=chunk_size), token_by_token
    found, expected = (jax.jit(functools.partial(results_and_gradients, rule))() for rule in rules)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=2e-4), found, expected
    )
