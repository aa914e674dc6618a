import subprocess

import pytest

from tests.launch.support import (
    AWKWARD,
    CLUSTER,
    container_of,
    gke_config,
    installed,
    job_of,
    jobset_for,
    launch,
    pod_of,
    stand_in,
    values_received,
    wait_for,
)


def container_command(**overrides):
    return container_of(jobset_for(**overrides))["command"]


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_awkward_values_arrive_exactly(locale, tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", locale)
    command = container_command(**AWKWARD)
    assert "$(" not in command[-1] and "$$" not in command[-1]  # Kubernetes would rewrite these
    assert values_received(command, tmp_path) == gke_config(**AWKWARD).values()


def test_the_container_script_passes_shellcheck():
    script = container_command(**AWKWARD)[-1].encode()
    subprocess.run([installed("shellcheck"), "--shell=bash", "-"], input=script, check=True)


@pytest.mark.parametrize(
    ("ending", "code", "why"),
    [
        ("exit 0", 0, "it finished"),
        ("exit 2", 2, "config or input is wrong"),
        ("exit 42", 42, "a restart may mend"),
        ("kill -KILL $$", 137, "out of memory"),
        ("exec no-such-program", 127, "not installed"),
    ],
)
def test_the_container_ends_with_the_runs_code_and_says_why(ending, code, why, tmp_path):
    env = stand_in(tmp_path, "durax", ending)
    result = subprocess.run(container_command(), env=env, capture_output=True, text=True)
    assert result.returncode == code
    assert f"exit code {code}" in result.stderr and why in result.stderr


def test_sigterm_reaches_the_run_once_and_the_container_waits_for_its_save(tmp_path):
    run = """
        trap 'echo TERM >> signals' TERM
        touch started
        until [[ -e saved ]]; do sleep 0.05; done
        sleep 0.2
        exit 99
    """
    env = stand_in(tmp_path, "durax", run)
    with subprocess.Popen(container_command(), env=env, cwd=tmp_path) as container:
        try:
            wait_for((tmp_path / "started").exists)
            container.terminate()
            wait_for((tmp_path / "signals").exists)
            container.terminate()
        finally:
            (tmp_path / "saved").touch()
    assert container.returncode == 99
    assert (tmp_path / "signals").read_text() == "TERM\n"


def test_each_tpu_slice_is_a_job_on_a_node_pool_of_its_own():
    settings = {"launch_num_slices": 2, "launch_max_restarts": 3, "launch_grace_seconds": 45}
    manifest = jobset_for(launch_accelerator="v5e-256", **settings)
    assert manifest["spec"]["replicatedJobs"][0]["replicas"] == 2
    assert manifest["spec"]["failurePolicy"]["maxRestarts"] == 3
    assert manifest["metadata"]["annotations"] == {
        "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
    }
    assert job_of(manifest)["completions"] == job_of(manifest)["parallelism"] == 64
    assert pod_of(manifest)["terminationGracePeriodSeconds"] == 45
    assert container_of(manifest)["imagePullPolicy"] == "Always"


def test_gpu_nodes_meet_at_the_first_pod():
    manifest = jobset_for(launch_accelerator="h100-80gb-8", launch_num_nodes=4)
    env = {entry["name"]: entry.get("value") for entry in container_of(manifest)["env"]}
    job = manifest["spec"]["replicatedJobs"][0]["name"]
    assert env["JAX_COORDINATOR_ADDRESS"] == f"demo-{job}-0-0.demo"
    assert int(env["NNODES"]) == job_of(manifest)["completions"] == 4
    assert pod_of(manifest)["nodeSelector"] == {
        "cloud.google.com/gke-accelerator": "nvidia-h100-80gb"
    }


def test_a_shared_volume_may_hold_the_run():
    settings = {"launch_volume_claim": "nfs:/mnt/nfs/", "base_output_directory": "/mnt/nfs"}
    manifest = jobset_for(**settings)
    mounts = {each["mountPath"]: each["name"] for each in container_of(manifest)["volumeMounts"]}
    volumes = {each["name"]: each for each in pod_of(manifest)["volumes"]}
    assert volumes[mounts["/mnt/nfs"]]["persistentVolumeClaim"] == {"claimName": "nfs"}
    assert job_of(manifest)["template"]["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert "metadata" not in job_of(jobset_for())["template"]


def test_a_job_can_wait_in_a_kueue_queue():
    labels = jobset_for(launch_queue="research")["metadata"]["labels"]
    assert labels == {"kueue.x-k8s.io/queue-name": "research"}


@pytest.mark.parametrize(("given", "seconds"), [(300, 7 * 24 * 3600), (900, 900)])
def test_the_first_pods_wait_for_the_rest_to_get_nodes(given, seconds, tmp_path):
    received = values_received(
        container_command(jax_distributed_initialization_timeout=given), tmp_path
    )
    assert received["jax_distributed_initialization_timeout"] == seconds


def test_grace_blackwell_pods_may_run_on_arm_nodes():
    pod = pod_of(jobset_for(launch_accelerator="gb200-4", launch_num_nodes=18))
    assert pod["nodeSelector"] == {"cloud.google.com/gke-accelerator": "nvidia-gb200"}
    assert {"key": "kubernetes.io/arch", "operator": "Exists"} in pod["tolerations"]


def test_local_checkpoints_go_to_a_folder_that_outlives_the_pod():
    settings = {"local_checkpoint_directory": "/local/", "local_checkpoint_period": 5}
    manifest = jobset_for(**settings, launch_local_path="/mnt/ssd")
    mounts = {each["mountPath"]: each["name"] for each in container_of(manifest)["volumeMounts"]}
    volumes = {each["name"]: each for each in pod_of(manifest)["volumes"]}
    assert volumes[mounts["/local"]]["hostPath"]["path"] == "/mnt/ssd/demo"


_TWO_NODES = {"launch_accelerator": "h100-80gb-8", "launch_num_nodes": 2}


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"ici_fsdp_parallelism": 32}, "multiply to 32, which doesn't match the run's 16 devices"),
        ({"dcn_data_parallelism": 2}, "multiply to 2, which doesn't match the run's 1 slice"),
        ({"global_batch_size": 16, "launch_num_slices": 2}, "16 rows doesn't divide among 32"),
        ({"ici_expert_parallelism": -1}, "1 doesn't divide into 16 pieces"),
        ({"ici_fsdp_parallelism": 16, **_TWO_NODES}, "the run's 8 devices"),
        ({"ici_expert_parallelism": -1, "load_parameters_path": "gs://bucket/experts"}, None),
        ({"global_batch_size": 16, "dcn_fsdp_parallelism": 2, **_TWO_NODES}, None),
        ({"global_batch_size": 32, "launch_num_slices": 2}, None),
        ({"phases": [{"name": "end", "steps": 1, "global_batch_size": 8}]}, "in phase `end`"),
        ({"ici_fsdp_parallelism": 16, "launch_accelerator": "tpu7x-16"}, None),
        ({"ici_fsdp_parallelism": 8, "launch_accelerator": "gb300-4", "launch_num_nodes": 2}, None),
        (
            {"global_batch_size": 100, "launch_accelerator": "gb200-4", "launch_num_nodes": 8},
            "among 32",
        ),
    ],
)
def test_a_mesh_or_batch_that_the_machines_cannot_divide_is_refused(settings, problem, capsys):
    launch("jobset", "--dry-run", **CLUSTER | settings, code=2 if problem else 0)
    assert (problem or "") in capsys.readouterr().err
