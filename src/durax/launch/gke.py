"""What XPK and a plain JobSet share: GKE's machines, a pod's storage, and the user's modules."""

import ast
import base64
import gzip
import io
import logging
import os
import posixpath
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from durax.config import Config
from durax.config.phases import read_phases
from durax.launch.job import FOLDER
from durax.launch.machines import GpuNode, Machine, machine_named

logger = logging.getLogger(__name__)

UNUSED_KEYS = ("launch_partition", "launch_time_limit")
# With the settings' 100,000 bytes, this fills the 128 KiB that Linux allows in one argument.
MAX_PACKED_BYTES = 28_000
_MOST_FILES = 200


def find_machine(config: Config) -> Machine:
    machine = machine_named(config, "launch_accelerator")
    if isinstance(machine, GpuNode):
        if machine.chips not in machine.family.gke_counts:
            raise config.error("GKE has no such node. See docs/launch.md", "launch_accelerator")
    elif config.launch.launch_num_slices > 1 and machine.hosts == 1:
        problem = "GKE joins only slices of several hosts. Take a larger slice"
        raise config.error(problem, "launch_num_slices", "launch_accelerator")
    if config.run.hardware == ("tpu" if isinstance(machine, GpuNode) else "gpu"):
        problem = "the job would stop at once on these machines. Use hardware=auto"
        raise config.error(problem, "hardware", "launch_accelerator")
    return machine


def volume(config: Config) -> tuple[str, str]:
    """The shared volume's claim and mount path; both are empty without one."""
    claim, _, mount = config.launch.launch_volume_claim.partition(":")
    return claim, mount.rstrip("/")


def local_folder(config: Config) -> str:
    """Where a pod needs a folder of its node, for local checkpoints. Empty if it needs none."""
    folder = config.checkpoint.local_checkpoint_directory
    if folder and not re.fullmatch(FOLDER, folder, re.ASCII):
        problem = "the job mounts this folder, so give a plain absolute path, such as /local"
        raise config.error(problem, "local_checkpoint_directory")
    return folder.rstrip("/")


def check_storage(config: Config) -> None:
    """Refuse to keep the run on a pod's own disk, and point out inputs that a pod may not see."""
    _, mount = volume(config)

    def is_shared(path: str) -> bool:
        is_address = re.match(r"\w+://[^/]", path)
        return bool(
            is_address or (mount and f"{posixpath.normpath(path)}/".startswith(mount + "/"))
        )

    for key in ("base_output_directory", "data_cache_dir"):
        if getattr(config, key) and not is_shared(getattr(config, key)):
            raise config.error(
                "this folder is on a pod's own disk, which other pods can't read and a restart "
                "wipes. Use gs://bucket/path, or a folder in the volume of "
                "launch_volume_claim=claim:/mount/path",
                key,
            )
    is_on_hub = "/" in config.data.hf_path  # otherwise it names a loader of local files
    inputs = {
        key: [
            os.path.join(config.data.dataset_path, part) if "://" not in part else part
            for phase in read_phases(config)
            for part in filter(None, getattr(phase.config, key).split(";"))
        ]
        for key in (() if is_on_hub else ("train_files", "eval_files"))
    }
    inputs["eval_tasks"] = list(config.evaluation.eval_tasks)
    for key in ("tokenizer_path", "load_parameters_path", "load_full_state_path"):
        # These may also be names, such as org/model.
        if os.path.exists(getattr(config, key)):
            inputs[key] = [getattr(config, key)]
    for key, paths in inputs.items():
        if not all(map(is_shared, paths)):
            logger.warning(
                "%s names local files; the job finds them only if the image has them", key
            )


def unpacking_commands(config: Config) -> list[str]:
    """Bash that writes the user's modules into the job's working folder. None is imported here."""
    files = plugin_files(config) if config.launch.launch_send_plugins else {}
    if not files:
        return []
    packed = _pack(files) if len(files) <= _MOST_FILES else None
    if packed is None or len(packed) > MAX_PACKED_BYTES:
        # Falling back on the image could train an older copy of them.
        raise config.error(
            f"{next(iter(files))} and the modules that it imports are too large to go with the "
            "job. Build them into the image, and set this to false",
            "launch_send_plugins",
        )
    logger.info("These files go with the job: %s", ", ".join(files))
    return [f"echo {packed} | base64 -d | tar -xz"]


def plugin_files(config: Config) -> dict[str, Path]:
    """The source of each plug-in, and of all that it imports from the same folders."""
    folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), os.getcwd()]
    waiting = [name.partition(":")[0] for name in _plugins(config)]
    files: dict[str, Path] = {}
    while waiting and len(files) <= _MOST_FILES:
        for name, path in _sources(waiting.pop(0), folders):
            if name not in files:
                files[name] = path
                waiting += _imports(name, path)
    return files


def _plugins(config: Config) -> Iterator[str]:
    for value in (*dict(config.plugins).values(), config.callbacks):
        yield from filter(None, [value] if isinstance(value, str) else value)


def _sources(module: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """The files that importing this module would run: its packages' and its own."""
    parts = module.split(".")
    if parts[0] == "durax" or not all(part.isidentifier() for part in parts):
        return
    for depth in range(1, len(parts) + 1):
        stem = "/".join(parts[:depth])
        names = f"{stem}/__init__.py", f"{stem}.py"
        candidates = ((name, Path(folder, name)) for folder in folders for name in names)
        if found := next(((name, path) for name, path in candidates if path.is_file()), None):
            yield found


def _imports(name: str, path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes(), filename=path)
    except SyntaxError:
        return  # the job's Python may be newer, and otherwise the job names the line
    package = name.split("/")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) + 1 - node.level] if node.level else []
            source = ".".join(filter(None, [*parent, node.module]))
            yield source
            yield from (f"{source}.{alias.name}" for alias in node.names)  # each may be a module


def _pack(files: dict[str, Path]) -> str:
    """Without owners or times, so that the same files always give the same job."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in files.items():
            source = path.read_bytes()
            member = tarfile.TarInfo(name)
            member.size = len(source)
            archive.addfile(member, io.BytesIO(source))
    return base64.b64encode(gzip.compress(buffer.getvalue(), mtime=0)).decode()
