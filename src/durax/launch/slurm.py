"""Submitting to Slurm: a batch script with one task for each GPU, which requeues itself."""

import os
import shlex
import sys

from durax.config import Config
from durax.launch.job import (
    FINAL_EXIT_CODES,
    LOG_ENDING,
    WAIT_FOR_CHILD,
    Submission,
    check_launch,
    flags,
    job_name,
    quote,
    train_command,
)
from durax.launch.machines import is_tpu_name, machines_to_launch

_UNUSED_KEYS = (
    "launch_project",
    "launch_zone",
    "launch_namespace",
    "launch_service_account",
    "launch_volume_claim",
)

_SCRIPT = """\
#!/bin/bash
{directives}

cd {folder} || exit 2

requeue() {{
  if ((${{SLURM_RESTART_COUNT:-0}} >= {max_restarts})); then
    echo "durax: the job has used launch_max_restarts={max_restarts}" >&2
  else
    echo "durax: the job goes back into the queue" >&2
    scontrol requeue "$SLURM_JOB_ID"
  fi
}}

# This shell is signalled only when Slurm itself ends the job, and SIGKILL follows soon.
# shellcheck disable=SC2329
on_sigterm() {{
  trap '' TERM
  ended_by_slurm=true
  if [[ $(squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format=%r) == TimeLimit ]]; then
    echo "durax: the time limit came before the run had saved" >&2
    requeue
  else
    echo "durax: Slurm has cancelled or requeued the job" >&2
  fi
}}
ended_by_slurm=false
trap on_sigterm TERM

# Slurm signals every process of a task, so a wrapper that passed SIGTERM on would repeat it.
srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none {command} &
child=$!
{wait_for_child}
{log_ending}

case $status in 0 | {final}) exit "$status" ;; esac
$ended_by_slurm || requeue
exit "$status"
"""


def prepare(config: Config) -> Submission:
    launch = config.launch
    if is_tpu_name(launch.launch_accelerator):
        problem = "give a node's GPUs and their count, such as h100-80gb-8, or nothing for CPUs"
        raise config.error(problem, "launch_accelerator")
    if launch.launch_image:
        problem = "a Slurm job runs this Python, and no image. Remove the setting"
        raise config.error(problem, "launch_image")
    check_launch(config, required=[], unused=_UNUSED_KEYS)
    nodes, gpus = machines_to_launch(config)
    name = job_name(config.run.run_name)
    options = flags(
        {
            "job-name": name,
            "clusters": launch.launch_cluster,
            "partition": launch.launch_partition,
            "time": launch.launch_time_limit,
            "nodes": nodes,
            "ntasks-per-node": gpus or 1,
            "gpus-per-node": gpus or "",
            "mem": 0,
            # Goes straight to the tasks, this long before the time limit.
            "signal": f"TERM@{launch.launch_grace_seconds}",
            "output": f"{name}-%j.log",
            "open-mode": "append",
        }
    )
    options += ["--exclusive", "--requeue" if launch.launch_max_restarts else "--no-requeue"]
    script = _SCRIPT.format(
        directives="\n".join(f"#SBATCH {option}" for option in options),
        # The nodes share this folder and this Python, so relative paths keep their meaning.
        folder=quote(os.getcwd()),
        command=train_command(f"{quote(sys.executable)} -m durax", config),
        wait_for_child=WAIT_FOR_CHILD,
        log_ending=LOG_ENDING,
        final=" | ".join(map(str, FINAL_EXIT_CODES)),
        max_restarts=launch.launch_max_restarts,
    )
    selection = shlex.join(flags({"clusters": launch.launch_cluster, "name": name}))
    next_steps = f"Its log is {name}-JOB.log. Stop it with: scancel {selection}"
    return Submission(["sbatch"], script, next_steps)
