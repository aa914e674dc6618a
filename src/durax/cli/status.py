import argparse
import json
import logging
import time

from durax import background
from durax.config.config import absolute
from durax.errors import DuraxError, InputError
from durax.report.formatting import count, duration, quantity
from durax.report.history import NoRun
from durax.report.status import RunStatus, read_status

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("run_dirs", nargs="+", metavar="RUN_DIR", help="on a disk or in a bucket")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    found = background.parallel_map(_status_if_any, options.run_dirs)
    runs = [each for each in found if isinstance(each, RunStatus)]
    errors = [each for each in found if isinstance(each, DuraxError)]
    for error in errors if runs else errors[1:]:
        logger.warning("%s", error)
    if not runs:
        no_run = InputError("no run was found. Give {base_output_directory}/{run_name}.")
        raise errors[0] if errors else no_run
    if options.json:
        print(json.dumps({"format_version": FORMAT_VERSION, "runs": [vars(each) for each in runs]}))
    else:
        print("\n".join(map(_describe, runs)))
    if any(each.state in ("failed", "dead") for each in runs):
        return 1
    return errors[0].exit_code if errors else 0


def _status_if_any(run_dir: str) -> RunStatus | DuraxError | None:
    try:
        return read_status(absolute(run_dir))
    except NoRun as problem:  # `runs/*` also matches the token cache
        logger.info("%s", problem)
        return None
    except DuraxError as error:  # such as a queued job's folder, which must hide no other run
        return error


def _describe(run: RunStatus) -> str:
    parts = [f"step {count(run.step)}/{count(run.total_steps)}", f"loss {quantity(run.loss)}"]
    if run.last_save_time:
        parts.append(f"saved step {count(run.last_save_step)} {_ago(run.last_save_time)}")
    else:
        parts.append("no save")
    if run.seconds_left:
        parts.append(f"{duration(run.seconds_left)} left")
    if run.state == "dead":
        parts.append(f"last seen {_ago(run.last_seen)}")
    cause = f"\n{'':10}{run.error.splitlines()[0]}" if run.error else ""
    return f"{run.state:10}{run.directory}  {', '.join(parts)}{cause}"


def _ago(moment: float) -> str:
    return f"{duration(max(0, round(time.time() - moment)))} ago"
