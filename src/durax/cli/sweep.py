"""A grid of ordinary runs. The run folders are its only state, so it can always be run again."""

import argparse
import contextlib
import hashlib
import itertools
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from durax.cli import launch, report
from durax.config import Config, default_values, load_config_from_arguments
from durax.config.maxtext_keys import ALIASES
from durax.config.settings import CONFIG_VERSION
from durax.errors import DuraxError, InputError, Preempted
from durax.report.history import History
from durax.train.config_diff import changed_settings
from durax.train.resolve import resolve

logger = logging.getLogger(__name__)

MOST_RUNS = 1000
_FINISHED = ("completed", "early_stopping", "target_eval_loss")
_LONGEST_SUFFIX = 100
_MIXTURE_KEYS = ("train_files", "eval_files")
_WEIGHT = re.compile(r"\s*[0-9.]+(e-?[0-9]+)?\s*([;,]|$)")


class SweepRun(NamedTuple):
    arguments: list[str]  # of `durax train`
    config: Config


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument(
        "settings",
        nargs="+",
        metavar="[CONFIG] key=a,b",
        help="as for train; every combination of the listed values is a run",
    )
    parser.add_argument(
        "--launch", choices=launch.LAUNCHERS, help="submit the runs, instead of training here"
    )
    parser.add_argument("--dry-run", action="store_true", help="print what is left; start nothing")
    options = parser.parse_intermixed_args(arguments)
    base_name, runs = _grid(options.settings)
    if not options.launch:  # a machine that only submits may not see the weights or the bucket
        for each in runs:
            resolve(each.config)  # what train would refuse is refused before the first run
    failures = _do_what_is_left(runs, options.launch, options.dry_run)
    started = [each.config.run_dir for each in runs if _history(each.config.run_dir)]
    if started and not options.dry_run:
        page = os.path.join(os.path.dirname(started[0]), f"{base_name}-sweep.html")
        print(report.write_report(started, page)["report"])
    for name, code in failures.items():
        logger.error("%s ended with exit code %d. The same command tries it again.", name, code)
    return next(iter(failures.values()), 0)


def _do_what_is_left(
    runs: Sequence[SweepRun], launcher: str | None, dry_run: bool
) -> dict[str, int]:
    """Returns the exit code of each run that failed, by its name."""
    failures = {}
    for number, (arguments, config) in enumerate(runs, 1):
        name, outcome = config.run.run_name, _outcome(config)
        logger.info("Run %d of %d, %s: %s", number, len(runs), name, outcome or "to do")
        if outcome:
            continue
        if launcher:
            code = _submit([launcher, *arguments, *(["--dry-run"] if dry_run else [])])
        elif dry_run:
            print(shlex.join(["durax", "train", *arguments]))
            continue
        else:
            code = _train(arguments)
        # That a rate is too high is a result of the sweep, and no failure of it.
        if code and _outcome(config) != "diverged":
            failures[name] = code
    return failures


def _grid(settings: list[str]) -> tuple[str, list[SweepRun]]:
    """The sweep's name and its runs."""
    fixed, varied = _divide(settings)
    if not varied:
        raise InputError("give a key several values to sweep, such as learning_rate=1e-3,3e-3")
    if "run_name" in varied:
        raise InputError("run_name can't be swept: each run's name is made from it")
    combinations = list(itertools.islice(itertools.product(*varied.values()), MOST_RUNS + 1))
    if len(combinations) > MOST_RUNS:
        raise InputError(f"this grid has more than {MOST_RUNS:,} runs, the most that a sweep takes")
    firsts = [f"{key}={values[0]}" for key, values in varied.items()]
    base_name = load_config_from_arguments([*fixed, *firsts]).run.run_name
    fixed = [setting for setting in fixed if not setting.startswith("run_name=")]
    runs = []
    for values in combinations:
        own = [f"{key}={value}" for key, value in zip(varied, values, strict=True)]
        arguments = [*fixed, *own, f"run_name={base_name}-{_suffix(own)}"]
        runs.append(SweepRun(arguments, load_config_from_arguments(arguments)))
    return base_name, runs


def _divide(settings: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The arguments that all runs share, and the values of each key that varies."""
    fixed: list[str] = []
    varied: dict[str, list[str]] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        values = split_values(key, text) if equals and key.isidentifier() else None
        varied.pop(key, None)  # as for train, a key's last mention counts
        if values is None:
            fixed.append(setting)
        elif len(values) == 1:
            fixed.append(f"{key}={values[0]}")
        else:
            varied[key] = list(dict.fromkeys(values))
    return fixed, varied


def split_values(key: str, text: str) -> list[str]:
    """Cut at commas, but not within brackets, before a mixture's weight, or after a backslash."""
    meant = ALIASES.get(key, key)
    if isinstance(default_values().get(meant), list | tuple) and not text.lstrip().startswith("["):
        return [text]  # one list, written without its brackets
    values, start, depth = [], 0, 0
    for place, character in enumerate(text):
        depth += (character in "[{") - (character in "]}")
        if character != "," or depth or text[place - 1 : place] == "\\":
            continue
        if not (meant in _MIXTURE_KEYS and _WEIGHT.match(text, place + 1)):
            values.append(text[start:place])
            start = place + 1
    values.append(text[start:])
    if len(values) > 1 and not all(value.strip() for value in values):
        raise InputError(f"{key}={text} lists an empty value. Leave no space after a comma")
    return [value.replace("\\,", ",") for value in values]


def _suffix(settings: list[str]) -> str:
    """Depends on this run's own values alone, so a grid that grows keeps its finished runs."""
    wanted = "-".join(sorted(settings)).replace("=", "-")
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", wanted)[:_LONGEST_SUFFIX]
    digest = hashlib.sha256(wanted.encode(errors="replace")).hexdigest()[:6]
    return plain if plain == wanted else f"{plain}-{digest}"


def _history(run_dir: str) -> History | None:
    try:
        return History(run_dir)
    except InputError:  # not begun; or if it can't be read, training will say why
        return None


def _outcome(config: Config) -> str | None:
    """How training last ended with these very settings: "finished", "diverged" or else None.

    With any other settings, only `durax train` can tell whether there is something left to do.
    """
    history = _history(config.run_dir)
    if not history or not (history.has_diverged or history.state in _FINISHED):
        return None
    # config.yml takes up a change only with the next checkpoint.
    settings = history.settings | {"config_version": CONFIG_VERSION}  # they are migrated already
    for event in history.events("config_change"):
        if event["time"] >= history.attempts[-1].started:
            settings |= {key: change["new"] for key, change in event["changes"].items()}
    changed = changed_settings(settings, resolve(config))
    if config.model.vocab_size == -1:  # training takes it from the tokenizer
        changed.pop("vocab_size", None)
    if changed:
        return None
    return "diverged" if history.has_diverged else "finished"


def _submit(arguments: list[str]) -> int:
    try:
        return launch.run(argparse.ArgumentParser(), arguments)
    except InputError:  # the other runs would meet it too
        raise
    except DuraxError as error:  # such as a job of this name that is still there
        logger.error("%s", error)
        return error.exit_code


def _train(arguments: list[str]) -> int:
    """In a process of its own, since compiler flags are fixed for a process's life."""
    command = [sys.executable, "-m", "durax", "train", *arguments]
    with subprocess.Popen(command) as child, _passing_on(child) as signals:
        code = child.wait()
    if signals:
        raise Preempted("the sweep was stopped. The same command finishes it.", signals[0])
    return code if code >= 0 else 128 - code


@contextlib.contextmanager
def _passing_on(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """A scheduler signals the sweep alone, and the run has to hear of it in order to save."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
