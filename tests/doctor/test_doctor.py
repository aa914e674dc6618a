"""`durax doctor` on a healthy machine, and on ones with a planted fault."""

import json
import time

import jax
import pytest

from durax.cli.main import run_command
from durax.doctor import hardware, output, training
from durax.kernels import choice, xla_attention
from durax.parallel import accelerators
from durax.parallel.mesh import create_mesh
from durax.storage.disk import Disk
from tests.helpers import run_job, tiny_arguments, tiny_config


def run_doctor(folder, capsys, *flags, **settings):
    code = run_command(["doctor", *tiny_arguments(folder, **settings), *flags])
    return code, capsys.readouterr().out


def two_devices(folder):
    return create_mesh(tiny_config(folder), jax.devices()[:2])


def test_a_healthy_machine_passes_and_keeps_nothing(tmp_path, capsys):
    settings = {"dataset_type": "files", "jax_cache_dir": tmp_path / "cache"}
    settings |= {"ici_tensor_parallelism": 2, "peak_tflops_per_device": 1e-3}
    code, printed = run_doctor(tmp_path / "new/runs", capsys, "--json", **settings)
    report = json.loads(printed)
    assert (code, report["ok"]) == (0, True)
    assert all(check.keys() == {"name", "ok", "detail"} for check in report["checks"])
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert list(details) == [
        *("versions", "devices", "kernel: attention, blockwise", "kernel: embedding and loss"),
        *("matrix rate", "collectives: fsdp", "collectives: tensor", "storage", "step"),
    ]
    assert f"jax {jax.__version__}" in details["versions"]
    assert all(part in details["step"] for part in ("%)", "peak memory", "attention=blockwise"))
    assert list(tmp_path.iterdir()) == []


def test_a_failed_check_is_shown_and_exits_1(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "kernels", lambda *_: [])
    monkeypatch.setattr(training, "real_steps", lambda *_: [])
    (tmp_path / "file").touch()
    code, printed = run_doctor(tmp_path / "file/runs", capsys)
    (failure,) = (line for line in printed.splitlines() if not line.startswith("ok"))
    assert code == 1
    assert failure.startswith("FAIL storage") and "can't write in" in failure


def test_a_wrong_kernel_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(xla_attention, "blockwise_attention", lambda query, *_, **__: query)
    config = tiny_config(tmp_path, num_experts=4, quantization="fp8")
    checks = training.kernels(config, two_devices(tmp_path))
    assert {check.name: check.ok for check in checks} == {
        "kernel: attention, blockwise": False,
        "kernel: experts, tiled": True,
        "kernel: embedding and loss": True,
        "kernel: fp8 product": True,
    }


def test_a_kernel_that_only_needs_too_much_memory_is_no_fault_of_the_machine(tmp_path, monkeypatch):
    too_large = f"needs 99.0 GB {choice.TOO_LARGE}"
    monkeypatch.setattr(choice, "find_fault", lambda *arguments: too_large)
    check = next(training.kernels(tiny_config(tmp_path), two_devices(tmp_path)))
    assert check.ok and check.detail == f"not for this run: it {too_large}"


@pytest.mark.parametrize("fault", ["is slow", "gives wrong products"])
def test_a_slow_or_wrong_device_is_named(tmp_path, monkeypatch, fault):
    product, clock = hardware._product, [0.0]

    def with_a_bad_second_device(left, right):
        is_bad = left.device.id == 1
        clock[0] += 10 if is_bad and fault == "is slow" else 1
        return product(left, right).at[7, 9].add(is_bad and fault != "is slow")

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(hardware, "_product", with_a_bad_second_device)
    check = hardware.matrix_rates(two_devices(tmp_path))
    assert not check.ok
    assert check.detail.startswith("device 1 (process 0") and fault in check.detail
    assert "device 0" not in check.detail


def test_an_accelerator_that_jax_cannot_use_fails(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(accelerators, "is_accelerator_attached", lambda: True)
    assert not hardware.devices("auto", two_devices(tmp_path)).ok
    assert hardware.devices("cpu", two_devices(tmp_path)).ok


def test_storage_that_changes_bytes_fails_and_is_left_as_it_was(tmp_path, monkeypatch):
    (tmp_path / "a run").mkdir()
    monkeypatch.setattr(Disk, "read", lambda self, path: b"something else")
    check = output.write_and_read(str(tmp_path))
    assert not check.ok and "other bytes" in check.detail
    assert [path.name for path in tmp_path.iterdir()] == ["a run"]


@pytest.mark.slow
def test_two_processes_pass_together(tmp_path):
    outputs = run_job("doctor", *tiny_arguments(tmp_path / "runs"), "--json")
    report = json.loads(outputs[0][0].splitlines()[-1])
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["ok"] and "2 processes" in details["devices"]
    assert "over 2 devices" in details["collectives: fsdp"]
    assert list(tmp_path.iterdir()) == []
