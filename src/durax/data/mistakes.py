"""What is wrong with prepared data, or looks unintended."""

import contextlib
import logging

import numpy as np

from durax.config import Config
from durax.data.corpus import Corpus, short_digest
from durax.data.digests import with_digest
from durax.data.files import DataFile, Split, format_of
from durax.data.recipe import make_recipe
from durax.data.shards import too_many_broken
from durax.data.sources import patterns
from durax.data.sources.source import FileSource
from durax.data.tokenizer import Tokenizer
from durax.errors import DuraxError, InputError

logger = logging.getLogger(__name__)


def refuse_unusable(split: Split, corpora: list[Corpus]) -> None:
    count, places = _broken(corpora)
    if count and count > (limit := corpora[0].recipe.max_bad_documents):
        raise too_many_broken(limit, count, places[0])
    empty = [corpus for corpus in corpora if not corpus.total("pairs")]
    # A mixture can't do without a source, but an evaluation can.
    if empty and (split == "train" or len(empty) == len(corpora)):
        raise InputError(f"{split}_files: there is no text in {empty[0].summary()}.")


def warn(config: Config, split: Split, tokenizer: Tokenizer, corpora: list[Corpus]) -> None:
    def total(field: str) -> int:
        return sum(corpus.total(field) for corpus in corpora)

    if not corpora:
        return
    recipe = corpora[0].recipe
    for note in dict.fromkeys(note for corpus in corpora for note in corpus.catalog.facts["notes"]):
        logger.warning("%s", note)
    count, places = _broken(corpora)
    if count:
        listed = "".join(f"\n  {place}" for place in places[:5])
        logger.warning("%s_files: broken records passed over: %d%s", split, count, listed)
    if recipe.accepts_ids and not any(corpus.has_token_files for corpus in corpora):
        logger.warning(
            "tokenize_%s_data=false, but the column holds text, which is tokenized. "
            "If another column holds the ids, name it with %s_data_columns.",
            *(split, split),
        )
    if split == "eval":
        for empty in (corpus for corpus in corpora if not corpus.total("pairs")):
            logger.warning("eval_files: left out %s, which holds no text", empty.source.name)
        return
    if recipe.separator and not total("separators"):
        logger.warning("document_separator=%r is nowhere in the training text", recipe.separator)
    if recipe.completion_only and not total("conversations") and not config.campaign.phases:
        logger.warning(
            "sft_train_on_completion_only has no effect, since no conversation was read. "
            "If the records also have a text column, set train_data_columns=[messages]."
        )
    if total("unchecked"):
        message = "Some tokens in %s date from before checksums. Delete it to have them checked."
        logger.info(message, config.token_cache_dir)
    # A fault in eval_files is reported when they are read.
    with contextlib.suppress(DuraxError):
        _warn_of_leaks(config, tokenizer, corpora)


def _broken(corpora: list[Corpus]) -> tuple[int, list[str]]:
    named = [corpus for corpus in corpora if corpus.source.name]  # the others repeat them
    places = [place for corpus in named for place in corpus.catalog.facts["broken"]]
    return sum(corpus.total("broken") for corpus in named), places


def _warn_of_leaks(config: Config, tokenizer: Tokenizer, corpora: list[Corpus]) -> None:
    """Held-out files are compared by content, so a link or a copy is found too."""
    if not config.data.eval_files:
        return
    recipe = make_recipe(config.data, "eval", tokenizer)
    leaks = {}
    for source in patterns.find_sources(config, "eval", tokenizer, recipe):
        assert isinstance(source, FileSource)
        for entry in source.entries(source.patterns[0]):
            file = DataFile(entry.location, entry.size, "", digest=entry.digest)
            for corpus in corpora if entry.size and format_of(entry.location)[0] else ():
                trained = corpus.catalog.files
                alike = np.flatnonzero(trained["size"] == entry.size)
                if len(alike):
                    file = with_digest(file, config.token_cache_dir)
                    for same in alike[trained["digest"][alike] == np.void(short_digest(file))]:
                        leaks[entry.location] = corpus.catalog.location(same)
    if leaks:
        held_out = min(leaks)
        logger.warning(
            "train_files also matches %s of eval_files%s%s, so its loss is not a held-out loss",
            held_out,
            "" if leaks[held_out] == held_out else f" (as {leaks[held_out]})",
            f" and {len(leaks) - 1} more" if len(leaks) > 1 else "",
        )
