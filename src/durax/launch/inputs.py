"""What a job will read and write, looked at from the machine that launches it."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator

from durax import storage
from durax.checkpoint.reading import is_durax_checkpoint
from durax.config import Config
from durax.config.config import absolute
from durax.config.phases import read_phases
from durax.config.settings import DEFAULT, Setting
from durax.convert import registry
from durax.data import hub
from durax.data.options import tokenize_options
from durax.data.sources import selection
from durax.data.sources.source import FileSource, find_sources
from durax.data.tokenizer import ByteTokenizer, load_tokenizer
from durax.errors import DuraxError, InputError
from durax.eval.tasks import read_tasks
from durax.train.resolve import begin, newest_manifest, resume

logger = logging.getLogger(__name__)

_BUCKET = re.compile(r"(gs|s3)://[^/]+")
_START_KEYS = ("load_parameters_path", "load_full_state_path")
_WEIGHTS_KEYS = (*_START_KEYS, "teacher_path")
# Unlike these, `org/model` is a name on the Hub.
_TOKENIZER_PATH = re.compile(r"[/.~]|\w+://|.*\.(json|model|tiktoken)$")
_IF_UNSEEN = "If only the job can see it, set launch_check_storage=false."


def input_locations(config: Config) -> dict[str, list[str]]:
    """The paths, addresses and patterns that the job reads, by their keys. Nothing is listed."""
    found: dict[str, list[str]] = {}
    data, is_evaluated = config.data, config.evaluation.eval_interval > 0
    for source in _file_sources(config):
        found.setdefault(f"{source.options.split}_files", []).extend(source.patterns)
    for task in config.evaluation.eval_tasks if is_evaluated else ():
        local = os.path.join(data.dataset_path, os.path.expanduser(task))
        found.setdefault("eval_tasks", []).append(task if "://" in task else local)
    if _TOKENIZER_PATH.match(data.tokenizer_path) or os.path.exists(data.tokenizer_path):
        found["tokenizer_path"] = [data.tokenizer_path]
    found |= {key: [getattr(config, key)] for key in _WEIGHTS_KEYS if getattr(config, key)}

    def is_stored(location: str) -> bool:
        return not (location.startswith((hub.SCHEME, "builtin:")) or registry.is_address(location))

    return {key: sorted({*map(absolute, filter(is_stored, found[key]))}) for key in found}


def check_inputs(config: Config, shares_disks: bool) -> Config:
    """Refuse what is seen to be wrong or missing. Returns the config with the run's kept values."""

    @functools.cache
    def is_readable(bucket: str) -> bool:
        try:
            with storage.retry_limit(0):
                storage.is_folder(bucket)
        except DuraxError as error:  # such as a bucket that only the cluster may read
            if isinstance(error.__cause__, FileNotFoundError):
                raise InputError(f"there is no bucket {bucket}. {_IF_UNSEEN}") from None
            logger.info("Nothing in %s is checked: %s", bucket, error)
            return False
        return True

    def can_see(location: str) -> bool:
        bucket = _BUCKET.match(location)
        if not bucket:
            storage.local_path(location)  # refuses any other kind of address
        if not config.launch.launch_check_storage:
            return False
        return is_readable(bucket[0]) if bucket else shares_disks

    resolved, is_resumed = _as_trained(config, can_see)
    seen = {
        key: [location for location in locations if can_see(location)]
        for key, locations in input_locations(resolved).items()
        if not (is_resumed and key in _START_KEYS)
    }
    try:
        _check_seen(resolved, seen)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. {_IF_UNSEEN}") from None
    return resolved


def check_shared_storage(config: Config, mount: str = "") -> None:
    """For machines with disks of their own: the run is in a bucket, or in the volume at `mount`."""

    def is_shared(path: str) -> bool:
        is_in_volume = mount and f"{os.path.normpath(path)}/".startswith(mount + "/")
        return bool(re.match(r"\w+://[^/]", path) or is_in_volume)

    for key in ("base_output_directory", "data_cache_dir"):
        if getattr(config, key) and not is_shared(getattr(config, key)):
            raise config.error(
                "this folder is on a pod's own disk, or a rented machine's, which the others can't "
                "read and a restart wipes. Use gs://bucket/path or s3://bucket/path, or on GKE a "
                "folder in the volume of launch_volume_claim=claim:/mount/path",
                key,
            )
    for key, locations in input_locations(config).items():
        if all(map(is_shared, locations)):
            continue
        if config.launch.launch_check_storage and not config.launch.launch_image:
            raise config.error(f"the job gets no local files. Use a bucket. {_IF_UNSEEN}", key)
        logger.warning("%s names local files; the job finds them only if the image has them", key)


def _as_trained(config: Config, can_see: Callable[[str], bool]) -> tuple[Config, bool]:
    """The config as `train` resolves it, and whether the run resumes."""
    if not can_see(config.run_dir):
        return config, False
    if folder := storage.local_path(config.run_dir):
        nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise config.error(f"can't write in {nearest}. {_IF_UNSEEN}", "base_output_directory")
    else:
        storage.make_folder(config.run_dir)  # writes nothing in a bucket, and refuses a zonal one
    if config.checkpoint.enable_checkpointing and (manifest := newest_manifest(config.run_dir)):
        return resume(config, manifest.config), True
    state = config.load_full_state_path
    is_branch = state and can_see(state) and is_durax_checkpoint(state)
    if (state or config.load_parameters_path) and not is_branch:
        return config, False  # reading any other start takes JAX
    return begin(config)[0], False


def _check_seen(config: Config, seen: dict[str, list[str]]) -> None:
    for key in _WEIGHTS_KEYS:
        if not all(map(storage.exists, seen.get(key, []))):
            raise config.error("there is nothing there", key)
    if seen.get("tokenizer_path"):
        load_tokenizer(config.data)
    if seen.get("eval_tasks") == input_locations(config).get("eval_tasks", []):
        read_tasks(config)
    for source in _file_sources(config):
        key = f"{source.options.split}_files"
        for pattern in (pattern for pattern in source.patterns if pattern in seen[key]):
            seen[key].remove(pattern)  # phases may repeat it
            if not selection.data_files(pattern, source.listing(pattern), source.options)[0]:
                raise InputError(f"{key}: no data file matches {pattern}")


def _file_sources(config: Config) -> Iterator[FileSource]:
    """Those of every phase, and the held-out ones. A data set on the Hub is left to the job."""
    if config.data.dataset_type == "synthetic" or hub.names_a_dataset(config.data):
        return
    has_documents, tokenizer = bool(config.plugins.data_factory), ByteTokenizer({})
    if config.evaluation.eval_interval > 0:
        yield from find_sources(config, tokenize_options(config, "eval", tokenizer), has_documents)
    # With held-out files, this would list them, to keep them out of training.
    none_held_out = {"eval_files": Setting("", DEFAULT), "eval_tasks": Setting([], DEFAULT)}
    for phase in read_phases(config):
        own = phase.config.unchecked(none_held_out)[0]
        if own.data.train_files:
            yield from find_sources(own, tokenize_options(own, "train", tokenizer), has_documents)
