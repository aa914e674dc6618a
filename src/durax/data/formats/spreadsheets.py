"""CSV and TSV, with a row that names the columns."""

import codecs
import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from durax.data.files import DataFile
from durax.data.formats import streams
from durax.data.formats.records import (
    BadRecord,
    Correction,
    MissingColumn,
    Records,
    choose_columns,
    missing_column,
)
from durax.data.formats.streams import Advance, Unreadable, bad_input, wrong_encoding

# Where the comma is the decimal mark, a spreadsheet saves its CSV with semicolons.
_DELIMITERS = {"csv": ",;\t", "tsv": "\t,;"}
_MOST_TITLE_LINES = 20
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_SPACES_SKIPPED = Correction("a space after a CSV's delimiter is no longer part of the text")
_QUOTING = 'Put each cell with a " in quotes and double that ", or set csv_quoting=false.'


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    # Whether a space follows the delimiters, as when people type a table.
    is_spaced: bool


def read_rows(
    file: DataFile, columns: tuple[str, ...], quoting: bool | None, advance: Advance
) -> Records:
    """With `quoting` unset, quotes enclose cells, unless a cell then seems to hold several rows."""
    csv.field_size_limit(max(csv.field_size_limit(), streams.MAX_RECORD_BYTES))
    lines, line = _lines(file, advance), 1
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for text in lines:
            row_lines.append(text)
            yield text

    try:
        if not (header := _find_header(file, lines, columns)):
            return
        if header.is_spaced and choose_columns(columns, header.names) != (header.names[0],):
            yield header.line, _SPACES_SKIPPED
        rows = csv.reader(
            remembered(),
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL,
            strict=True,
        )
        while True:
            line = header.line + rows.line_num + 1
            row_lines.clear()
            try:
                cells = next(rows)
                if quoting is not False and _has_space_before_quotes(header, cells, row_lines):
                    yield line, _SPACES_SKIPPED
                    cells = next(csv.reader(row_lines, rows.dialect, skipinitialspace=True))
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"broken quoting ({error}). {_QUOTING}"
                if len(row_lines) > 1:  # passing over it would lose the rows that it ran across
                    raise Unreadable(problem) from None
                yield line, BadRecord(problem)
                continue
            if quoting is None and _seem_several_rows(header, row_lines):
                raise Unreadable(
                    f"a quote opens a cell that runs to line {header.line + rows.line_num}, "
                    "across lines that look like rows. Set csv_quoting=true if they are one "
                    "cell, or csv_quoting=false if quotes are part of the text."
                )
            if any(cell.strip() for cell in cells):
                yield line, _record(file, header.names, cells)
    except Unreadable as error:
        raise bad_input(file, f"line {line}", error) from None


def _has_space_before_quotes(header: _Header, cells: list[str], row_lines: list[str]) -> bool:
    """As in `1, "a"`. A program that writes CSV would have put such a cell in quotes itself."""
    if header.delimiter == "\t":
        return False
    opening = [cell.replace('"', '""') for cell in cells if re.match(' +"', cell)]
    return any(f'"{cell}"' not in "".join(row_lines) for cell in opening)


def _seem_several_rows(header: _Header, row_lines: list[str]) -> bool:
    """Many programs write TSV with no quoting, and some write CSV so."""
    lines = [line for line in row_lines if line.strip()]
    if len(lines) < 2:
        return False
    if header.delimiter == "\t":
        return all(line.count("\t") == len(header.names) - 1 for line in lines)
    # Prose has commas anywhere, so only a number at the start of each line is a sign.
    return all(re.match(rf"\d+{header.delimiter}", line) for line in lines)


def _lines(file: DataFile, advance: Advance) -> Iterator[str]:
    for raw in streams.lines(streams.read_chunks(file, advance)):
        for line in raw.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r").split(b"\r"):
            yield line.decode(errors="surrogateescape") + "\n"


def _find_header(file: DataFile, lines: Iterator[str], columns: tuple[str, ...]) -> _Header | None:
    """The first row that has the wanted columns. Only titles, of one cell each, may precede it."""
    first_problem = None
    for line, text in enumerate(lines, 1):
        if _BAD_BYTE.search(text) or "\0" in text:
            raise first_problem or bad_input(file, f"line {line}", wrong_encoding(file))
        # With one column every delimiter would do, so the format's own comes first.
        headers = [_as_header(line, text, each, columns) for each in _DELIMITERS[file.format]]
        for header in headers:
            if _has_columns(file, header, columns):
                return header
        names = [name for name in max((header.names for header in headers), key=len) if name]
        is_title = len(names) < 2 or text.startswith("#")
        if names and not first_problem:
            problem = f"{missing_column(columns, names)} The first row has to name the columns."
            first_problem = bad_input(file, f"line {line}", problem)
        if first_problem and (not is_title or line > _MOST_TITLE_LINES):
            break
    if first_problem:
        raise first_problem
    return None


def _as_header(line: int, text: str, delimiter: str, columns: tuple[str, ...]) -> _Header:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    # `Text` stands for `text`, unless the header has both.
    wanted = {column.lower(): column for column in columns if column not in names}
    names = [wanted.get(name.lower(), name) for name in names]
    is_spaced = 0 < text.count(f"{delimiter} ") >= sum(map(bool, names)) - 1
    return _Header(line, delimiter, names, is_spaced)


def _has_columns(file: DataFile, header: _Header, columns: tuple[str, ...]) -> bool:
    try:
        chosen = choose_columns(columns, header.names)
    except MissingColumn:
        return False
    for column in chosen:
        if (count := header.names.count(column)) > 1:
            raise bad_input(file, f"line {header.line}", f"{count} columns are named `{column}`.")
    return True


def _record(file: DataFile, names: list[str], cells: list[str]) -> dict[str, str] | BadRecord:
    if len(cells) < len(names) or any(cells[len(names) :]):
        return BadRecord(
            f"this row has {len(cells)} cells, and the header has {len(names)}. "
            "A text that holds the delimiter or a line break has to be in quotes."
        )
    if any(map(_BAD_BYTE.search, cells)):
        return BadRecord(wrong_encoding(file))
    return dict(zip(names, cells, strict=False))
