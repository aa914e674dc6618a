import os
import signal
import subprocess

import pytest

from durax.config import load_config
from tests.launch.support import (
    AWKWARD,
    installed,
    slurm_script_for,
    stand_in,
    values_received,
    wait_for,
)


def start_script(folder, srun, restarts=0, reason="None"):
    stand_in(folder, "squeue", f"echo {reason}")
    stand_in(folder, "scontrol", f'echo "$*" > {folder}/scontrol')
    env = stand_in(folder, "srun", srun) | {"SLURM_JOB_ID": "7"}
    if restarts:
        env["SLURM_RESTART_COUNT"] = str(restarts)
    command = ["bash", "-c", slurm_script_for(launch_max_restarts=3)]
    return subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def test_the_script_passes_shellcheck():
    script = slurm_script_for(**AWKWARD, launch_accelerator="h100-80gb-8").encode()
    subprocess.run([installed("shellcheck"), "-"], input=script, check=True)


def test_awkward_values_arrive_exactly(tmp_path):
    received = values_received(["bash", "-c", slurm_script_for(**AWKWARD)], tmp_path, "srun")
    assert received == load_config(**AWKWARD).values()


def test_the_job_runs_in_the_folder_that_it_was_launched_from(tmp_path, monkeypatch):
    folder = tmp_path / "it's $my folder"
    folder.mkdir()
    monkeypatch.chdir(folder)
    env = stand_in(tmp_path, "srun", "pwd")
    printed = subprocess.check_output(
        ["bash", "-c", slurm_script_for()], env=env, cwd="/", text=True
    )
    assert printed == f"{folder}\n"


def test_each_gpu_gets_a_task_and_a_signal_before_the_time_limit():
    script = slurm_script_for(
        launch_accelerator="a100-40gb-4",
        launch_num_nodes=16,
        launch_partition="gpu",
        launch_time_limit="1-00:00:00",
        launch_grace_seconds=300,
    )
    # Slurm reads directives only up to the first command.
    header = script.split("\n\n")[0].replace("#SBATCH --", "").splitlines()
    assert set(header) >= {
        "nodes=16",
        "ntasks-per-node=4",
        "gpus-per-node=4",
        "partition=gpu",
        "time=1-00:00:00",
        "signal=TERM@300",
        "requeue",
    }
    assert "#SBATCH --no-requeue" in slurm_script_for(launch_max_restarts=0)


@pytest.mark.parametrize(
    ("code", "restarts", "requeued", "why"),
    [
        (0, 0, False, "it finished"),
        (1, 0, False, "won't mend"),
        (2, 0, False, "config or input is wrong"),
        (42, 0, True, "may mend"),
        (143, 2, True, "preempted"),
        (143, 3, False, "has used launch_max_restarts=3"),
    ],
)
def test_the_job_requeues_itself_only_where_that_may_help(code, restarts, requeued, why, tmp_path):
    job = start_script(tmp_path, f"exit {code}", restarts)
    assert why in job.communicate()[1]
    assert job.returncode == code
    assert (tmp_path / "scontrol").exists() == requeued


def test_a_cancelled_job_waits_for_the_save_and_stays_cancelled(tmp_path):
    srun = f"trap 'sleep 0.2; exit 143' TERM; touch {tmp_path}/started; sleep 60 & wait"
    job = start_script(tmp_path, srun)
    wait_for((tmp_path / "started").exists)
    os.killpg(job.pid, signal.SIGTERM)
    assert "Slurm has cancelled" in job.communicate()[1]
    assert job.returncode == 143
    assert not (tmp_path / "scontrol").exists()


@pytest.mark.parametrize(("restarts", "requeued"), [(2, True), (3, False)])
def test_a_job_whose_save_runs_into_the_time_limit_is_requeued(restarts, requeued, tmp_path):
    never_saves = f"trap '' TERM; touch {tmp_path}/started; sleep 60"
    job = start_script(tmp_path, never_saves, restarts, reason="TimeLimit")
    try:
        wait_for((tmp_path / "started").exists)
        os.killpg(job.pid, signal.SIGTERM)
        assert "the time limit came" in job.stderr.readline()
        assert ("back into the queue" in job.stderr.readline()) == requeued
        if requeued:
            request = tmp_path / "scontrol"
            wait_for(lambda: request.exists() and request.read_text() == "requeue 7\n")
        assert job.poll() is None  # it asked while the run was still saving
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.communicate()
