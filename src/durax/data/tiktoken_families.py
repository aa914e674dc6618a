"""What a tiktoken file leaves out: how text splits into words, and the special tokens."""

import hashlib
from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"

_GPT2 = rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|{_SPACES}"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_CL100K = _LLAMA3.replace(r"|\s*[\r\n]+", r"|\s+$|\s*[\r\n]+")
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_MARKS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
)


class Family(NamedTuple):
    pattern: str
    special_tokens: int
    # Their places among the special tokens, which take the first ids that the file leaves free.
    bos: int | None
    eos: int
    eos_spelling: str = "<|endoftext|>"


FAMILIES = {
    "gpt2": Family(_GPT2, 1, 0, 0),
    "cl100k": Family(_CL100K, 21, 1, 1),
    "o200k": Family(_O200K, 21, 1, 1),
    "llama3": Family(_LLAMA3, 256, 0, 1, "<|end_of_text|>"),
    "qwen": Family(_LLAMA3.replace("{1,3}", ""), 208, None, 0),
}
# By the start of each file's SHA-256.
_PUBLISHED = {
    "306cd27f03c1a714": "gpt2",  # r50k_base
    "94b5ca7dff4d0076": "gpt2",  # p50k_base
    "223921b76ee99bde": "cl100k",
    "446a9538cb6c348e": "o200k",
    "82e9d31979e92ab9": "llama3",
    "b2b1b8dfb5cc5f02": "qwen",
}


def published_family(tokens_and_ranks: list[list[str]]) -> str | None:
    """It goes by the content, whatever line breaks a copy was saved with."""
    as_published = "".join(f"{token} {rank}\n" for token, rank in tokens_and_ranks)
    return _PUBLISHED.get(hashlib.sha256(as_published.encode()).hexdigest()[:16])
