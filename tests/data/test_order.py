import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data.order import Interleaver, scramble, shuffled

quick = settings(derandomize=True, deadline=None, max_examples=60)
weights = st.lists(st.floats(0.001, 100), min_size=1, max_size=9)


def test_scramble_is_splitmix64():
    assert scramble(np.array([0], np.uint64)).tolist() == [0xE220A8397B1DCDAF]


def test_the_order_never_changes():
    """Checkpoints hold a position in this order. If this fails, mend the code, not the numbers."""
    two_epochs = shuffled(np.arange(20), 10, 0).tolist()
    assert two_epochs == [6, 0, 8, 7, 1, 3, 4, 9, 5, 2, 1, 6, 4, 3, 8, 2, 0, 9, 7, 5]
    far = shuffled(np.array([0, 1, 10**13]), 10**11 + 3, 7).tolist()
    assert far == [27443332799, 20652906769, 24727625597]
    dealt = Interleaver([0.5, 0.3, 0.2]).deal(np.arange(10))
    assert [places.tolist() for places, _ in dealt] == [[0, 2, 4, 6, 8], [1, 5, 9], [3, 7]]


@quick
@given(size=st.integers(1, 3000), seed=st.integers(0, 2**40), epoch=st.integers(0, 10**9))
def test_an_epoch_has_each_row_once(size, seed, epoch):
    rows = shuffled(epoch * size + np.arange(size), size, seed)
    assert sorted(rows.tolist()) == list(range(size))


def test_the_shuffle_is_global_and_fresh_for_each_epoch_and_seed():
    size = 40_000
    first, second = shuffled(np.arange(2 * size), size, 0).reshape(2, size)
    others = np.arange(size), np.roll(first, 1), second, shuffled(np.arange(size), size, 1)
    for other in others:
        # Cells of 100 on average: chi-squared has 361 degrees of freedom and a deviation of 27.
        cells, _, _ = np.histogram2d(first, other, bins=20)
        assert 250 < ((cells - 100) ** 2 / 100).sum() < 470


@quick
@given(weights=weights, start=st.integers(0, 10**15))
def test_a_mixture_deals_each_position_once_and_each_source_in_turn(weights, start):
    mixture = Interleaver(weights)
    dealt = mixture.deal(start + np.arange(200))
    assert sorted(np.concatenate([places for places, _ in dealt])) == list(range(200))
    for (_, draws), before in zip(dealt, mixture.counts(start), strict=True):
        assert draws.tolist() == list(range(before, before + len(draws)))


@quick
@given(weights=weights, position=st.integers(0, 100_000))
def test_a_mixture_holds_its_proportions_at_every_position(weights, position):
    exact = [position * weight / sum(weights) for weight in weights]
    assert Interleaver(weights).counts(position) == pytest.approx(exact, abs=2)


@quick
@given(weights=weights, limit=st.integers(1, 500))
def test_a_mixture_ends_where_a_source_would_pass_its_limit(weights, limit):
    mixture = Interleaver(weights)
    length = mixture.length([limit] * len(weights))
    assert max(mixture.counts(length)) == limit < max(mixture.counts(length + 1))
