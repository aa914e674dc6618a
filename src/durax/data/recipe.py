"""The settings that turn documents into tokens."""

import dataclasses
import logging
from typing import Any

from durax.config.schema import DataConfig
from durax.data.digests import digest_of
from durax.data.files import Split
from durax.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TokenizeOptions:
    # Empty where a record is a conversation if it can be.
    columns: tuple[str, ...]
    tokenizer: str
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    separator: str = ""
    accepts_ids: bool = False
    chat_template: str = ""
    completion_only: bool = False
    max_bad_documents: int = 0

    @property
    def for_text(self) -> dict[str, Any]:
        """What decides the tokens of plain text. Shards are named by it, so it can only grow."""
        names = ["columns", "tokenizer", "prefix", "suffix"]
        settings = {name: getattr(self, name) for name in names}
        return settings | ({"separator": self.separator} if self.separator else {})

    @property
    def for_ids(self) -> list[Any]:
        """What else decides those of conversations and lists of ids."""
        return [self.accepts_ids, self.chat_template, self.completion_only]


def make_recipe(data: DataConfig, split: Split, tokenizer: Tokenizer) -> TokenizeOptions:
    bos = tokenizer.bos_id if data.add_bos else None
    eos = tokenizer.eos_id if data.add_eos else None
    if split == "train" and data.add_eos and eos is None:
        logger.warning("%s has no EOS, so documents end without one", data.tokenizer_path)
    prefix, suffix = (() if id_ is None else (id_,) for id_ in (bos, eos))
    columns = getattr(data, f"{split}_data_columns")
    is_sft = data.use_sft or data.sft_train_on_completion_only
    if is_sft and columns == ("prompt", "completion"):
        columns = ()
    template = tokenizer.chat_template
    return TokenizeOptions(
        columns,
        tokenizer.identity,
        prefix,
        suffix,
        # A shell gives no easy way to type a line break.
        separator=data.document_separator.replace(r"\n", "\n"),
        accepts_ids=not getattr(data, f"tokenize_{split}_data"),
        chat_template=digest_of([template, tokenizer.special_spellings]) if template else "",
        completion_only=data.sft_train_on_completion_only,
        max_bad_documents=data.max_bad_documents,
    )
