"""The shuffle and the mixture. Runs resume by this order, so it must never change.

It is integer arithmetic alone: no library's random stream is promised to stay as it is.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 8
_WEIGHT_UNITS = 1_000_000


def scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each uint64 state."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def shuffled(draws: np.ndarray, size: int, seed: int, backwards: bool = False) -> np.ndarray:
    """The row of each draw from `size` rows: every epoch of `size` draws is a fresh permutation.

    `backwards` inverts each epoch's permutation.
    """
    epochs, rows = np.divmod(draws.astype(np.uint64), size)
    keys = scramble(scramble(np.array([seed], np.uint64)) ^ epochs)
    # A Feistel network permutes a square just above `size`; what lands outside goes round again.
    side = max(math.isqrt(size - 1) + 1, 4)
    pending = np.arange(len(rows))
    while len(pending):
        left, right = np.divmod(rows[pending], side)
        for round_ in range(_ROUNDS)[:: -1 if backwards else 1]:
            kept = left if backwards else right
            noise = scramble(keys[pending] ^ (kept * _ROUNDS + round_)) % side
            if backwards:
                left, right = (right + side - noise) % side, kept
            else:
                left, right = kept, (left + noise) % side
        rows[pending] = left * side + right
        pending = pending[rows[pending] >= size]
    return rows.astype(np.int64)


@functools.lru_cache(maxsize=4096)
def turn_of_last_row(epoch: int, size: int, seed: int) -> int:
    """How many of this epoch's draws come before that of row `size - 1`."""
    return int(shuffled(np.array([epoch * size + size - 1]), size, seed, backwards=True)[0])


class Interleaver:
    """Deals positions to sources in proportion, evenly spread, with no state."""

    def __init__(self, weights: Sequence[float]) -> None:
        total = math.fsum(weights)
        self.shares = [max(1, round(weight / total * _WEIGHT_UNITS)) for weight in weights]

    @classmethod
    def of_shares(cls, shares: Sequence[int]) -> "Interleaver":
        """With exactly these shares, which rounding again could move."""
        mixture = cls(shares)
        mixture.shares = list(shares)
        return mixture

    def counts(self, position: int) -> list[int]:
        """How many of the positions before this one each source got."""
        return _counts(position, self.shares)

    def deal(self, positions: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each source: which of these positions are its own, and its draw at each."""
        before, after = _counts(positions, self.shares), _counts(positions + 1, self.shares)
        return [(np.flatnonzero(a > b), b[a > b]) for b, a in zip(before, after, strict=True)]

    def length(self, limits: Sequence[int]) -> int:
        """The most positions that take no source past its limit."""
        low, high = 0, sum(limits)
        while low < high:
            middle = (low + high + 1) // 2
            fits = all(n <= limit for n, limit in zip(self.counts(middle), limits, strict=True))
            low, high = (middle, high) if fits else (low, middle - 1)
        return low


def _counts(position: int | np.ndarray, shares: list[int]) -> list:
    # Halving the sources keeps each within log2(sources) rows of its exact share.
    if len(shares) == 1:
        return [position]
    first, second = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    whole, rest = divmod(position, sum(shares))  # in two steps, so that int64 never overflows
    taken = whole * sum(first) + (rest * sum(first) + sum(shares) // 2) // sum(shares)
    return _counts(taken, first) + _counts(position - taken, second)
