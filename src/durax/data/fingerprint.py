"""All that decides which tokens a row number stands for, and what differs between two runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from durax.config import Config
from durax.data.corpus import NAMED_FILES, Corpus
from durax.data.digests import digest_of
from durax.data.order.mixture import shares_of
from durax.errors import InputError

FINGERPRINT_VERSION = 1
_FILE_SETTINGS = ("packing", "enable_data_shuffling", "add_bos", "add_eos", "train_data_columns")


def fingerprint(config: Config, corpora: Sequence[Corpus] = ()) -> dict[str, Any]:
    keys = ["dataset_type", "max_target_length", "data_shuffle_seed"]
    values = config.values()
    record: dict[str, Any] = {
        "version": FINGERPRINT_VERSION,
        "settings": {key: values[key] for key in [*keys, *(_FILE_SETTINGS if corpora else ())]},
    }
    if corpora:
        record["tokenizer"] = {
            "name": config.data.tokenizer_path,
            "digest": corpora[0].recipe.tokenizer,
        }
        record["token_files"] = any(corpus.has_token_files for corpus in corpora)
        record["shares"] = shares_of([corpus.source.weight for corpus in corpora])
        record["sources"] = [corpus.identity() for corpus in corpora]
    return record


def identities(record: dict[str, Any]) -> list[str]:
    """For each source, a digest of all that decides its rows. Checkpoints hold these."""
    settings = record["settings"]
    keys = ["data_shuffle_seed", *_FILE_SETTINGS]
    if not settings["packing"]:
        keys.append("max_target_length")
    common = [record["tokenizer"]["digest"], *(settings[key] for key in keys)]
    return [digest_of([source["digest"], *common]) for source in record["sources"]]


def changes(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if saved["version"] > FINGERPRINT_VERSION:
        raise InputError(
            f"the checkpoint describes its data in version {saved['version']}, and this Durax "
            f"reads version {FINGERPRINT_VERSION}. Upgrade Durax."
        )
    for key, value in now["settings"].items():
        if saved["settings"].get(key, value) != value:
            yield f"{key} was {saved['settings'][key]} and is now {value}"
    if "sources" not in saved or "sources" not in now:
        return
    if saved["tokenizer"]["digest"] != now["tokenizer"]["digest"]:
        before, after = saved["tokenizer"]["name"], now["tokenizer"]["name"]
        edited = f"the tokenizer {after} has other content"
        yield edited if before == after else f"the tokenizer was {before} and is now {after}"
    if saved["shares"] != now["shares"]:
        yield f"the mixture in train_files was {_mixture(saved)} and is now {_mixture(now)}"
    for before, after in zip(saved["sources"], now["sources"], strict=False):
        if before["digest"] != after["digest"]:
            yield f"in train_files, {_file_changes(before, after)}"


def _mixture(record: dict[str, Any]) -> str:
    total = sum(record["shares"])
    sources = zip(record["sources"], record["shares"], strict=True)
    return ";".join(f"{source['name']},{share / total:g}" for source, share in sources)


def _file_changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    old, new = before["files"], after["files"]
    found = [f"{name} has changed" for name in new if old.get(name, new[name]) != new[name]]
    if max(before["count"], after["count"]) <= NAMED_FILES:
        found += [f"{name} is new" for name in new if name not in old]
        found += [f"{name} is gone" for name in old if name not in new]
    elif before["count"] != after["count"]:
        found.append(f"there were {before['count']} files and are now {after['count']}")
    more = f" and {len(found) - 5} more" if len(found) > 5 else ""
    return ", ".join(found[:5]) + more or f"the files of {after['name']} or their order changed"
