"""`durax launch ray`, on real clusters on loopback. end_to_end/elastic.sh has the spare node."""

import contextlib
import ipaddress
import re
import shlex
import shutil
import signal
import sys
import time

import pytest

from durax.config import load_config_from_arguments
from tests.helpers import ROOT, free_port, losses, run_job, tiny_arguments, tiny_config
from tests.logging import webhook as webhooks
from tests.trainers import saved_steps

pytest.importorskip("ray")
from tests.launch.ray_nodes import Launch, alive, family, kept_home, running_cluster

CALLBACKS = "[tests.launch.ray_callbacks:Paced,tests.launch.ray_callbacks:Strikes]"
long = pytest.mark.long
webhook = webhooks.webhook


def launch(folder, cluster=None, fault="none none", cwd=ROOT, **settings):
    settings = {
        "callbacks": CALLBACKS,
        "ray_address": cluster.address if cluster else "",
    } | settings
    arguments = tiny_arguments(folder, **settings)
    return Launch(folder / "default", *arguments, env={"DURAX_TEST_FAULT": fault}, cwd=cwd)


@contextlib.contextmanager
def slowly(folder):
    (folder / "default.slow").touch()
    yield
    (folder / "default.slow").unlink()


def undisturbed(folder, processes, **settings):
    arguments = tiny_arguments(folder, run_name="undisturbed", **settings)
    run_job("train", *arguments, codes=[0] * processes)
    return losses(folder / "undisturbed")


def assert_gone_soon(processes):
    assert processes
    deadline = time.monotonic() + 120
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive(processes)


@pytest.fixture(autouse=True)
def one_device_a_node(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


def test_a_dry_run_needs_no_cluster_and_shows_the_sizes_that_divide(tmp_path, durax_says):
    settings = {"launch_num_nodes": 8, "launch_min_nodes": 3, "ici_tensor_parallelism": 2}
    settings["ray_address"] = f"127.0.0.1:{free_port()}"
    text = durax_says("launch", "ray", *tiny_arguments(tmp_path, **settings), "--dry-run")
    assert "8 or 6 or 4." in text
    command = shlex.split(text.replace("\\\n", ""), comments=True)
    assert command[:2] == ["durax", "train"]
    assert load_config_from_arguments(command[2:]) == tiny_config(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"launch_min_nodes": 3, "launch_num_nodes": 2}, "launch_min_nodes=3"),
        ({"launch_num_nodes": 3}, "doesn't divide among 3"),
        ({"launch_num_nodes": 2, "skip_jax_distributed_system": True}, "would train alone"),
    ],
)
def test_a_job_that_cannot_work_is_refused(tmp_path, durax_says, settings, problem):
    arguments = tiny_arguments(tmp_path, **settings)
    assert problem in durax_says("launch", "ray", *arguments, "--dry-run", code=2)


def test_a_dead_address_and_a_missing_ray_are_named(tmp_path, durax_says, monkeypatch):
    arguments = "launch", "ray", *tiny_arguments(tmp_path, ray_address=f"127.0.0.1:{free_port()}")
    assert "nothing answers there" in durax_says(*arguments, code=2)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert ".[ray]" in durax_says(*arguments, code=2)


@pytest.mark.slow
def test_a_local_cluster_keeps_to_loopback_and_a_signal_saves_and_ends_all_of_it(tmp_path):
    with kept_home(), slowly(tmp_path), launch(tmp_path, steps=500, hardware="cpu") as job:
        job.until(lambda: (job.run_dir / "metrics.jsonl").exists())
        processes = family(job.process.pid)
        assert not [each for each in processes if "dashboard.py" in " ".join(each.cmdline())]
        sockets = [socket for process in processes for socket in process.net_connections("tcp")]
        addresses = {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets}
        assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses)
        job.process.send_signal(signal.SIGINT)
        job.finish(130)
    assert saved_steps(job.run_dir)[-1] == max(losses(job.run_dir)) < 500
    assert len(job.teams) == 1 and "Traceback" not in job.log
    assert_gone_soon(processes)


@long
def test_a_job_starts_short_grows_shrinks_and_grows_again_on_the_full_batch(tmp_path):
    settings = {"steps": 300, "global_batch_size": None, "per_device_batch_size": 4}
    with (
        running_cluster(nodes=2) as cluster,
        launch(tmp_path, cluster, launch_num_nodes=3, checkpoint_period=4, **settings) as job,
    ):
        with slowly(tmp_path):
            job.until(lambda: job.events("commit"))
            job.recovery_after(cluster.add)
            job.recovery_after(lambda: cluster.kill(job.teams[-1][0]))
            job.recovery_after(cluster.add)
        job.finish()
    recoveries = job.events("recovery")
    assert [(e["cause"], e["nodes"]) for e in recoveries] == [
        ("grow", 3),
        ("node_lost", 2),
        ("grow", 3),
    ]
    assert [event["devices"] for event in job.events("run_start")] == [2, 3, 2, 3]
    stops = [e["step"] for e in job.events("run_end") if e["reason"] == "stop_requested"]
    assert [step + 1 for step in stops] == [event["step"] for event in recoveries[::2]]
    assert losses(job.run_dir) == pytest.approx(undisturbed(tmp_path, 3, **settings), abs=1e-3)


@long
def test_a_spare_goes_on_from_the_local_step_of_a_lost_disk_and_the_owner_hears(
    tmp_path, monkeypatch, webhook
):
    monkeypatch.setenv("DURAX_TEST_DISKS", str(tmp_path / "disks"))
    settings = {
        "callbacks": "[tests.launch.ray_callbacks:Paced,tests.launch.ray_callbacks:OwnDisk]",
        "local_checkpoint_directory": "/proc/self/cwd/local",
        "local_checkpoint_period": 2,
        "launch_num_nodes": 2,
        "steps": 40,
    }
    with running_cluster(nodes=3) as cluster, launch(tmp_path, cluster, **settings) as job:
        with slowly(tmp_path):
            copied = job.until(lambda: job.events("local_copy")[1:])[-1]["step"]
            cluster.kill(victim := job.teams[0][0])
            shutil.rmtree(tmp_path / "disks" / victim)
        job.finish()
    assert [len(team) for team in job.teams] == [2, 2] and victim not in job.teams[1]
    [restore] = job.events("restore")
    assert restore["local"] and restore["step"] >= copied
    assert [event["step"] for event in job.events("commit")] == [40]
    assert losses(job.run_dir) == undisturbed(tmp_path, 2, steps=40)
    assert {"Durax: default has recovered", "Durax: default has finished"} <= {*webhook.titles()}


@long
def test_no_worker_outlives_the_driver_or_the_head_and_the_same_command_resumes(tmp_path):
    settings = {"steps": 200, "launch_num_nodes": 2, "checkpoint_period": 2}

    def every_worker(job):
        job.until(lambda: len(job.events("run_start")) == attempt and job.events("commit"))
        job.until(lambda: sum(len(cluster.workers(name)) for name in cluster.names) == 5)
        return [worker for name in cluster.names for worker in cluster.workers(name)]

    with slowly(tmp_path), running_cluster(nodes=3) as cluster:
        with launch(tmp_path, cluster, **settings) as job:
            attempt = 1
            workers = every_worker(job)
            workers[0].suspend()  # so that it can't end by itself
        assert_gone_soon(workers)
        with launch(tmp_path, cluster, **settings) as job:
            attempt = 2
            workers = every_worker(job)
            cluster.kill("head")
            job.finish(42)
        assert_gone_soon(workers)
    with running_cluster(nodes=2) as cluster, launch(tmp_path, cluster, **settings) as job:
        job.finish()
    assert all(event["step"] > 0 for event in job.events("run_start")[1:])
    assert losses(job.run_dir) == undisturbed(tmp_path, 2, steps=200)


@pytest.fixture
def two_nodes():
    with running_cluster(nodes=2) as cluster:
        yield cluster


@long
@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"callbacks": "[tests.launch.ray_callbacks:Absent]"}, 2, "could not import"),
        ({"learning_rate": 1e30, "rollback_on_divergence": False}, 1, "diverged"),
        ({"fault": "node-2 bug"}, 1, "RuntimeError: a bug"),
        ({"fault": "node-2 stop"}, 0, "Stopped on request"),
    ],
    ids=["bad input", "divergence", "a bug", "a request"],
)
def test_what_a_restart_would_not_fix_ends_the_job(tmp_path, two_nodes, settings, code, message):
    with launch(tmp_path, two_nodes, steps=60, launch_num_nodes=2, **settings) as job:
        job.finish(code)
    assert message in job.log and len(job.teams) == 1


@long
@pytest.mark.parametrize(("kind", "attempts"), [("device", 2), ("replay", 2), ("crash", 4)])
def test_a_bad_node_is_left_out(tmp_path, two_nodes, kind, attempts):
    settings = {"steps": 12, "launch_num_nodes": 2, "replay_check_period": 2}
    with launch(tmp_path, two_nodes, f"node-2 {kind}", **settings) as job:
        job.finish()
    assert [len(team) for team in job.teams] == [2] * (attempts - 1) + [1]
    assert job.teams[-1] == ["node-1"] and len(losses(job.run_dir)) == 12
    cause = "process_lost" if kind == "crash" else "device_fault"
    assert {event["cause"] for event in job.events("recovery")} == {cause}


@long
def test_restarts_are_limited_only_while_they_bring_no_checkpoint(tmp_path, two_nodes):
    settings = {"fault": "any crash", "steps": 8, "launch_max_restarts": 1}
    with launch(tmp_path, two_nodes, **settings) as job:
        job.finish(42)
    assert len(job.teams) == 2 and "launch_max_restarts=1" in job.events("run_end")[-1]["error"]
    settings |= {"checkpoint_period": 1, "async_checkpointing": False}
    with launch(tmp_path, two_nodes, **settings) as job:
        job.finish()
    assert len(job.teams) > 2


@long
@pytest.mark.parametrize(
    ("limit", "attempts"), [({"launch_min_nodes": 2}, 1), ({"fault": "any memory"}, 2)]
)
def test_with_too_few_nodes_a_job_waits_and_at_last_gives_up(tmp_path, limit, attempts):
    settings = {"launch_num_nodes": 2, "step_timeout_seconds": 60, **limit}
    with (
        slowly(tmp_path),
        running_cluster(nodes=2) as cluster,
        launch(tmp_path, cluster, steps=500, **settings) as job,
    ):
        job.until(lambda: (job.run_dir / "metrics.jsonl").exists())
        cluster.kill("node-1")
        job.finish(42)
    assert len(job.teams) == attempts
    assert "the job needs 2, and has 1" in job.events("stall")[-1]["waiting_for"]
    assert "step_timeout_seconds=60" in job.events("run_end")[-1]["error"]


@long
def test_a_new_node_gets_the_users_code_and_the_cache_but_must_see_the_run(tmp_path):
    (tmp_path / "mine.py").write_text("from pacing import Paced")
    (tmp_path / "pacing.py").write_text((ROOT / "tests/launch/ray_callbacks.py").read_text())
    arguments = [word for word in tiny_arguments(tmp_path, steps=300) if "jax_cache" not in word]
    with running_cluster(nodes=1) as cluster:
        arguments += ["callbacks=[mine:Paced]", f"ray_address={cluster.address}"]
        logged = {"JAX_LOG_COMPILES": "1"}
        with Launch(tmp_path / "default", *arguments, cwd=tmp_path, env=logged) as job:
            with slowly(tmp_path):
                job.until(lambda: (job.run_dir / "metrics.jsonl").exists())
                job.until(lambda: len(cluster.workers("node-1")) == 2)
                mark = (job.run_dir / ".shared").rename(tmp_path / "mark")
                cluster.add()
                job.until(lambda: "node node-2 can't run this job" in job.log)
                mark.rename(job.run_dir / ".shared")
                (tmp_path / "pacing.py").write_text("raise SystemExit(2)")
                cluster.add()
                job.recovery_after(lambda: cluster.kill("node-1"))
            job.finish()
    assert job.teams == [["node-1"], ["node-3"]] and "base_output_directory=" in job.log
    assert job.log.count("cache hit for 'jit__update'") == 1
    assert list(tmp_path.glob("jax_cache/jit__update*"))


@long
def test_only_nodes_with_the_gpus_train(tmp_path):
    """Ray is only told of these GPUs, so JAX trains on the CPU."""
    with running_cluster(nodes=1) as cluster:
        for gpus in 1, 2, 2:
            cluster.add(num_gpus=gpus)
        with launch(tmp_path, cluster, launch_num_nodes=2) as job:
            job.finish()
    workers = re.findall(r"^worker (\S+) \d - (\S+)", job.log, re.MULTILINE)
    assert sorted(workers) == [("node-3", "0,1"), ("node-4", "0,1")]


@long
def test_a_tpu_slice_trains_whole_or_not_at_all(tmp_path):
    """Ray is only told of these TPUs. With all four variables, it asks no metadata host."""
    settings = {"launch_accelerator": "v5e-8", "launch_num_slices": 2, "global_batch_size": 16}
    with running_cluster(nodes=0) as cluster:
        for name, host in ("a", 1), ("b", 0), ("a", 0), ("b", 1):
            variables = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_TOPOLOGY": "2x4"}
            cluster.add(
                variables | {"TPU_NAME": name, "TPU_WORKER_ID": str(host)}, resources={"TPU": 4}
            )
        with launch(tmp_path, cluster, steps=200, checkpoint_period=2, **settings) as job:
            with slowly(tmp_path):
                job.until(lambda: job.events("commit"))
                job.recovery_after(lambda: cluster.kill("node-4"))
            job.finish()
    workers = re.findall(r"^worker node-(\d) (\d) (\S)", job.log, re.MULTILINE)
    hosts = {"a": "31", "b": "24"}
    in_order = "".join(hosts[name] for name in job.teams[0])
    assert sorted(workers[:4], key=lambda w: w[1]) == list(
        zip(in_order, "0123", "0011", strict=True)
    )
    assert job.teams[1:] == [["a"]] and sorted(workers[4:]) == [("1", "1", "-"), ("3", "0", "-")]
