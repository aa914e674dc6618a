import contextlib
import threading

import jax
import numpy as np
import pytest

from durax.data.datasets import load_training_data
from durax.data.loader import DeviceBatches
from durax.errors import InputError
from durax.parallel.mesh import BatchShape
from tests.data.corpora import DOCUMENTS, load, write
from tests.helpers import tiny_config

SHAPE = BatchShape(microbatches=2, rows=4, length=32)


def batches(data, start=0, **options):
    devices = np.array(jax.devices()[: 4 if jax.device_count() >= 4 else 1])
    mesh = jax.sharding.Mesh(devices.reshape(-1, min(2, len(devices))), ("data", "context"))
    sharding = jax.NamedSharding(mesh, jax.P(None, "data", "context"))
    return contextlib.closing(DeviceBatches(data, start, SHAPE, sharding, **options)), sharding


def test_batches_are_consecutive_rows_under_the_sharding(tmp_path):
    data = load_training_data(tiny_config(tmp_path))
    loader, sharding = batches(data, start=13)
    with loader as iterator:
        for number, batch in zip(range(50), iterator, strict=False):
            assert all(array.sharding == sharding and array.dtype == np.int32 for array in batch)
            expected = np.stack(data.rows(13 + 8 * number, 8)).reshape(4, *SHAPE)
            np.testing.assert_array_equal(np.stack(batch), expected)


def test_a_set_smaller_than_a_batch_is_padded(tmp_path):
    data = load(tmp_path, write(tmp_path / "a.jsonl", ["tiny"]))
    with batches(data)[0] as iterator:
        assert [np.count_nonzero(next(iterator).segment_ids) for _ in range(2)] == [5, 0]


def test_reuse_repeats_the_first_batch_also_after_a_resume(tmp_path):
    data = load_training_data(tiny_config(tmp_path))
    with batches(data, start=24, reuse=True)[0] as iterator:
        for _ in range(3):
            np.testing.assert_array_equal(
                np.ravel(next(iterator).inputs), data.rows(0, 8)[0].ravel()
            )


def test_a_failed_read_surfaces_in_next_and_is_never_skipped(tmp_path):
    data = load(tmp_path, write(tmp_path / "a.jsonl", DOCUMENTS))
    next(tmp_path.glob("out/**/c.0")).write_bytes(b"")
    (tmp_path / "a.jsonl").unlink()  # or the store would be repaired
    with batches(data)[0] as iterator:
        for _ in range(2):
            with pytest.raises(InputError, match=r"c\.0 is cut off"):
                next(iterator)


def test_close_ends_the_threads(tmp_path):
    before = set(threading.enumerate())
    with batches(load_training_data(tiny_config(tmp_path)))[0] as iterator:
        next(iterator)
        own = [t for t in set(threading.enumerate()) - before if t.name.startswith("durax: loader")]
    for thread in own:
        thread.join(60)
    assert own and not any(thread.is_alive() for thread in own)
