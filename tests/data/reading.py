"""What `durax batch` and `durax prepare` make of some files."""

import contextlib
import io
import json

from durax.cli.main import run_command
from tests.data.corpora import byte_ids
from tests.helpers import tiny_arguments

# Each document gets a row of its own, in the order of the files.
ONE_BATCH = {
    "dataset_type": "files",
    "steps": -1,
    "packing": False,
    "enable_data_shuffling": False,
    "max_target_length": 8192,
    "global_batch_size": 32,
}


def command(*arguments, code=0):
    """Its output, or with an exit code its message."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        assert run_command(list(map(str, arguments))) == code, errors.getvalue()
    return errors.getvalue().splitlines()[-1] if code else output.getvalue()


def arguments(folder, files, **settings):
    return tiny_arguments(folder / "out", **ONE_BATCH | {"train_files": files} | settings)


def rows(folder, files, **settings):
    batch = command("batch", *arguments(folder, files, **settings), "--step", 1, "--json")
    return json.loads(batch)


def documents(folder, files, **settings):
    """Each one's ids. One that has no loss is -1, unless it is the first."""
    return [[row["inputs"][0], *row["targets"]] for row in rows(folder, files, **settings)]


def assert_reads(folder, files, texts, **settings):
    assert documents(folder, files, **settings) == byte_ids(texts)


def summary(folder, files, **settings):
    return command("prepare", *arguments(folder, files, **settings))


def refusal(folder, files, **settings):
    return command("prepare", *arguments(folder, files, **settings), code=2)
