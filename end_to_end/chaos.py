"""The faults and checks of chaos.sh. The seed fixes each fault, and the event that it follows.

Most of an attempt's cost is its start, so one attempt meets up to three faults: one that the job
has to survive, one that ends it, and one that strikes its files before the restart.
"""

import argparse
import itertools
import os
import random
import resource
import shutil
import signal
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from durax import storage
from durax.checkpoint.folder import CheckpointFolder
from durax.logging.json_lines import read_json_lines
from tests import s3
from tests.checkpoint.chaos_job import Job, require

SURVIVED = ("read outage", "damaged tokens")
ENDINGS = ("SIGKILL", "SIGTERM", "failing writes", "hang")
DAMAGE = ("flipped byte", "truncated file", "missing file")
AFTERWARDS = (*DAMAGE, "lost local folder")
EARLY_SIGNAL = "signal in start-up"
KINDS = (*SURVIVED, *ENDINGS, *AFTERWARDS, EARLY_SIGNAL)

# Real text, dropout and every kind of save, so that all a run's state has to be right.
SETTINGS = (
    "log_period=100000 dropout_rate=0.1 eval_interval=25 eval_steps=2 enable_tensorboard=false "
    "checkpoint_period=10 checkpoint_period_seconds=1 max_num_checkpoints_to_keep=3 "
    "checkpoint_backup_period=70 checkpoint_keep_best=1 local_checkpoint_period=4 "
    "heartbeat_timeout_seconds=15 callbacks=[tests.checkpoint.chaos_job:HangsWhenTold]"
).split()
SECONDS_OF_A_HANG = 8


class Run:
    """One run folder, and the command that is repeated until it ends."""

    def __init__(
        self, work: Path, base: str, name: str, processes: int, steps: int, settings: list[str]
    ) -> None:
        """`base` holds the run and its tokens. It is `work`, or a bucket."""
        self.name, self._processes, self._steps = name, processes, steps
        self._folder, self._tokens = f"{base}/{name}", f"{base}/tokens-{processes}"
        self._checkpoints = CheckpointFolder(f"{self._folder}/checkpoints")
        self._local, self._is_on_disk = work / f"{name}-local", self._checkpoints.is_on_disk
        self._arguments = [
            *settings,
            *SETTINGS,
            *(f"run_name={name}", f"steps={steps}", f"data_cache_dir={self._tokens}"),
            *(f"train_files={work}/train.txt", f"eval_files={work}/eval.txt"),
            *(f"base_output_directory={base}", f"local_checkpoint_directory={self._local}"),
        ]
        self._damaged: list[int] = []  # durable steps
        self._spoiled: set[int] = set()  # steps of either tier

    def finish(self) -> None:
        with self._start() as job:
            self._require_exit(job, [{0}] * self._processes)

    def strike(self, faults: deque[str], chance: random.Random) -> bool:
        """Make one attempt, and take from `faults` those that struck. False if the run finished."""

        def is_next(*kinds: str) -> bool:
            return bool(faults) and faults[0] in kinds

        def has_struck(moment: str) -> None:
            print(f"{self.name}: {faults.popleft()}, {moment}", flush=True)

        victim = chance.randrange(self._processes)
        if is_next(EARLY_SIGNAL):
            self._signal_early(chance)
            has_struck("every process")
            return not self._is_complete()
        upcoming = list(faults)[:3]
        limit = [f"step_timeout_seconds={SECONDS_OF_A_HANG}"] if "hang" in upcoming[:2] else []
        with self._start(*limit) as job:
            is_running = job.runs_until(lambda: "run_start" in self._last_steps())
            if is_running and is_next(*SURVIVED):
                disturb = self._hide_tokens if is_next("read outage") else self._damage_tokens
                if is_running := disturb(job, chance):
                    has_struck("survived")
            # Damage needs a good checkpoint to fall back on.
            awaited, count = ("commit", 2) if {*DAMAGE} & {*upcoming} else ("", 0)
            count += chance.randint(0, 1 if awaited else 15)
            if not (is_running and job.runs_until(lambda: self._count(awaited) >= count)):
                self._require_exit(job, [{0}] * self._processes)
                return False
            time.sleep(chance.uniform(0, 0.1))
            if not self._end(job, faults[0] if is_next(*ENDINGS) else "SIGKILL", victim, chance):
                return False
        if is_next(*ENDINGS):
            has_struck(f"process {victim}, with checkpoint {self._newest()} the newest")
        if is_next(*AFTERWARDS):
            if is_next(*DAMAGE):
                self._damage_checkpoint(faults[0], victim, chance)
            else:
                for folder in self._local.glob(f"*/process_{victim}"):
                    shutil.rmtree(folder)
            has_struck(f"process {victim}, after the attempt")
        return True

    def require_same_as(self, reference: "Run") -> None:
        name = self.name
        require(self._state() == reference._state(), f"{name} has other weights")
        pairs = enumerate(zip(self._losses(), reference._losses(), strict=True), 1)
        unequal = {step: pair for step, pair in pairs if pair[0] != pair[1]}
        require(not unequal, f"{name} has other losses, by step: {unequal}")
        noticed = [int(name.partition(".")[0]) for name in self._checkpoints.set_aside_names()]
        problem = f"{noticed} were set aside, but {self._damaged} damaged"
        require(sorted(noticed) == sorted(self._damaged), problem)
        require(".unfinished" not in str(self._checkpoints.names()), "a partial save is left")
        print(f"{name}: weights, optimizer and {self._steps} losses match", flush=True)

    def _start(self, *settings: str) -> Job:
        self._earlier_events = len(self._events())
        local = [{int(path.name) for path in self._pieces(rank)} for rank in range(self._processes)]
        whole = set.intersection(*local) | {*self._checkpoints.steps()}
        self._step_to_resume = max(whole - self._spoiled, default=0)
        return Job([*self._arguments, *settings], self._processes, self._folder, self._local)

    def _pieces(self, rank: int) -> list[Path]:
        """What this process has saved locally, and its partner's copies."""
        own, copies = f"*/process_{rank}/*", f"*/process_*/copy_{rank}/*"
        paths = sorted([*self._local.glob(own), *self._local.glob(copies)])
        return [path for path in paths if path.name.isdecimal()]

    def _require_exit(self, job: Job, expected: list[set[int]]) -> list[int]:
        codes = job.require_exit(expected)
        resumed = self._last_steps().get("run_start", self._step_to_resume)
        require(resumed >= self._step_to_resume, f"step {self._step_to_resume} was passed over")
        return codes

    def _signal_early(self, chance: random.Random) -> None:
        number = chance.choice([signal.SIGKILL, signal.SIGTERM])
        with self._start() as job:
            time.sleep(chance.uniform(0, 4))
            # Processes that have yet to join can't miss each other, so a scheduler ends them all.
            for process in job.processes:
                process.send_signal(number)
            self._require_exit(job, [{0, 42, 128 + number, -number}] * self._processes)

    def _end(self, job: Job, fault: str, victim: int, chance: random.Random) -> bool:
        """False if the run finished first."""
        process, expected = job.processes[victim], [42] * self._processes
        if fault == "hang":
            job.hang(victim)
        elif fault == "SIGTERM":
            process.terminate()
            expected = [143] * self._processes
        elif fault == "SIGKILL":
            process.kill()
            expected[victim] = -signal.SIGKILL
        elif not self._is_on_disk:
            s3.proxy().fault = lambda r: (
                "forbid" * (r.method == "PUT" and "/checkpoints/" in r.path)
            )
        elif process.poll() is None:
            limit = chance.randrange(50_000)  # the kernel refuses to grow a file past this
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        codes = self._require_exit(job, [{code, 0} for code in expected])
        if not self._is_on_disk:
            s3.proxy().reset()
        if 0 in codes or self._is_complete():
            return False
        steps = self._last_steps()
        if fault == "SIGTERM":
            require(self._newest() == steps["preemption"], f"SIGTERM didn't save: {steps}")
        if fault == "hang" and self._processes == 1:
            require(self._newest() >= steps["stall"], f"the hung job didn't save: {steps}")
        return True

    def _hide_tokens(self, job: Job, chance: random.Random) -> bool:
        """Take the store away until the job has missed it. False if the run finished first."""
        if self._is_on_disk:
            os.rename(self._tokens, away := f"{self._tokens}-away")
        else:
            s3.proxy().fault = lambda request: "throttle" * ("/tokens-" in request.path)
        was_missed = job.runs_until(lambda: "Trying again" in job.log)
        time.sleep(chance.uniform(0, 1))
        if self._is_on_disk:
            os.rename(away, self._tokens)
        else:
            s3.proxy().reset()
        return was_missed

    def _damage_tokens(self, job: Job, chance: random.Random) -> bool:
        """Wait until the job has repaired them. False if the run finished first."""
        files = storage.glob(f"{self._tokens}/shards/*/*.zarr/c.0")
        intact = storage.read(path := max(files, key=lambda file: file.size).location)
        start, size = chance.randrange(len(intact) // 2), chance.choice([2, 2000, len(intact) // 2])
        # Zeros are valid tokens, so only a checksum can tell.
        storage.write_atomically(path, intact[:start] + bytes(size) + intact[start + size :])
        was_repaired = job.runs_until(lambda: storage.read(path) == intact)
        if not was_repaired:
            storage.write_atomically(path, intact)
        return was_repaired

    def _damage_checkpoint(self, fault: str, victim: int, chance: random.Random) -> None:
        """The newest durable one, and the local ones that a restart would take before it."""
        newest = self._newest()
        later = [str(piece) for piece in self._pieces(victim) if int(piece.name) > newest]
        for folder in (self._checkpoints.path(newest), *later):
            _damage_a_file(folder, fault, random.Random(chance.random()))
            self._spoiled.add(int(os.path.basename(folder)))
        self._damaged.append(newest)

    def _events(self) -> list[dict]:
        return read_json_lines(f"{self._folder}/events.jsonl")

    def _last_steps(self) -> dict[str, int]:
        """Of each type of event in this attempt."""
        return {e["event_type"]: e["step"] for e in self._events()[self._earlier_events :]}

    def _count(self, prefix: str) -> int:
        events = self._events()[self._earlier_events :]
        return sum(event["event_type"].startswith(prefix) for event in events)

    def _newest(self) -> int:
        return max(self._checkpoints.steps(), default=0)

    def _is_complete(self) -> bool:
        return self._newest() == self._steps

    def _state(self) -> dict:
        import jax
        import orbax.checkpoint as ocp

        with storage.local_copy(self._checkpoints.path(self._steps)) as folder:
            state = ocp.PyTreeCheckpointer().restore(folder)
        return jax.tree.map(lambda array: array.tobytes(), state)

    def _losses(self) -> list[float | None]:
        lines = read_json_lines(f"{self._folder}/metrics.jsonl")
        by_step = {line["step"]: line.get("learning/loss") for line in lines}
        return [by_step.get(step) for step in range(1, self._steps + 1)]


def _damage_a_file(folder: str, fault: str, chance: random.Random) -> None:
    files = [f"{folder}/{name}" for name in sorted(storage.sizes(folder))]
    # Array data is most of the bytes, so it gets half of the hits.
    data = [path for path in files if path.split("/")[-2] == "values"]
    path = chance.choice(chance.choice([files, data]))
    content = bytearray(storage.read(path))
    offset = chance.randrange(len(content))
    content[offset] ^= chance.randrange(1, 256)
    storage.write_atomically(path, content[:offset] if fault == "truncated file" else content)
    if fault == "missing file":
        storage.remove(path)


def plan_faults(count: int, seed: int, sizes: tuple[int, ...]) -> dict[int, list[str]]:
    """Every kind equally often, in the order of `Run.strike`; by the job's number of processes."""
    chance, attempts = random.Random(seed), list[list[str]]()
    while sum(map(len, attempts)) < count:
        columns = (*SURVIVED, "", ""), ENDINGS, AFTERWARDS
        rows = zip(*(chance.sample(column, len(column)) for column in columns), strict=True)
        attempts += [[fault for fault in row if fault] for row in rows] + [[EARLY_SIGNAL]]
    turns = zip(itertools.cycle(sizes), attempts)
    dealt = [(processes, fault) for processes, attempt in turns for fault in attempt][:count]
    return {processes: [f for p, f in dealt if p == processes] for processes in sizes}


def torment(
    work: Path, base: str, processes: int, kinds: list[str], seed: int, settings: list[str]
) -> None:
    """Spend the faults on as many runs as it takes, and finish each."""
    chance, faults = random.Random(f"{seed} {processes}"), deque(kinds)
    steps = min(80 + 10 * len(faults), 400)
    reference = Run(work, base, f"undisturbed-{processes}", processes, steps, settings)
    reference.finish()
    to_go: list[int] = []  # before each run
    while faults:
        to_go.append(len(faults))
        require(to_go.count(len(faults)) <= 3, f"three runs ended before {faults[0]} struck")
        run = Run(work, base, f"{processes}-process-run-{len(to_go)}", processes, steps, settings)
        while faults and run.strike(faults, chance):
            pass
        run.finish()
        run.require_same_as(reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="an empty folder")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--faults", type=int, default=len(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minio", action="store_true")
    options = parser.parse_intermixed_args()
    # Text that every Python has, and so little that any damaged token is soon read.
    shutil.copy(argparse.__file__, options.work / "train.txt")
    shutil.copy(random.__file__, options.work / "eval.txt")
    base, sizes = (s3.new_bucket("minio"), (2,)) if options.minio else (str(options.work), (1, 2))
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(torment, options.work, base, size, faults, options.seed, options.settings)
            for size, faults in plan_faults(options.faults, options.seed, sizes).items()
        ]
        for job in jobs:
            job.result()
    print(f"{options.faults} faults, and every run ended bit for bit like an undisturbed one")


if __name__ == "__main__":
    main()
