import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from durax.config import load_config
from durax.parallel import accelerators


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """An empty environment, on a machine whose devices are the files under `tmp_path`."""
    monkeypatch.setattr(accelerators, "os", SimpleNamespace(environ={}))
    monkeypatch.setattr(accelerators, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(accelerators, "_NVIDIA_DRIVER", tmp_path / "nvidiactl")
    return accelerators.os.environ


def plug_in(folder, vendor, device):
    folder.mkdir()
    (folder / "vendor").write_text(f"{vendor}\n")
    (folder / "device").write_text(f"{device}\n")


def test_a_machine_without_accelerators_gets_no_flags(environment, tmp_path):
    plug_in(tmp_path / "network", "0x1ae0", "0x0042")
    plug_in(tmp_path / "other", "0x8086", "0x0063")
    accelerators.apply_compiler_flags(load_config())
    assert environment == {}


def test_a_tpu_gets_its_generations_flags_and_keeps_the_users(environment, tmp_path):
    plug_in(tmp_path / "chip", "0x1ae0", "0x006f")
    own = "--xla_tpu_scoped_vmem_limit_kib=1024 --noxla_enable_async_all_gather"
    environment["LIBTPU_INIT_ARGS"] = own
    for _ in range(2):
        accelerators.apply_compiler_flags(load_config())
    flags = environment["LIBTPU_INIT_ARGS"]
    assert flags.startswith(own)
    assert flags.count("vmem_limit") == flags.count("xla_enable_async_all_gather") == 1
    assert len(flags.split()) == len(accelerators.TPUS["v6e"].flags)


@pytest.mark.parametrize(
    ("settings", "offloads"),
    [
        ({}, False),
        ({"remat_policy": "custom", "decoder_layer_input": "offload"}, True),
        ({"phases": [{"name": "long", "steps": 9, "remat_policy": "minimal_offloaded"}]}, True),
    ],
)
def test_v6e_gets_flags_for_offloading_if_the_run_does(environment, tmp_path, settings, offloads):
    plug_in(tmp_path / "chip", "0x1ae0", "0x006f")
    accelerators.apply_compiler_flags(load_config(**settings))
    assert "all_reduce_scatter_layout" in environment["LIBTPU_INIT_ARGS"]
    assert ("host_transfer_overlap_limit" in environment["LIBTPU_INIT_ARGS"]) == offloads


def test_a_gpu_gets_flags_unless_they_come_from_a_file(environment, tmp_path):
    (tmp_path / "nvidiactl").touch()
    accelerators.apply_compiler_flags(load_config(hardware="cpu"))
    assert environment == {}
    accelerators.apply_compiler_flags(load_config())
    assert environment["XLA_FLAGS"].split() == list(accelerators.GPU_FLAGS)
    assert accelerators.gpu_memory_fraction() == float(environment["XLA_CLIENT_MEM_FRACTION"])

    own = {"XLA_FLAGS": "/etc/xla.flags", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}
    environment.clear()
    environment.update(own)
    accelerators.apply_compiler_flags(load_config())
    assert environment == own
    assert accelerators.gpu_memory_fraction() == 0.5


def test_this_xla_knows_every_gpu_flag():
    # One that it doesn't know aborts the process.
    flags = {"XLA_FLAGS": " ".join(accelerators.GPU_FLAGS), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", "import jax; jax.devices()"]
    assert subprocess.run(command, env=os.environ | flags).returncode == 0


@pytest.mark.parametrize(
    ("kind", "dtype", "tflops"),
    [
        ("TPU v5 lite", "float32", 197),
        ("TPU v5", "float16", 459),
        ("NVIDIA H100 80GB HBM3", "float16", 989),
        ("NVIDIA H100 PCIe", "float32", 378),
        ("TPU7x", "float16", 1153.5),
        ("NVIDIA B300 SXM6 AC", "float16", 2250),
        ("NVIDIA GB300", "float16", 2500),
        ("NVIDIA L40", "float16", None),
        ("cpu", "float32", None),
    ],
)
def test_peaks(kind, dtype, tflops):
    assert accelerators.peak_tflops(SimpleNamespace(device_kind=kind), dtype) == tflops


def test_memory_is_the_allocators_or_else_the_tables(environment):
    kind = "NVIDIA A100-SXM4-80GB"
    attached = SimpleNamespace(device_kind=kind, memory_stats=lambda: {"bytes_limit": 123})
    assert accelerators.memory_bytes(attached) == 123
    assert accelerators.memory_bytes(SimpleNamespace(device_kind=kind)) == int(0.9 * 79 * 2**30)
    assert accelerators.memory_bytes(SimpleNamespace(device_kind="NVIDIA L40")) is None
