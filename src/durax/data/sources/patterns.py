"""Turns `train_files`, `eval_files` and `hf_path` into sources."""

import codecs
import dataclasses
import math
import os
import re
import unicodedata

from durax.config import Config
from durax.config.config import absolute
from durax.config.schema import DataConfig
from durax.data.files import Split
from durax.data.recipe import TokenizeOptions
from durax.data.sources import builtin, hub_dataset
from durax.data.sources.selection import Reading
from durax.data.sources.source import FileSource, Source
from durax.data.tokenizer import ByteTokenizer, Tokenizer


def find_sources(
    config: Config,
    split: Split,
    tokenizer: Tokenizer,
    recipe: TokenizeOptions,
    has_documents: bool = False,
) -> list[Source]:
    """Training patterns without weights make one source together. Otherwise each is its own."""
    key, data = f"{split}_files", config.data
    reading = _reading(config, key, tokenizer, recipe)
    if not getattr(config, key):
        if hub_dataset.is_named(data):
            return hub_dataset.split_sources(config, split, reading)
        if data.train_files or has_documents:
            return []
        for root in ("dataset_path", "hf_data_dir"):
            if getattr(data, root) and not data.eval_files:
                problem = "it only says where patterns start. Name the data with train_files"
                raise config.error(problem, root)
        default = builtin.CODE if split == "train" else builtin.HELD_OUT
        return [FileSource("python", 1.0, (default,), reading)]

    # With `train_files=.`, what the run writes lies among its data.
    stored = [f"{config.token_cache_dir}/{name}/" for name in ("shards", "digests", "catalogs")]
    outputs = (f"{config.run_dir}/", *stored)
    entries, has_weights = _parse(config, key)
    sources = [
        FileSource(short_name(pattern), weight, (_located(data, pattern),), reading, outputs)
        for pattern, weight in entries
    ]
    if split == "train" and not has_weights:
        return [joined(sources[0].name, sources)]
    return list(sources)


def joined(name: str, sources: list[FileSource]) -> FileSource:
    """One source with the files of them all, each once."""
    patterns = tuple(pattern for source in sources for pattern in source.patterns)
    return dataclasses.replace(sources[0], name=name, weight=1.0, patterns=patterns)


def _located(data: DataConfig, pattern: str) -> str:
    if pattern.startswith(builtin.SCHEME):
        return pattern
    if "://" in pattern or os.path.isabs(os.path.expanduser(pattern)):
        return absolute(pattern)
    if hub_dataset.is_named(data):
        return absolute(os.path.join(hub_dataset.fetch_pattern(data, pattern), pattern))
    return absolute(os.path.join(data.dataset_path, data.hf_data_dir, pattern))


def _reading(config: Config, key: str, tokenizer: Tokenizer, recipe: TokenizeOptions) -> Reading:
    encoding = codecs.lookup(config.data.data_encoding or "utf-8").name
    return Reading(
        key,
        config.data.data_reading_version,
        recipe.columns,
        "" if encoding in ("utf-8", "utf-8-sig") else encoding,
        config.data.token_dtype,
        recipe.separator,
        has_tokenizer=not isinstance(tokenizer, ByteTokenizer),
        eos_spelling=tokenizer.special_spellings.get("eos_token", ""),
    )


def _parse(config: Config, key: str) -> tuple[list[tuple[str, float]], bool]:
    """The patterns whose weight isn't 0, and whether weights were given."""
    entries = [_weighted(entry) for entry in getattr(config, key).split(";") if entry.strip()]
    # An unset shell variable leaves such a gap, which would match the whole working folder.
    if not (entries and all(pattern for pattern, _ in entries)):
        raise config.error("a source has no file pattern. Write a/*.jsonl,0.7;b,0.3", key)
    weights = [weight for _, weight in entries if weight is not None]
    if weights and len(weights) < len(entries):
        raise config.error("give every source a weight, or none: a/*.jsonl,0.7;b,0.3", key)
    if weights and not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
        raise config.error("weights should be 0 or more, and at least one above 0", key)
    return [(pattern, weight or 1.0) for pattern, weight in entries if weight != 0], bool(weights)


def _weighted(entry: str) -> tuple[str, float | None]:
    pattern, comma, weight = entry.rpartition(",")
    try:
        return (pattern.strip(), float(weight)) if comma else (entry.strip(), None)
    except ValueError:  # the comma is part of a name
        return entry.strip(), None


def short_name(pattern: str) -> str:
    """The last part of the path before any wildcard, in the letters and digits of any alphabet."""
    fixed = re.split(r"[*?\[]", pattern.removeprefix(builtin.SCHEME))[0].rstrip("/-_.")
    stem = unicodedata.normalize("NFC", os.path.basename(fixed).split(".")[0])
    # `\w` leaves out combining marks, such as Hindi's vowels.
    marks = "".join(each for each in stem if unicodedata.category(each).startswith("M"))
    return re.sub(rf"[^\w{marks}-]+", "_", stem) or "files"
