"""The faults and checks of elastic.sh, on three nodes. The seed fixes each fault and its victim.

One job keeps to two nodes, so its losses must be bit for bit. The other has no spare, so it shrinks
and grows, and its losses must be within 1e-3.
"""

import argparse
import random
import shutil
import signal
import time
from pathlib import Path
from typing import Any

from tests.checkpoint.chaos_job import require
from tests.helpers import ROOT, losses, run_job
from tests.launch.ray_nodes import Cluster, Launch, alive, running_cluster, send

NODES = 3
GROWING = "more nodes are here"
# Each kind of fault, and the cause that its recovery has to name.
CAUSES = {
    "killed node": "node_lost",
    "two killed nodes": "node_lost",
    "node killed in a recovery": "node_lost",
    "frozen node": "node_frozen",
    "frozen worker": "node_frozen",
    "killed worker": "process_lost",
    "preempted worker": "preempted",
}
# Real text and dropout, so that all of a run's state has to be right.
SETTINGS = (
    "log_period=100000 dropout_rate=0.1 eval_interval=-1 enable_tensorboard=false "
    "checkpoint_period=2 max_num_checkpoints_to_keep=3 heartbeat_timeout_seconds=60 "
    "global_batch_size=12 callbacks=[tests.launch.ray_callbacks:Paced]"
).split()


def strike(cluster: Cluster, job: Launch, fault: str, rank: int) -> None:
    team, attempts = job.teams[-1], len(job.teams)
    victim = team[rank % len(team)]
    if fault.endswith("worker"):
        numbers = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "preempted": signal.SIGTERM}
        send(cluster.workers(victim)[:1], numbers[fault.split()[0]])
    elif fault == "frozen node":
        cluster.freeze(victim)
        job.until(lambda: victim not in job.teams[-1])
        cluster.thaw(victim)  # its worker wakes beside the next attempt
    else:
        cluster.kill(victim)
        if fault == "two killed nodes":
            cluster.kill(cluster.names[0])
        elif fault == "node killed in a recovery":
            job.until(lambda: len(job.teams) > attempts)
            cluster.kill(job.teams[-1][0])
        if len(cluster.names) < 2:  # too few for a job that may not shrink
            cluster.add()


def torment(
    cluster: Cluster, run_dir: Path, settings: list[str], faults: list[str], chance: random.Random
) -> None:
    def has_saved() -> bool:
        starts, commits = job.events("run_start"), job.events("commit")
        return bool(commits) and commits[-1]["time"] > starts[-1]["time"]

    def tell(occasion: str, event: dict[str, Any]) -> None:
        outcome = f"step {event['step']} on {event['nodes']} nodes after {event['seconds']:.1f} s"
        print(f"{run_dir.name}: {occasion}; {event['cause']}, {outcome}", flush=True)

    def meet(fault: str, rank: int) -> None:
        job.until(has_saved)
        time.sleep(chance.uniform(0, 1))
        saved, since = job.events("commit")[-1]["step"], job.log.rindex("training on")
        event = job.recovery_after(lambda: strike(cluster, job, fault, rank))
        tell(fault, event)
        # A fault that strikes while the job stops to grow may meet only a standby.
        is_named = event["cause"] == CAUSES[fault] or GROWING in job.log[since:]
        require(is_named, f"{job.log}\n{fault} was taken for {event}")
        require(event["step"] > saved, f"{job.log}\ncheckpoint {saved} was passed over")

    def replace_nodes() -> None:
        held.touch()  # or a slow machine would run out of steps
        while len(cluster.names) < NODES:
            cluster.add()

    def grow_again() -> None:
        job.until(has_saved)  # a job that is held in its first step never counts as running
        replace_nodes()
        job.until(lambda: GROWING in job.log)
        event = job.recovery_after(held.unlink)
        tell("a new node", event)
        require((event["cause"], event["nodes"]) == ("grow", NODES), f"{job.log}\nno growth")

    slow, held = Path(f"{run_dir}.slow"), Path(f"{run_dir}.held")
    slow.touch()
    with Launch(run_dir, *settings, f"run_name={run_dir.name}") as job:
        for number, fault in enumerate(faults):
            replace_nodes()
            held.unlink()
            meet(fault, rank=chance.randrange(NODES) if number else 0)
            # Later faults come faster than a job grows, so it takes new nodes in as it recovers.
            if number == 0 and len(job.teams[-1]) < len(job.teams[0]):
                grow_again()
        workers = [worker for name in cluster.names for worker in cluster.workers(name)]
        slow.unlink()
        job.finish()
    require(not alive(workers), "a worker outlived its job")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the base_output_directory")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--faults", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_intermixed_args()
    chance = random.Random(options.seed)
    faults = ["killed node", "killed node", *chance.choices(list(CAUSES), k=options.faults)]
    del faults[options.faults :]
    jobs = {
        "with-a-spare": (faults[::2], ["launch_num_nodes=2", "launch_min_nodes=2"], 0.0),
        "without-a-spare": (faults[1::2], [f"launch_num_nodes={NODES}"], 1e-3),
    }
    steps = 32 + 8 * len(faults[::2])
    text = shutil.copy(argparse.__file__, options.work / "train.txt")
    settings = [*options.settings, *SETTINGS, f"train_files={text}", f"steps={steps}"]
    run_job("train", *settings, "run_name=undisturbed", "checkpoint_period=0", cwd=ROOT)
    expected = losses(options.work / "undisturbed")

    for name, (own_faults, sizes, tolerance) in jobs.items():
        if not own_faults:
            continue
        with running_cluster(NODES) as cluster:
            arguments = [*settings, *sizes, f"ray_address={cluster.address}"]
            torment(cluster, options.work / name, arguments, own_faults, chance)
        found = losses(options.work / name)
        require(found.keys() == expected.keys(), f"{name} lacks some steps")
        gap = max(abs(found[step] - expected[step]) for step in expected)
        require(gap <= tolerance, f"{name} has other losses, by up to {gap}")
        print(f"{name}: {len(own_faults)} faults, and {steps} losses differ by {gap:.1e} at most")


if __name__ == "__main__":
    main()
