"""Writes documents in every format, and lays them out in rows the plain way."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import zstandard

from durax.data.datasets import load_training_data
from durax.data.preparation import prepare_split
from durax.data.rows import Rows
from durax.data.tokenizer import load_tokenizer
from tests.helpers import tiny_config

DOCUMENTS = [
    "The first document.\n\nIt has two paragraphs.",
    "Größe, naïve, 日本語, 🙂 and a line separator: \u2028.",
    "x",
    "A long one that crosses several rows. " * 6 + "The end.",
    '  Indented, with "quotes"\tand a \\ too ',
]


def files_config(folder, files, **overrides):
    settings = {"dataset_type": "files", "train_files": str(files), "steps": -1}
    return tiny_config(folder / "out", **settings | {"enable_data_shuffling": False} | overrides)


def load(folder, files, **overrides):
    return load_training_data(files_config(folder, files, **overrides))


def prepare(folder, files, documents=None, **overrides):
    """The one corpus of these files."""
    config = files_config(folder, files, **overrides)
    [corpus] = prepare_split(config, "train", load_tokenizer(config.data), documents=documents)
    return corpus


def rows_of(corpus, length=32, packing=True):
    rows = Rows(corpus, length, packing)
    return np.stack(rows.read(np.arange(rows.count)))


def assert_corpus_holds(corpus, documents, **layout):
    np.testing.assert_array_equal(rows_of(corpus, **layout), plain_rows(documents, **layout))


def all_rows(data):
    return np.stack(data.rows(0, data.total_rows))


def byte_ids(documents):
    return [[256, *document.encode(), 257] for document in documents]


def plain_rows(documents, length=32, packing=True):
    """`[field, row, column]` for documents of ids, one token at a time."""
    rows = [[]]
    for ids in documents:
        for at in range(len(ids) - 1):
            if len(rows[-1]) == length or (rows[-1] and at == 0 and not packing):
                rows.append([])
            _, _, segment, position = rows[-1][-1] if rows[-1] else (0, 0, 0, 0)
            place = (segment, position + 1) if at and rows[-1] else (segment + 1, 0)
            rows[-1].append((ids[at], ids[at + 1], *place))
    return np.array([row + [(0, 0, 0, 0)] * (length - len(row)) for row in rows]).transpose(2, 0, 1)


def assert_holds(data, documents, **layout):
    np.testing.assert_array_equal(all_rows(data), plain_rows(documents, **layout))


def json_lines(documents, column="text"):
    lines = (json.dumps({"id": 1, column: text}, ensure_ascii=False) for text in documents)
    return "".join(f"{line}\n" for line in lines).encode()


def write(path, documents, column="text"):
    """In the format that the name says. A .txt name becomes a folder, with a file a document."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name.lower()
    libraries = {".gz": gzip, ".zst": zstandard, ".bz2": bz2, ".xz": lzma}
    compress = getattr(libraries.get(path.suffix.lower()), "compress", bytes)
    if ".txt" in name or ".md" in name:
        path.mkdir()
        for number, text in enumerate(documents):
            (path / f"{number:03}{path.name}").write_bytes(compress((text or "").encode()))
    elif ".json" in name:
        path.write_bytes(compress(json_lines(documents, column)))
    elif ".csv" in name or ".tsv" in name:
        table = io.StringIO()
        writer = csv.writer(table, "excel" if ".csv" in name else "excel-tab")
        writer.writerows([("id", column), *enumerate(documents)])
        path.write_bytes(compress(table.getvalue().encode()))
    elif ".arrow" in name:
        table = pyarrow.table({"id": range(len(documents)), column: documents})
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    elif ".parquet" in name:
        table = pyarrow.table({"id": range(len(documents)), column: documents})
        pyarrow.parquet.write_table(table, path, row_group_size=2)
    else:
        write_records(path, [example(column, document or "") for document in documents])
    return path


def write_records(path, records):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()


def example(column, document):
    """Serialized by protobuf itself, from messages that have tf.Example's field numbers."""
    from google.protobuf.any_pb2 import Any
    from google.protobuf.descriptor_pb2 import SourceCodeInfo
    from google.protobuf.wrappers_pb2 import BytesValue

    def first_field(content):
        return BytesValue(value=content).SerializeToString()

    if isinstance(document, str):
        feature = first_field(first_field(document.encode()))
    else:  # packed numbers in field 1, inside field 3
        feature = (
            b"\x1a" + first_field(SourceCodeInfo.Location(path=document).SerializeToString())[1:]
        )
    return first_field(first_field(Any(type_url=column, value=feature).SerializeToString()))


def write_megatron(prefix, documents, dtype="<u2"):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    code = {"<u2": 8, "<i4": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(firsts))
    index = header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes()
    prefix.with_suffix(".idx").write_bytes(index)
    np.array([id_ for ids in sequences for id_ in ids], dtype).tofile(prefix.with_suffix(".bin"))


def write_tokenizer(path, vocab_size=300):
    """A small byte-level BPE whose own template adds BOS and EOS, and which pads and truncates."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["</s>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(DOCUMENTS, trainer)
    plain = Tokenizer.from_str(tokenizer.to_str())
    specials = [("</s>", 0), ("<s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=specials)
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(pad_id=0, pad_token="</s>")
    tokenizer.save(str(path))
    return plain
