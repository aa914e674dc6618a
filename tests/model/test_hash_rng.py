import numpy as np
import scipy.stats

from durax.model.params import HashRng


def test_draws_are_normal_and_look_independent():
    draws = HashRng(0)
    arrays = [draws.normal(400, 400), draws.normal(400, 400), HashRng(1).normal(400, 400)]
    assert scipy.stats.kstest(np.ravel(arrays), "norm").pvalue > 0.01
    # Any structure among rows, columns, calls or seeds would lift a random matrix's known norm.
    for joined in (
        np.hstack(arrays),
        np.vstack(arrays),
        np.hstack([arrays[0], arrays[1].T, arrays[2]]),
    ):
        assert np.linalg.norm(joined, 2) < 1.02 * (400**0.5 + 1200**0.5)
    np.testing.assert_array_equal(HashRng(0).normal(400, 400), arrays[0])
