"""Texts to score, as tokens. They are split as lm-evaluation-harness splits them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from durax.data.tokenizer import Tokenizer
from durax.errors import InputError


class Request(NamedTuple):
    """Asks how likely the continuation is after the context, which has at least one token."""

    context: np.ndarray
    continuation: np.ndarray

    def fits(self, length: int) -> bool:
        # The last token is a target only, and takes no place in the row.
        return len(self.context) + len(self.continuation) - 1 <= length


def split_at_word(context: str, continuation: str) -> tuple[str, str]:
    """Move the context's trailing spaces over, since a token begins with its word's space."""
    stem = context.rstrip()
    return stem, context[len(stem) :] + continuation


def encode_pairs(
    tokenizer: Tokenizer, pairs: Sequence[tuple[str, str]], add_bos: bool
) -> list[Request]:
    pairs = [split_at_word(*pair) for pair in pairs]
    distinct = list(dict.fromkeys(context for context, _ in pairs))
    contexts = dict(zip(distinct, tokenizer.encode_batch(distinct), strict=True))
    # Tokenized by itself, a continuation could get tokens that it never has in running text.
    wholes = tokenizer.encode_batch([context + continuation for context, continuation in pairs])
    requests = []
    for (context, continuation), whole in zip(pairs, wholes, strict=True):
        ids = whole[len(contexts[context]) :]
        if continuation and not len(ids):  # it merged into the context's last token
            ids = tokenizer.encode_batch([continuation])[0]
        requests.append(Request(with_start(tokenizer, contexts[context], add_bos), ids))
    return requests


def with_start(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray, add_bos: bool) -> np.ndarray:
    """The ids after a BOS, if the model trains with one. No ids at all become a BOS or an EOS."""
    if tokenizer.bos_id is not None and (add_bos or not len(ids)):
        return np.concatenate([[tokenizer.bos_id], np.asarray(ids, np.int32)], dtype=np.int32)
    if len(ids):
        return np.asarray(ids, np.int32)
    if tokenizer.eos_id is None:
        raise InputError("a context is empty, and this tokenizer has no BOS or EOS to start from")
    return np.array([tokenizer.eos_id], np.int32)
