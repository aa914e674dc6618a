import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durax.data.order.mixture import Interleaver, shares_of
from durax.data.order.shuffle import scramble, shuffled

quick = settings(derandomize=True, deadline=None, max_examples=60)
weights = st.lists(st.floats(0.001, 100) | st.floats(1e-13, 1e-5), min_size=1, max_size=9)


def test_scramble_is_splitmix64():
    assert scramble(np.array([0], np.uint64)).tolist() == [0xE220A8397B1DCDAF]


def test_the_order_never_changes():
    """Checkpoints hold a position in this order. If this fails, mend the code, not the numbers."""
    two_epochs = shuffled(np.arange(20), 10, 0).tolist()
    assert two_epochs == [6, 0, 8, 7, 1, 3, 4, 9, 5, 2, 1, 6, 4, 3, 8, 2, 0, 9, 7, 5]
    far = shuffled(np.array([0, 1, 10**13]), 10**11 + 3, 7).tolist()
    assert far == [27443332799, 20652906769, 24727625597]
    dealt = Interleaver(shares_of([0.5, 0.3, 0.2])).deal(np.arange(10))
    assert [places.tolist() for _, places, _ in dealt] == [[0, 2, 4, 6, 8], [1, 5, 9], [3, 7]]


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
    mixture = Interleaver(shares_of(weights))
    dealt, before = list(mixture.deal(start + np.arange(200))), mixture.counts(start)
    assert sorted(np.concatenate([places for _, places, _ in dealt])) == list(range(200))
    for source, _, draws in dealt:
        assert draws.tolist() == list(range(before[source], before[source] + len(draws)))


@quick
@given(weights=weights, position=st.integers(0, 100_000))
def test_a_mixture_holds_its_proportions_at_every_position(weights, position):
    exact = [position * weight / sum(weights) for weight in weights]
    assert Interleaver(shares_of(weights)).counts(position) == pytest.approx(exact, abs=2)


@quick
@given(weights=weights)
def test_a_weight_keeps_its_share_however_small_it_is(weights):
    exact = [10**18 * weight / sum(weights) for weight in weights]
    counts = Interleaver(shares_of(weights)).counts(10**18)
    assert counts == pytest.approx(exact, rel=0.00101, abs=4)


def test_ordinary_weights_stay_millionths_and_tiny_ones_get_their_rows():
    assert shares_of([5, 1]) == [833_333, 166_667]
    assert shares_of([0.99876544, 0.00123456]) == [998_765, 1235]
    mixture = Interleaver(shares_of([0.99999859, 1.4e-6, 1e-8]))
    assert mixture.counts(10**9) == [999_998_590, 1400, 10]


@quick
@given(weights=weights, limit=st.integers(1, 500))
def test_a_mixture_ends_where_a_source_would_pass_its_limit(weights, limit):
    mixture = Interleaver(shares_of(weights))
    length = mixture.length([limit] * len(weights))
    assert max(mixture.counts(length)) == limit < max(mixture.counts(length + 1))
