import argparse
import logging
import time

from durax.checkpoint.reading import find_checkpoints
from durax.cli.arguments import parse_with_config
from durax.config import Config
from durax.convert.adoption import names_start, where_the_run_is
from durax.errors import InputError
from durax.eval.tasks import read_prompted_tasks
from durax.logging.json_lines import to_json
from durax.report.history import read_settings
from durax.report.status import read_status

logger = logging.getLogger(__name__)

_SHORTEST_WAIT, _LONGEST_WAIT = 2.0, 30.0  # seconds between two looks at the run
_SECONDS_FOR_A_RESTART = 30.0


def run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.add_argument("--all", action="store_true", help="score and store each kept checkpoint")
    parser.add_argument("--watch", action="store_true", help="and later ones, until the run ends")
    config, options = parse_with_config(parser, arguments)
    if options.all or options.watch:
        return _score_checkpoints(_checked_run(config, options.watch), options.watch)

    from durax.eval.evaluator import evaluator_for, open_trained
    from durax.parallel import hosts

    config, model, weights = open_trained(config)
    metrics = evaluator_for(config, model, weights).run(weights.load(model.template))
    if hosts.index() == 0:
        print(to_json(metrics))
    return 0


def _checked_run(config: Config, watch: bool) -> Config:
    config = where_the_run_is(config)
    weights, start = config.load_parameters_path, read_settings(config.run_dir)
    if weights and not names_start(weights, start.get("load_parameters_path", "")):
        raise config.error(
            "--all scores a run. Give its config.yml instead", "load_parameters_path"
        )
    if not find_checkpoints(config.run_dir):
        if not watch:
            raise InputError(
                f"the run {config.run_dir} has no checkpoint. Give a run's config.yml."
            )
        read_prompted_tasks(config)  # a mistake in them shouldn't wait for the first one
    return config


def _score_checkpoints(config: Config, watch: bool) -> int:
    from durax.eval.checkpoints import CheckpointScorer
    from durax.parallel import hosts
    from durax.parallel.runtime import start_runtime

    start_runtime(config)
    scorer, exit_code = CheckpointScorer(config), 0
    while True:
        # The state comes first, so that the checkpoints that are then found include the last.
        has_ended = not watch or hosts.on_leader("the run's state", lambda: _has_ended(config))
        idle_since = time.monotonic()
        for line in scorer.new_lines():
            exit_code, idle_since = exit_code or int("error" in line), time.monotonic()
            if hosts.index() == 0:
                print(to_json(line), flush=True)
        if has_ended:
            return exit_code
        # A look at a long run's folder is work for the storage, which the run needs too.
        time.sleep(min(max(10 * (time.monotonic() - idle_since), _SHORTEST_WAIT), _LONGEST_WAIT))


def _has_ended(config: Config) -> bool:
    status = read_status(config.run_dir)
    may_restart = time.time() - status.last_seen < _SECONDS_FOR_A_RESTART
    if status.state == "training" or (status.state != "finished" and may_restart):
        return False
    logger.info("The run has ended at step %d: %s.", status.step, status.state)
    return True
