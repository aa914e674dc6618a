import re
import shlex

import pytest

from durax.cli.main import run_command
from durax.launch.job import job_name
from tests.helpers import ROOT
from tests.launch.support import CLUSTER, stand_in

GPUS = {"launch_accelerator": "h100-80gb-8"}
LOCAL_TIER = {"local_checkpoint_directory": "/local", "local_checkpoint_period": 5}
SUBMITTERS = {"xpk": "xpk", "jobset": "kubectl", "slurm": "sbatch", "skypilot": "sky"}


def arguments(launcher, *options, **overrides):
    settings = CLUSTER | (GPUS | {"launch_image": ""} if launcher == "slurm" else {}) | overrides
    return ["launch", launcher, "base.yml", *(f"{k}={v}" for k, v in settings.items()), *options]


@pytest.mark.parametrize("launcher", SUBMITTERS)
def test_a_dry_run_prints_what_a_real_one_submits(launcher, tmp_path, monkeypatch, capsys):
    record = tmp_path / "submitted"
    readers = {"xpk": 'printf "%s\\0" xpk "$@"', "skypilot": 'cat "${@: -1}"'}
    reader = readers.get(launcher, "cat")
    env = stand_in(tmp_path, SUBMITTERS[launcher], f"{reader} > {record}")
    monkeypatch.setenv("PATH", env["PATH"])
    assert run_command(arguments(launcher, "--dry-run", prompt="a 'b'")) == 0
    printed = capsys.readouterr().out
    assert not record.exists()
    assert run_command(arguments(launcher, prompt="a 'b'")) == 0
    if launcher == "xpk":
        assert record.read_text().split("\0")[:-1] == shlex.split(printed)
    else:
        assert record.read_text() == printed


@pytest.mark.parametrize("launcher", SUBMITTERS)
def test_a_missing_or_failing_submitter_is_named(launcher, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert run_command(arguments(launcher)) == 2
    assert f"`{SUBMITTERS[launcher]}` is not on PATH" in capsys.readouterr().err
    stand_in(tmp_path, SUBMITTERS[launcher], "exit 7")
    assert run_command(arguments(launcher)) == 1
    assert f"{SUBMITTERS[launcher]} exited with code 7" in capsys.readouterr().err


@pytest.mark.parametrize("launcher", ["xpk", "jobset", "skypilot"])
@pytest.mark.parametrize(
    "settings",
    [
        {"base_output_directory": "runs"},
        {"base_output_directory": "/tmp/runs"},
        {"base_output_directory": "/mnt/shared2/runs", "launch_volume_claim": "c:/mnt/shared"},
        {"base_output_directory": "/mnt/shared/../runs", "launch_volume_claim": "c:/mnt/shared"},
        {"base_output_directory": "gs:///runs"},  # from an unset $BUCKET
        {"data_cache_dir": "~/tokens"},
    ],
)
def test_a_folder_on_the_pods_own_disk_is_refused(launcher, settings, capsys):
    assert run_command(arguments(launcher, "--dry-run", **settings)) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert re.search(f"{next(iter(settings))}=.*pod's own disk.*gs://", printed.err)


@pytest.mark.parametrize(
    ("launcher", "settings", "message"),
    [
        ("xpk", {"launch_cluster": "", "launch_image": ""}, "needs launch_cluster, launch_image"),
        ("jobset", {"launch_accelerator": ""}, "needs launch_accelerator"),
        ("jobset", {"launch_accelerator": "v5litepod-200"}, "v5litepod-128 and v5litepod-256"),
        ("jobset", {"launch_accelerator": "h100"}, "h100-80gb-8"),
        ("jobset", {"launch_num_nodes": 2}, "Count slices with launch_num_slices"),
        ("jobset", {"launch_accelerator": "v6e-4", "launch_num_slices": 2}, "larger slice"),
        ("jobset", {"hardware": "gpu"}, "hardware=gpu"),
        ("jobset", {"launch_volume_claim": "claim"}, "claim:/mount/path"),
        ("xpk", GPUS | {"launch_num_slices": 2}, "launch_num_nodes"),
        ("xpk", GPUS | {"hardware": "tpu"}, "hardware=tpu"),
        ("xpk", {"launch_accelerator": "v5e-4"}, "XPK doesn't offer"),
        ("xpk", LOCAL_TIER | {"local_checkpoint_directory": "a: b"}, "plain absolute path"),
        ("xpk", GPUS | LOCAL_TIER, "XPK mounts no folder of a GPU node"),
        ("jobset", {"launch_accelerator": "h100-80gb-4"}, "GKE has no such node"),
        (
            "slurm",
            {
                "launch_image": "no.sif",
                "launch_check_storage": True,
                "base_output_directory": "runs",
            },
            "no such file",
        ),
        ("slurm", {"launch_image": "a.sif", "base_output_directory": "a,b"}, "can't mount"),
        ("slurm", {"launch_min_nodes": 2}, "more than the job has"),
        ("slurm", {"hardware": "gpu", "launch_accelerator": ""}, "would get no GPUs"),
        ("slurm", {"hardware": "tpu"}, "hardware=tpu"),
        ("xpk", {"launch_queue": "research"}, "XPK has one queue"),
        ("jobset", {"launch_queue": "a: b"}, "launch_queue="),
        ("skypilot", {"launch_num_slices": 2}, "SkyPilot rents one slice"),
        ("skypilot", {"launch_accelerator": "tpu7x-8"}, "SkyPilot rents one slice"),
        ("skypilot", {"launch_accelerator": "v5p-4x4x16"}, "SkyPilot rents one slice"),
        ("slurm", {"launch_accelerator": "tpu7x-8"}, "h100-80gb-8"),
        ("xpk", {"launch_cluster": "a;b"}, "launch_cluster=a;b"),
        ("xpk", {"launch_image": "image\nprivileged: true"}, "launch_image="),
        ("xpk", {"learning_rat": 1}, "did you mean `learning_rate`"),
        ("slurm", {"launch_accelerator": "v5litepod-16"}, "h100-80gb-8"),
        ("slurm", {"launch_num_slices": 2}, "launch_num_nodes"),
        ("slurm", {"launch_partition": "a\ntouch x"}, "launch_partition="),
        ("slurm", {"launch_time_limit": "2 days"}, "hours:minutes:seconds"),
    ],
)
def test_a_mistake_is_refused_before_submitting(launcher, settings, message, capsys):
    assert run_command(arguments(launcher, "--dry-run", **settings)) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert message in printed.err


@pytest.mark.parametrize(
    ("launcher", "settings", "warning"),
    [
        ("jobset", {"train_files": "gs://b/a,0.5;data/b,0.5"}, "train_files names local files"),
        ("jobset", {"train_files": "a,0.5;b,0.5", "dataset_path": "gs://b"}, None),
        ("xpk", {"phases": "[{name: a, steps: 1, train_files: a}]"}, "train_files names local"),
        ("jobset", {"tokenizer_path": __file__}, "tokenizer_path names local files"),
        ("jobset", {"tokenizer_path": "org/model"}, None),
        ("xpk", {"launch_service_account": "me"}, "this launcher: launch_service_account"),
        ("jobset", GPUS | LOCAL_TIER, None),
        ("jobset", {"launch_spare_nodes": 1}, "this launcher: launch_spare_nodes"),
        ("slurm", {}, "this launcher: launch_project, launch_zone"),
    ],
)
def test_settings_that_may_not_work_get_a_warning(launcher, settings, warning, caplog):
    assert run_command(arguments(launcher, "--dry-run", **settings)) == 0
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("launcher", SUBMITTERS)
@pytest.mark.parametrize(("password", "code"), [("${DB_PASSWORD}", 0), ("made-up", 2)])
def test_no_password_reaches_a_job(launcher, password, code, monkeypatch, capsys):
    monkeypatch.setenv("DB_PASSWORD", "made-up")
    uri = f"postgresql://me:{password}@127.0.0.1:9/mlflow"
    assert run_command(arguments(launcher, "--dry-run", registry_uri=uri)) == code
    printed = capsys.readouterr()
    assert "made-up" not in printed.out + printed.err
    assert "DB_PASSWORD" in printed.out if code == 0 else "registry_uri" in printed.err


def test_any_run_name_gives_its_own_valid_job_name():
    runs = ["demo", "Demo", "my_run", "my-run", "7b", "日本", "中国", "a" * 41, "a" * 42, "a-"]
    names = [job_name(run) for run in runs]
    assert names[0] == "demo"
    assert len(set(names)) == len(runs)
    assert all(re.fullmatch("[a-z]([-a-z0-9]{0,38}[a-z0-9])?", name) for name in names)


@pytest.mark.parametrize("launcher", SUBMITTERS)
def test_no_secret_is_written_into_a_job(launcher, monkeypatch, capsys, caplog):
    monkeypatch.setenv("DURAX_ALERTS", "json://127.0.0.1:9/made-up")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    assert run_command(arguments(launcher, "--dry-run", train_files="s3://lab/web")) == 0
    assert "made-up" not in "".join([*capsys.readouterr(), caplog.text])
    assert ("isn't sent" in caplog.text) == (launcher in ("xpk", "jobset"))


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("end_to_end/?pu/*.yml")), ids=lambda p: p.stem)
def test_each_recipe_launches_without_a_warning(recipe, capsys, caplog):
    cluster = ["base_output_directory=gs://b/runs", "launch_cluster=pods", "launch_image=durax:1"]
    for launcher in SUBMITTERS if recipe.parent.name == "gpu" else ("xpk", "jobset"):
        settings = ["launch_check_storage=false", *([] if launcher == "slurm" else cluster)]
        assert run_command(["launch", launcher, str(recipe), *settings, "--dry-run"]) == 0
        assert "model_name=" in capsys.readouterr().out
    assert not caplog.text
