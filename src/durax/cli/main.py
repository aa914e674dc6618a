"""Picks the command, and turns its errors into one message and an exit code."""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from durax.cli.huge_pages import restart_with_huge_pages
from durax.errors import DuraxError
from durax.parallel import distributed
from durax.redaction import without_passwords

COMMANDS = {
    "train": "Train, or resume the run if it has a checkpoint.",
    "branch": "Train on from another run's checkpoint, in a run beside it.",
    "config": "Print the resolved config, with the origin of each value that isn't a default.",
    "tokenizer": "Train a byte-level BPE tokenizer on a sample of the data.",
    "inspect": "Count the data's tokens and duplicates, and find held-out text in it.",
    "prepare": "Tokenize ahead of training.",
    "eval": "Evaluate load_parameters_path, or the run's latest checkpoint, or --all of them.",
    "generate": "Sample text from the same weights.",
    "export": "Write the same weights as a Hugging Face model folder.",
    "average": "Write the mean of several checkpoints' weights.",
    "resize": "Write weights with another tokenizer or depth, or with experts.",
    "status": "Say whether runs are training, finished, failed or dead.",
    "checkpoints": "List a run's checkpoints.",
    "batch": "Print the rows that a step trained on, or will.",
    "rewind": "Go back to a checkpoint, and pass over batches if asked.",
    "report": "Write a run's report.html, or one page that compares several.",
    "sweep": "Train a grid of runs: key=a,b ...",
    "ladder": "Train small runs, and forecast the best size and the loss for a larger budget.",
    "plan": "Work out a campaign's steps and cost, and whether it fits on some hardware.",
    "doctor": "Check this machine or job before paying for a run.",
    "launch": "Submit the run to XPK, a JobSet, Slurm or SkyPilot, or drive it on Ray.",
    "worker": "One process of `launch ray`, which starts it.",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in ("train", "branch", "doctor", "worker"):
        restart_with_huge_pages()
    _configure_logging()
    distributed.own_process()
    distributed.exit_process(run_command(arguments))


def run_command(arguments: Sequence[str]) -> int:
    """Run `durax ARGUMENTS` in this process, and return its exit code."""
    parser = argparse.ArgumentParser(
        prog="durax",
        usage="durax COMMAND [CONFIG] [key=value ...]",
        epilog="\n".join(f"  {name:<12} {summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below")
    name = parser.parse_args(arguments[:1]).command
    # Only the chosen command is imported, so that a quick one never waits for JAX.
    command = importlib.import_module(f"durax.cli.{name}")
    try:
        own_parser = argparse.ArgumentParser(prog=f"durax {name}", description=COMMANDS[name])
        return int(command.run(own_parser, list(arguments[1:])))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone (`durax config | head`); Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as raw:
        # Left to Python, the exit would hold the job's other processes for five minutes.
        error = distributed.explain(raw)
        with contextlib.suppress(OSError):  # nobody may be reading any more
            if isinstance(error, DuraxError):
                print(without_passwords(f"durax{_process_label()}: {error}"), file=sys.stderr)
            else:
                print(without_passwords(traceback.format_exc()), end="", file=sys.stderr)
        return error.exit_code if isinstance(error, DuraxError) else 1


def _process_label() -> str:
    hosts = sys.modules.get("durax.parallel.hosts")  # it needs JAX, which quick commands don't load
    return f" (process {hosts.index()})" if hosts and distributed.in_job() else ""


class _CurrentStderr(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = without_passwords(self.format(record))
        if record.levelno >= logging.WARNING:
            if line in self._warned:
                return
            self._warned.add(line)
            line = f"{record.levelname.lower()}{_process_label()}: {line}"
        # Looked up each time: a progress bar replaces sys.stderr to keep lines above itself.
        with contextlib.suppress(OSError):  # a closed terminal must not end the run
            print(line, file=sys.stderr, flush=True)


def _configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_CurrentStderr()])
    logging.getLogger("durax").setLevel(logging.INFO)
