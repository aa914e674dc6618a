"""The documents in a span of a file, whatever its format."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from durax.data.chat import Chat, NoChatTemplate
from durax.data.files import Span
from durax.data.formats import json_records, spreadsheets, tables
from durax.data.formats.records import (
    BadRecord,
    Conversation,
    MissingColumn,
    Records,
    content_of_record,
)
from durax.data.formats.streams import Advance, bad_input
from durax.data.formats.text import read_text
from durax.data.recipe import TokenizeOptions

_NOT_TEXT = (
    "the column holds a list of numbers. "
    "If they are token ids, set tokenize_train_data=false and tokenize_eval_data=false."
)
_TOLERANCE = "max_bad_documents lets some broken records pass."


class Ids(NamedTuple):
    """A document that needs no more tokenizing. A token that has no loss is held as `~id`."""

    ids: np.ndarray
    is_conversation: bool = False


class Broken(NamedTuple):
    place: str
    problem: str

    def described(self, location: str) -> str:
        return f"{location}, {self.place}: {self.problem}"


# A text comes in one or more fragments, since a text file may be larger than memory.
Document = Iterable[str] | Ids | Broken


def read_documents(
    span: Span, recipe: TokenizeOptions, chat: Chat, advance: Advance
) -> Iterator[Document]:
    """Each document in order. One whose text is null or empty has no text in its fragments."""
    file = span.file
    if file.format == "text":
        yield read_text(file, advance) if file.size else ()
        return
    unit, records = read_records(span, recipe.columns, advance)
    for number, record in records:
        try:
            if isinstance(record, BadRecord):
                raise record
            content = content_of_record(record, recipe.columns)
            if isinstance(content, str):
                yield (content,)
            elif isinstance(content, Conversation):
                yield Ids(chat.encode(content), is_conversation=True)
            elif recipe.accepts_ids or file.block:
                yield Ids(content)
            else:
                raise bad_input(file, _exact_place(span, unit, number), _NOT_TEXT)
        except NoChatTemplate as error:
            raise bad_input(file, _exact_place(span, unit, number), error) from None
        except BadRecord as error:
            if not recipe.max_bad_documents:
                hint = "" if isinstance(error, MissingColumn) else f" {_TOLERANCE}"
                place = _exact_place(span, unit, number)
                raise bad_input(file, place, f"{error}{hint}") from None
            # Counting the lines before each span would read a large file again and again.
            after = f" from byte {span.start}" if unit == "line" and span.start else ""
            yield Broken(f"{unit} {number}{after}", str(error))


def read_records(span: Span, columns: tuple[str, ...], advance: Advance) -> tuple[str, Records]:
    """What the file's places are called, and its records."""
    file = span.file
    if file.block:
        return "document", file.block.read(advance)
    if not file.size:
        return "row", iter(())
    if file.format == "jsonl" and json_records.is_one_value(file):
        # It can't be entered in the middle, so its first span has all of it.
        return "item", iter(()) if span.start else json_records.read_value(file, advance)
    if file.format == "jsonl":
        return "line", json_records.read_lines(span, advance)
    if file.format in ("csv", "tsv"):
        return "line", spreadsheets.read_rows(file, columns, advance)
    if file.format == "array_record":
        return "record", tables.read_array_record(span, columns, advance)
    read = tables.read_parquet if file.format == "parquet" else tables.read_arrow
    return "row", read(span, columns, advance)


def _exact_place(span: Span, unit: str, number: int) -> str:
    if unit == "line" and span.start:
        number += json_records.lines_before(span)
    return f"{unit} {number}"
