"""How many ids the model needs. An embedding would silently read its last row for one beyond."""

from collections.abc import Callable

from durax.config import Config
from durax.data.corpus import Corpus
from durax.data.tokenizer import ByteTokenizer, Tokenizer


def vocabulary_size(
    config: Config,
    tokenizer: Tokenizer,
    corpora: list[Corpus],
    held_out: Callable[[], list[Corpus]] = list,
) -> int:
    """The tokenizer's size, once every id is known to fit the model.

    Token files with no tokenizer named give the size themselves, with the held-out ones.
    """
    size, facts = tokenizer.vocab_size, [corpus.catalog.facts for corpus in corpora]
    if isinstance(tokenizer, ByteTokenizer) and any(corpus.has_token_files for corpus in corpora):
        facts += [corpus.catalog.facts for corpus in held_out()]
        size = max(size, *(each["largest_id"] + 1 for each in facts))
        text = next((each["text_in"] for each in facts if each["text_in"]), None)
        if text and size > tokenizer.vocab_size:
            problem = f"{text} would be read as bytes, beside token files of another vocabulary"
            raise config.error(f"{problem}. Name the tokenizer that made them", "tokenizer_path")
        if config.evaluation.eval_interval > 0:
            refuse_tasks_as_bytes(config, size)
    elif config.lacks_tokenizer:
        problem = "the text would be read as bytes, by a model with another vocabulary"
        raise config.error(f"{problem}. Name its tokenizer", "tokenizer_path", "vocab_size")
    limit = size if config.model.vocab_size == -1 else config.model.vocab_size
    worst = max(facts, key=lambda each: each["largest_id"])
    if (largest := worst["largest_id"]) >= limit:
        raise config.error(
            f"{worst['largest_in']} gives the id {largest}, beyond a vocabulary of {limit}. "
            f"Set vocab_size to {largest + 1} or more, or name the right tokenizer",
            "vocab_size",
            "tokenizer_path",
        )
    return size


def refuse_tasks_as_bytes(config: Config, vocab_size: int) -> None:
    """For a model that learns ready-made ids, of which there are this many."""
    # A stored config spells `bytes` out, so that counts as a choice only if the ids fit it.
    is_chosen = vocab_size <= ByteTokenizer.vocab_size and not config.is_default("tokenizer_path")
    if config.evaluation.eval_tasks and config.data.tokenizer_path == "bytes" and not is_chosen:
        problem = "the tasks would be scored as bytes, though the data comes as token ids"
        raise config.error(f"{problem}. Name their tokenizer", "eval_tasks", "tokenizer_path")
