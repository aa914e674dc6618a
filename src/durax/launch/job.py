"""What all launchers share: the checks of a launch, the job's command as Bash, and submitting.

A launcher is a module with `prepare(config) -> Submission`, listed in `durax.cli.launch`.
"""

import dataclasses
import hashlib
import logging
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

import yaml

from durax.config import Config
from durax.config.division import mesh_shape, microbatches, network_sizes
from durax.config.files import BUNDLED
from durax.config.phases import read_phases
from durax.config.schema import MESH_AXES
from durax.errors import DuraxError, InputError
from durax.launch.machines import machines_to_launch

logger = logging.getLogger(__name__)

# A failure, a bad config, and a shell's two ways of not starting Durax. Every other code restarts.
FINAL_EXIT_CODES = (1, 2, 126, 127)

WAIT_FOR_CHILD = """\
# A signal interrupts `wait`, while the run still has to save.
while kill -0 "$child" 2>/dev/null; do wait "$child"; done
wait "$child"
status=$?"""

LOG_ENDING = """\
case $status in
  0) why="it finished" ;;
  1) why="it failed in a way that a restart won't mend" ;;
  2) why="its config or input is wrong" ;;
  42) why="it met a fault that a restart may mend" ;;
  126 | 127) why="Durax is not installed here" ;;
  137) why="it was killed: out of memory, or out of time to save" ;;
  143) why="it was preempted or cancelled" ;;
  *) why="it crashed or was interrupted" ;;
esac
echo "durax: the run ended with exit code $status: $why" >&2"""

# Linux allows 128 KiB in one argument, and a container's whole script is one.
MAX_SETTINGS_BYTES = 100_000

_NAME = r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?", "lower-case letters, digits and `-`"
FOLDER = r"(/[\w-][\w.-]*)+/?"
# XPK pastes these into YAML and shell commands unquoted, and Slurm reads them from comments.
_FORMS = {
    "launch_cluster": (r"\w[\w.-]*", "letters, digits, `_`, `.` and `-`"),
    "launch_project": (r"[a-z0-9][-a-z0-9.:]*", "a project ID, such as my-project"),
    "launch_zone": (r"[a-z][-a-z0-9]*", "a zone, such as us-east5-b"),
    "launch_image": (r"\w[\w.:/@-]*", "an image name, such as registry/path/durax:tag"),
    "launch_namespace": _NAME,
    "launch_service_account": _NAME,
    "launch_volume_claim": (f"{_NAME[0]}:{FOLDER}", "the form claim:/mount/path"),
    "launch_local_path": (FOLDER, "a plain absolute path"),
    "launch_partition": (r"\w[\w.,-]*", "letters, digits, `_`, `.` and `-`"),
    "launch_time_limit": (r"(\d+-)?\d+(:\d+){0,2}", "minutes, or [days-]hours:minutes:seconds"),
}
_LONGEST_NAME = 40  # XPK's limit, which leaves room for a pod's suffixes in a DNS label


@dataclasses.dataclass(frozen=True)
class Submission:
    """A command that submits the job, with the manifest or script that it reads."""

    command: list[str]
    document: str | None = None
    next_steps: str = ""

    def text(self) -> str:
        return self.document or shlex.join(self.command) + "\n"

    def submit(self) -> None:
        program = self.command[0]
        if not shutil.which(program):
            raise InputError(
                f"`{program}` is not on PATH. Install it, or add --dry-run to print the job"
            )
        document = self.document.encode() if self.document else None
        if code := subprocess.run(self.command, input=document).returncode:
            raise DuraxError(f"{program} exited with code {code}; its own message is above")


def check_launch(config: Config, *, required: Sequence[str], unused: Sequence[str]) -> None:
    """Refuse a job that would wait in the queue, only to stop at its first line.

    `unused` are keys that address another scheduler, so that one config can serve several.
    """
    if missing := [key for key in required if not getattr(config, key)]:
        raise InputError(f"this launch needs {', '.join(missing)}; base.yml explains each key")
    for key, (pattern, form) in _FORMS.items():
        if getattr(config, key) and not re.fullmatch(pattern, getattr(config, key), re.ASCII):
            raise config.error(f"use {form}", key)
    check_division(config)
    if ignored := [key for key in unused if getattr(config, key)]:
        logger.warning("These keys have no effect with this launcher: %s", ", ".join(ignored))


def check_division(config: Config) -> None:
    """Whether the mesh and each phase's batch divide among the machines to launch."""
    machines, devices = machines_to_launch(config)
    # Grace Blackwell nodes share NVLink, so only the job can tell how many make a slice.
    if not devices or (machines > 1 and config.launch.launch_accelerator.lower().startswith("gb")):
        return
    across, within = network_sizes(config, machines, devices)
    shape = {axis: a * b for axis, a, b in zip(MESH_AXES, across, within, strict=True)}
    # Earlier weights bring the model's sizes, which aren't known here.
    has_weights = config.load_parameters_path or config.load_full_state_path
    for phase in read_phases(config):
        with phase.blamed():
            if not has_weights:
                mesh_shape(phase.config, machines, devices)
            microbatches(phase.config, shape)


def job_name(run_name: str) -> str:
    """The run's name as a DNS label. A digest keeps apart the names that had to change."""
    name = re.sub("[^a-z0-9]+", "-", run_name.lower()).strip("-")
    if not name[:1].isalpha():
        name = f"run-{name}"
    if name == run_name and len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(run_name.encode()).hexdigest()[:6]
    return f"{name[: _LONGEST_NAME - len(digest) - 1].rstrip('-')}-{digest}"


def flags(options: dict[str, object]) -> list[str]:
    """`--name=value` for each option that is set."""
    return [f"--{name}={value}" for name, value in options.items() if value != ""]


def train_arguments(config: Config) -> list[str]:
    """Every setting that the user made, as quoted `key=value` words: the job has no files."""
    edited = _edited_defaults()
    words = {}
    for key, value in config.written().items():
        if config.is_chosen(key) or key in edited:
            if "\0" in (text := _as_typed(key, value)):
                raise config.error("a command line can't carry a NUL character", key)
            words[key] = quote(f"{key}={text}")
    if len("".join(words.values()).encode()) > MAX_SETTINGS_BYTES:
        problem = (
            f"a job's command holds {MAX_SETTINGS_BYTES:,} bytes of settings. Shorten this one"
        )
        raise config.error(problem, max(words, key=lambda key: len(words[key])))
    return list(words.values())


def train_command(program: str, config: Config) -> str:
    return " \\\n  ".join([f"{program} train", *train_arguments(config)])


def quote(text: str) -> str:
    """One Bash word that also passes unchanged through Kubernetes and XPK.

    Kubernetes rewrites `$(NAME)` and `$$` in a command, and XPK pastes it between double quotes
    in YAML. Bash and YAML both read hexadecimal escapes, so those stand in for anything risky.
    """
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text

    def escape(match: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))

    return "$'" + re.sub(r"[^\w @%+=:,./*?;|&<>^~#()\[\]{}-]", escape, text) + "'"


def _as_typed(key: str, value: Any) -> str:
    if key in ("train_files", "eval_files") and value.startswith("["):
        value = [value]  # or the glob would be read as a list
    if isinstance(value, list):
        text = yaml.safe_dump(value, default_flow_style=True, sort_keys=False, width=float("inf"))
        return text.strip()
    return str(value).lower() if isinstance(value, bool) else str(value)


def _edited_defaults() -> set[str]:
    """Keys changed in a checkout's own base.yml since the last commit, which an image may lack."""
    if not (BUNDLED / ".git").exists() or not shutil.which("git"):
        return set()
    difference = ["git", "-C", str(BUNDLED), "diff", "--no-color", "--no-ext-diff", "HEAD"]
    lines = subprocess.run([*difference, "--", "base.yml"], capture_output=True).stdout
    return set(re.findall(r"^[+-](\w+):", lines.decode(errors="replace"), re.MULTILINE))
