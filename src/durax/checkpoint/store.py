"""Arrays in Orbax's layout: Zarr arrays in an OCDBT database. The only importer of Orbax.

TensorStore writes the arrays, and Orbax the description of the tree. Orbax's own array handler
takes device arrays, and hides one host's error from the others until a timeout.
Reading needs TensorStore alone, which spares a restart the seconds that importing Orbax takes.
"""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import tensorstore as ts

from durax import storage
from durax.checkpoint import files
from durax.checkpoint.snapshot import HostArray, named_leaves
from durax.errors import InputError
from durax.parallel import hosts
from durax.storage.cloud import tensorstore_spec

_CHUNK_BYTES = 32 << 20
_DATABASE = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000}


def write_share(folder: str, snapshot: Any, tag: str = "") -> None:
    """Write this process's shards. It waits for no other process."""
    _write_arrays(f"{folder}/{_share_name(hosts.index(), tag)}", snapshot, with_replicas=False)
    if hosts.index() == 0:
        describe_tree(folder, snapshot)


def write_whole(folder: str, snapshot: Any) -> None:
    """Write all that this process holds, as a database of its own."""
    _write_arrays(folder, snapshot, with_replicas=True)


def merge_shares(folder: str, tag: str = "") -> None:
    """In one process, after all have written: make one database of theirs. No data is copied."""
    # Orbax's own merge finds no shares under a run name with [ or *, and then reports success.
    place = files.files_at(folder)
    shares = [_share_name(rank, tag) for rank in range(jax.process_count())]
    if missing := sorted(set(shares) - set(place.names(folder))):
        raise InputError(
            f"{missing[0]} was written, but is not in {folder}. base_output_directory has to be "
            "storage that every process shares, such as gs:// or a network file system."
        )
    # TensorStore merges only databases with the same context and the same settings for retries.
    # Those follow the time that is left, so they are taken once.
    base, context, transaction = _base_of(folder), ts.Context(), ts.Transaction(atomic=True)
    whole = _open_database(base, context, config=_DATABASE).result().with_transaction(transaction)
    opening = [
        _open_database(base | {"path": f"{base['path']}{name}/"}, context) for name in shares
    ]
    for copy in [share.result().experimental_copy_range_to(whole) for share in opening]:
        copy.result()
    transaction.commit_sync()
    # On gs://, Orbax takes a folder without this file for an unfinished save.
    place.write(f"{folder}/commit_success.txt", b"Written by Durax.\n")


def open_arrays(folder: str, names: Sequence[str]) -> list[ts.TensorStore]:
    database = _open_database(_base_of(folder)).result()
    spec = {"driver": "zarr3", "fill_missing_data_reads": False}
    opening = [ts.open(spec, kvstore=database / f"{name}/", read=True) for name in names]
    return [future.result() for future in opening]


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    # Orbax logs through absl, which configures a root logger that has no handler. The stand-in is
    # the handler that Python uses when there is none.
    root, stand_in = logging.getLogger(), logging.lastResort or logging.NullHandler()
    if not root.handlers:
        root.addHandler(stand_in)
    try:
        import orbax.checkpoint

        yield orbax.checkpoint
    finally:
        root.removeHandler(stand_in)


def describe_tree(folder: str, snapshot: Any) -> None:
    """Write the file by which Orbax reads the arrays."""
    with _orbax() as ocp:
        numpy_handler: Any = ocp.type_handlers.NumpyHandler

        class AlreadyWritten(numpy_handler):
            async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
                return []

        # Orbax warns at every save about a registry without jax.Array.
        registry = ocp.type_handlers.create_type_handler_registry(
            (HostArray, AlreadyWritten()), (jax.Array, ocp.type_handlers.ArrayHandler())
        )
        handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=registry)
        arguments = ocp.args.PyTreeSave(snapshot)
        if not storage.is_remote(folder):
            handler.save(storage.path(folder), args=arguments)
            return
        # Orbax's clients for gs:// have no setting for how long they ride out an outage.
        with tempfile.TemporaryDirectory(prefix="durax-") as scratch:
            handler.save(storage.path(scratch), args=arguments)
            for file in storage.path(scratch).iterdir():
                storage.write_atomically(f"{folder}/{file.name}", file.read_bytes())


def _write_arrays(folder: str, snapshot: Any, with_replicas: bool) -> None:
    database = _open_database(
        _base_of(folder),
        # Array data gets files of its own, so the array checksums cover every byte of them.
        value_data_prefix=f"{files.VALUES}/",
        config=_DATABASE,
        assume_config=True,
    ).result()
    transaction = ts.Transaction(atomic=True)  # one commit, instead of a file for each array
    for name, array in named_leaves(snapshot).items():
        stored = ts.open(
            {"driver": "zarr3", "store_data_equal_to_fill_value": True},
            kvstore=database / f"{name}/",
            shape=array.shape,
            dtype=array.dtype,
            chunk_layout=ts.ChunkLayout(chunk_shape=_chunk_shape(array)),
            create=True,
            transaction=transaction,
        ).result()
        shards = array.shards | array.replicas if with_replicas else array.shards
        writes = [
            stored[region(origin, shard.shape)].write(
                shard, can_reference_source_data_indefinitely=True
            )
            for origin, shard in shards.items()
        ]
        for write in writes:
            write.result()
    transaction.commit_sync()


def region(origin: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


def _chunk_shape(array: HostArray) -> list[int]:
    """Chunks divide a shard, so no two processes share one. Small ones suit other meshes."""
    shape = [max(1, size) for size in array.shard_shape]
    while math.prod(shape) * array.dtype.itemsize > _CHUNK_BYTES:
        even = [axis for axis, size in enumerate(shape) if size % 2 == 0]
        if not even:
            break
        shape[max(even, key=shape.__getitem__)] //= 2
    return shape


def _share_name(rank: int, tag: str) -> str:
    return f"ocdbt.process_{rank}{tag}"


def _base_of(folder: str) -> dict[str, Any]:
    on_disk = {"driver": "file", "path": f"{folder}/"}
    return tensorstore_spec(folder) if storage.is_remote(folder) else on_disk


def _open_database(
    base: dict[str, Any], context: ts.Context | None = None, **options: Any
) -> ts.Future:
    return ts.KvStore.open({"driver": "ocdbt", "base": base, **options}, context=context)
