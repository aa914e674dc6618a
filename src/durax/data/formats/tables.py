"""Parquet, Arrow, and ArrayRecord files of tf.Examples."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from durax.data.files import FileSpan
from durax.data.formats import records
from durax.data.formats.records import BadRecord, MissingColumn, Records
from durax.data.formats.streams import Advance, bad_input, is_storage_fault, local_copy, open_file

_BATCH_BYTES = 1 << 20
_MOST_BATCH_ROWS = 512
# What protobuf has to know of tf.Example, which spares TensorFlow. A map is a list of entries.
_EXAMPLE_SCHEMA = """
name: "example.proto"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features"
  field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type_name: "Feature" } }
message_type { name: "Feature"
  field { name: "texts" number: 1 type_name: "Texts" }
  field { name: "floats" number: 2 type_name: "Floats" }
  field { name: "integers" number: 3 type_name: "Integers" } }
message_type { name: "Texts"
  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Floats"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Integers"
  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""

# Each is some columns of a run of rows, after the count of the rows before it.
_Batches = Iterator[tuple[int, Any]]


def read_parquet(span: FileSpan, columns: tuple[str, ...], advance: Advance) -> Records:
    def batches(stream: IO[bytes]) -> _Batches:
        import pyarrow.parquet

        # With a buffer it reads a page at a time, where it would hold a whole row group.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BATCH_BYTES, pre_buffer=False)
        row, rows = 0, table.metadata.num_rows
        if not rows:
            return
        wanted = _wanted(columns, table.schema_arrow)
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            if not span.start <= span.file.size * row // rows < span.stop:
                row += facts.num_rows
                continue
            fitting = _BATCH_BYTES * facts.num_rows // (facts.total_byte_size + 1)
            size = min(max(fitting, 1), _MOST_BATCH_ROWS)
            for batch in table.iter_batches(size, [group], wanted, use_threads=False):
                yield row, batch
                row += len(batch)
                advance(span.file.size * len(batch) // rows)

    return _rows(span, "Parquet", batches)


def read_arrow(span: FileSpan, columns: tuple[str, ...], advance: Advance) -> Records:
    """`save_to_disk` writes Arrow's stream form, and pandas and Polars its file form."""

    def batches(stream: IO[bytes]) -> _Batches:
        import pyarrow.ipc

        is_file_form = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_file_form:
            file = pyarrow.ipc.open_file(stream)
            whole = map(file.get_batch, range(file.num_record_batches))
        else:
            whole = pyarrow.ipc.open_stream(stream)
        row = 0
        for batch in whole:
            chosen = batch.select(_wanted(columns, batch.schema))
            for start in range(0, len(batch), _MOST_BATCH_ROWS):
                yield row + start, chosen.slice(start, _MOST_BATCH_ROWS)
            row += len(batch)
            advance(batch.nbytes)

    return _rows(span, "Arrow", batches)


def read_array_record(span: FileSpan, advance: Advance) -> Records:
    from array_record.python.array_record_module import ArrayRecordReader

    number = 1
    with local_copy(span.file) as path:
        try:
            reader = ArrayRecordReader(str(path), "readahead_buffer_size:1M,max_parallelism:1")
            if not reader.ok():
                reader.close()  # raises the cause
            count = reader.num_records()
            for number in range(1, count + 1):
                yield number, _features(reader.read())
                advance(span.file.size // count)
            reader.close()
        except RuntimeError as error:
            problem = f"the file is cut off, damaged or not ArrayRecord ({error})"
            raise bad_input(span.file, f"record {number}", problem) from None


def _rows(span: FileSpan, kind: str, batches: Callable[[IO[bytes]], _Batches]) -> Records:
    import pyarrow

    row = 0
    with open_file(span.file) as stream:
        try:
            for row, batch in batches(stream):
                names = batch.schema.names
                for values in zip(*(_values(batch[name]) for name in names), strict=True):
                    row += 1
                    yield row, dict(zip(names, values, strict=True))
        except MissingColumn as error:
            raise bad_input(span.file, "row 1", error) from None
        except (pyarrow.ArrowException, OSError, KeyError, json.JSONDecodeError) as error:
            if is_storage_fault(error):
                raise
            problem = f"the file is cut off, damaged or not {kind} ({str(error).strip()})"
            raise bad_input(span.file, f"row {row + 1}", problem) from None


def _wanted(columns: tuple[str, ...], schema: Any) -> list[str]:
    chosen = records.choose_columns(columns, schema.names)
    is_string = str(schema.types[schema.names.index(chosen[0])]) in ("string", "large_string")
    if is_string and chosen != records.PROMPT_AND_COMPLETION:
        return list(dict.fromkeys(chosen))  # plain text needs nothing else
    beside = (*records.BESIDE_CONVERSATIONS, *records.BESIDE_IDS)
    return list(dict.fromkeys([*chosen, *(name for name in beside if name in schema.names)]))


def _values(column: Any) -> list[Any]:
    try:
        values = column.to_pylist()
    except UnicodeDecodeError:  # as bytes, the row at fault can be found
        return column.cast("large_binary").to_pylist()
    if re.search("struct<|map<|arrow.json", str(column.type)):
        return [_as_in_json(value, column.type) for value in values]
    return values


def _as_in_json(value: Any, type_: Any) -> Any:
    """The value as it was before it went into a table."""
    import pyarrow

    if value is None:
        return None
    if isinstance(type_, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(type_, pyarrow.StructType):  # it gives each row the others' fields, as nulls
        fields = [field for field in type_ if value[field.name] is not None]
        return {field.name: _as_in_json(value[field.name], field.type) for field in fields}
    if isinstance(type_, pyarrow.MapType):
        return {key: _as_in_json(item, type_.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_in_json(item, type_.value_type) for item in value]
    return value


def _features(serialized: bytes) -> dict[str, Any] | BadRecord:
    """Each feature's texts joined by line breaks, or its numbers."""
    from google.protobuf.message import DecodeError

    try:
        example = _example_class().FromString(serialized)
    except DecodeError:
        return BadRecord("this record is not a tf.Example.")
    features: dict[str, Any] = {}
    for entry in example.features.entries:
        numbers = entry.feature.integers.value or entry.feature.floats.value
        texts = entry.feature.texts.value
        features[entry.name] = np.array(numbers) if numbers else b"\n".join(texts)
    return features


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
