"""Writes weights as a Hugging Face model folder, and replaces nothing but an earlier export."""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from durax import storage
from durax.checkpoint.files import files_at
from durax.config import Config
from durax.config.config import absolute
from durax.convert.hf import exporting, side_files
from durax.convert.hf.folder import CONFIG, write_json
from durax.convert.hf.tokenizer import warn_if_overruled, write_tokenizer
from durax.convert.selection import (
    MODEL_PLUGINS,
    find_weights,
    matching_tokenizer,
    unsharded,
    with_weights_settings,
)
from durax.convert.sources import Weights, is_users_model
from durax.data.tokenizer import Tokenizer
from durax.errors import InputError
from durax.model import Model
from durax.model.sampling import context_length
from durax.parallel.mesh import create_mesh

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "durax_export.json"
_DRAFT = ".durax-draft-"
_OWN_CODE = (
    "transformers has no architecture for your own modules. "
    "Trainer.get_params() gives their weights, and Orbax reads the checkpoint."
)


def select_for_export(config: Config) -> tuple[Config, Weights]:
    config, weights = find_weights(config)
    saved = weights.checkpoint.config if weights.checkpoint else {}
    has_plugin = any(saved.get(key) or getattr(config, key) for key in MODEL_PLUGINS)
    if has_plugin or (weights.checkpoint and is_users_model(weights.checkpoint)):
        raise InputError(f"can't export {weights.source}: {_OWN_CODE}")
    return with_weights_settings(config, weights), weights


def warn_if_not_exportable(config: Config, has_own_model: bool = False) -> None:
    """Say before the training, rather than after it, that `durax export` will refuse its result."""
    problem = _OWN_CODE
    if not has_own_model and not any(getattr(config, key) for key in MODEL_PLUGINS):
        try:
            exporting.describe(config)
            return
        except InputError as error:
            problem = str(error)
    logger.warning("`durax export` won't be able to serve this model: %s", problem)


def export(config: Config, weights: Weights, out: str, dtype: str | None) -> None:
    """`config` has adopted the weights. They pass through the CPU's memory, once."""
    out = absolute(out)
    # What can be refused is refused before the weights are read.
    described = exporting.describe(config)[1]
    # Weights that come without a tokenizer leave the key open.
    tokenizer = None if config.is_default("tokenizer_path") else matching_tokenizer(config)
    published = side_files.read(config.data.tokenizer_path)
    if tokenizer:
        warn_if_overruled(described["model_type"], tokenizer)
    _earlier_export(out)
    config, dtype = unsharded(config), dtype or weights.dtype
    model = Model(config, create_mesh(config, jax.local_devices(backend="cpu")[:1]))
    template = jax.tree.map(
        # State such as a router's bias needs its own precision.
        lambda leaf, layout: leaf if layout.kind == "buffer" else leaf.update(dtype=dtype),
        model.template,
        model.layouts,
    )
    params = weights.load(template)

    storage.make_folder(out)
    # On the folder's own disk, so that the finished files are moved, not copied.
    place = None if storage.is_remote(out) else out
    with (
        storage.retryable(f"write {out}"),
        tempfile.TemporaryDirectory(prefix=_DRAFT, dir=place) as name,
    ):
        draft = Path(name)
        folder = _Destination(
            out, draft, weights.checkpoint.info.step if weights.checkpoint else None
        )
        ids = _write_tokenizer(draft, config, tokenizer, described, published) if tokenizer else {}
        ids = {"bos_token_id": None, "eos_token_id": None} | ids
        # Each file of tensors leaves for a bucket at once, so that /tmp holds one at most.
        written = folder.take if storage.is_remote(out) else lambda file: None
        exporting.write_model(draft, config, params, ids, written)
        # Without its config.json, nothing takes a half-written folder for a model.
        files = filter(Path.is_file, draft.rglob("*"))
        for file in sorted(files, key=lambda file: file.name == CONFIG):
            folder.take(file)


def _write_tokenizer(
    draft: Path,
    config: Config,
    tokenizer: Tokenizer,
    described: Mapping[str, Any],
    published: side_files.Files,
) -> dict[str, Any]:
    """Also writes how to sample. Returns the special ids for config.json."""
    rows, length = config.model.vocab_size, context_length(config)
    count = write_tokenizer(draft, tokenizer, config.data.add_bos, length, published, rows)
    # A pad_token_id of our own in config.json would freeze that embedding in further training.
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
    generation: dict[str, Any] = {**ids, "pad_token_id": tokenizer.eos_id}
    if side_files.is_of_model(published, described):
        ids |= side_files.special_ids(published)
        generation |= side_files.generation(published)
    # Rows past the tokenizer's last are padding, which no text could show.
    suppressed = {*generation.get("suppress_tokens", ()), *range(count, rows)}
    generation["suppress_tokens"] = sorted(suppressed) or None
    write_json(draft / side_files.GENERATION, generation)
    return ids


class _Destination:
    """Cut off at any point, this leaves no mix of two models, and the export can be done again."""

    def __init__(self, out: str, draft: Path, step: int | None) -> None:
        self._out, self._draft, self._step = out, draft, step
        self._sizes: dict[str, int] = {}

    def take(self, file: Path) -> None:
        """Move a finished file out of the draft, after noting it in the record."""
        if not self._sizes:
            self._clear()
        name = file.relative_to(self._draft).as_posix()
        self._sizes[name] = file.stat().st_size
        record = {"format_version": FORMAT_VERSION, "step": self._step, "files": self._sizes}
        storage.write_atomically(f"{self._out}/{RECORD}", json.dumps(record, indent=2).encode())
        if storage.is_remote(self._out):
            bucket, key = storage.open_bucket(f"{self._out}/{name}")
            bucket.blob(key).upload_from_filename(str(file), **storage.patiently())
            file.unlink()
        else:
            Path(self._out, name).parent.mkdir(exist_ok=True)
            shutil.move(file, Path(self._out, name))

    def _clear(self) -> None:
        names = _earlier_export(self._out)
        for name in sorted(names, key=lambda name: (name != CONFIG, name == RECORD)):
            if not name.startswith(_DRAFT):
                storage.path(f"{self._out}/{name}").unlink()
            elif name != self._draft.name:
                shutil.rmtree(Path(self._out, name))


def _earlier_export(out: str) -> list[str]:
    """The names in the folder, after making sure that an export left every one of them."""
    if not storage.is_remote(out) and Path(out).is_file():
        raise InputError(f"--out {out} is a file. Give a new or an empty folder.")
    with storage.retryable(f"list {out}"):
        names = files_at(out).names(out)
        if side_files.NAMED_TEMPLATES in names:
            names.remove(side_files.NAMED_TEMPLATES)
            inner = files_at(out).names(f"{out}/{side_files.NAMED_TEMPLATES}")
            names += [f"{side_files.NAMED_TEMPLATES}/{name}" for name in inner]
        written = _recorded_sizes(out) if RECORD in names else {}
        for name in sorted(names):
            is_ours = (
                name == RECORD or name.startswith(_DRAFT) or storage.DRAFT_NAME.fullmatch(name)
            )
            if not is_ours and (
                name not in written or written[name] != (storage.path(out) / name).stat().length
            ):
                raise InputError(
                    f"--out {out} holds {name}, which no export left there. "
                    "Give a new or an empty folder."
                )
    return names


def _recorded_sizes(out: str) -> dict[str, int]:
    try:
        record = json.loads((storage.path(out) / RECORD).read_bytes())
        version, sizes = int(record["format_version"]), dict(record["files"])
    except (KeyError, TypeError, ValueError):
        return {}
    if version > FORMAT_VERSION:
        raise InputError(
            f"{out} has export format {version}, and this Durax knows up to {FORMAT_VERSION}. "
            "Upgrade Durax, or give another folder."
        )
    return sizes
