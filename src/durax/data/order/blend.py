"""Rows of one length, dealt from some sources in fixed shares, from where each of them stands."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from durax.data.order.cursor import Cursor, Source
from durax.data.order.shuffle import Interleaver


class MixtureSpec(NamedTuple):
    """The rows that a phase asks for."""

    sources: Sequence[Source]
    length: int
    epochs: int = 0  # passes over a source at most; 0 for no limit


@dataclasses.dataclass(frozen=True)
class MixtureState:
    length: int
    # Every source that the run has read, as it stands before row 0.
    cursors: tuple[Cursor, ...]
    # Which of them the rows come from, and in what shares.
    members: tuple[int, ...]
    shares: tuple[int, ...]
    notices: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @classmethod
    def start(
        cls,
        spec: MixtureSpec,
        cursors: Sequence[Cursor] = (),
        longest: int = 0,
        in_use: Collection[str] = (),
    ) -> "MixtureState":
        """Go on from `cursors`. `longest` and the identities `in_use` are those of all phases."""
        cursors, notices = list(cursors), []
        members: list[int] = []
        for source in spec.sources:
            number = _find(cursors, source, members, in_use)
            # Sources with the same seed would all be shuffled alike.
            seed = None if source.seed is None else number << 32 | source.seed
            # The rows of a source that isn't packed are made for one length.
            block = max(longest, spec.length) if source.is_packed else spec.length
            fresh = Cursor(source.name, source.identity, source.tokens, source.extent, seed, block)
            if number == len(cursors):
                if not source.is_packed and any(each.name == source.name for each in cursors):
                    cause = "with packing=false each length has rows of its own"
                    notices.append(f"{source.name} starts a new epoch, since {cause}")
                cursors.append(fresh)
            elif cause := _why_it_cannot_go_on(cursors[number], source, spec.length):
                cursors[number] = _in_next_epoch(cursors[number], fresh, spec.epochs)
                notices.append(f"{source.name} starts a new epoch, since {cause}")
            else:
                cursors[number] = dataclasses.replace(cursors[number], name=source.name)
            members.append(number)
        shares = tuple(source.share for source in spec.sources)
        return cls(spec.length, tuple(cursors), tuple(members), shares, tuple(notices))

    def grants(self, spec: MixtureSpec) -> bool:
        shares = tuple(source.share for source in spec.sources)
        return self.draws_from(spec) and self.shares == shares

    def draws_from(self, spec: MixtureSpec) -> bool:
        """Whether it has the spec's sources and length, in whatever shares."""
        own = [self.cursors[number].identity for number in self.members]
        return self.length == spec.length and own == [source.identity for source in spec.sources]

    def deal(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
        """For each member with any of these rows: its place among the members, the rows' places
        among `rows`, and where they start and stop in the source."""
        for member, (places, ahead) in enumerate(self._mixture.deal(rows)):
            if len(places):
                yield member, places, *self.cursors[self.members[member]].spans(ahead, self.length)

    def cursors_at(self, row: int) -> list[Cursor]:
        cursors = list(self.cursors)
        for number, rows in zip(self.members, self._mixture.counts(row), strict=True):
            cursors[number] = cursors[number].after(rows, self.length)
        return cursors

    def end(self, epochs: int) -> int | None:
        """The most rows that take no member past this many epochs."""
        if not epochs:
            return None
        cursors, length = (self.cursors[number] for number in self.members), self.length
        left = [max(0, epochs * each.rows_an_epoch(length) - each.draw(length)) for each in cursors]
        return self._mixture.length(left)

    def metrics(self, row: int, by_source: bool = False) -> dict[str, float]:
        """The run's epoch is that of the source that repeats most."""
        tokens: dict[str, int] = {}
        epochs: dict[str, float] = {}
        for cursor in self.cursors_at(row):
            tokens[cursor.name] = tokens.get(cursor.name, 0) + cursor.trained_tokens
            epochs[cursor.name] = max(epochs.get(cursor.name, 0), cursor.epochs(self.length))
        metrics = {"data/tokens": sum(tokens.values()), "data/epochs": max(epochs.values())}
        for name in tokens if by_source or len(tokens) > 1 else ():
            metrics |= {f"data/{name}/tokens": tokens[name], f"data/{name}/epochs": epochs[name]}
        return metrics

    def to_json(self) -> dict[str, Any]:
        cursors = [vars(cursor) for cursor in self.cursors]
        fields = {"length": self.length, "members": self.members, "shares": self.shares}
        return fields | {"cursors": cursors}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "MixtureState":
        cursors = tuple(Cursor(**cursor) for cursor in stored["cursors"])
        return cls(stored["length"], cursors, tuple(stored["members"]), tuple(stored["shares"]))

    @property
    def _mixture(self) -> Interleaver:
        return Interleaver.of_shares(self.shares)


def _find(cursors: list[Cursor], source: Source, taken: list[int], in_use: Collection[str]) -> int:
    """The source's cursor: by its content, or by its name if its files changed, or a new one."""
    free = [(number, cursor) for number, cursor in enumerate(cursors) if number not in taken]
    same = [(c.name != source.name, n) for n, c in free if c.identity == source.identity]
    changed = [n for n, c in free if c.name == source.name and c.identity not in in_use]
    return min(same)[1] if same else changed[0] if changed else len(cursors)


def _why_it_cannot_go_on(cursor: Cursor, source: Source, length: int) -> str:
    if cursor.identity != source.identity:
        return "its files or the way that they are read have changed"
    if length > cursor.block:
        return f"it was shuffled in blocks of {cursor.block} tokens, and rows now have {length}"
    return ""


def _in_next_epoch(old: Cursor, fresh: Cursor, most_epochs: int) -> Cursor:
    epoch = math.ceil(old.position / (old.blocks * old.block))
    if most_epochs:  # the limit still leaves one pass over what is new
        epoch = min(epoch, most_epochs - 1)
    return dataclasses.replace(fresh.at_epoch(epoch), trained_tokens=old.trained_tokens)
