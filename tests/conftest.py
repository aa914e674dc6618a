import importlib.metadata
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

pytest_plugins = ["tests.gcs", "tests.s3", "tests.buckets"]


def quick_compiler_flags():
    """Tiny models take longer to compile than to run. These flags more than halve the sum."""
    if importlib.util.find_spec("jax_plugins") or importlib.util.find_spec("libtpu"):
        return []  # an accelerator's kernels are tested as users get them
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
    ]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")  # a later XLA aborts on this name
    return flags


# Set before JAX loads. The first device is the reference; the rest make meshes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# Workers and the processes they start share a GPU, of which JAX would reserve three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# `XLA_FLAGS= pytest` compiles as a real run does.
os.environ.setdefault("XLA_FLAGS", " ".join(quick_compiler_flags()))
# One compile cache for every test, and for the processes that they start.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/durax-test-cache-{os.getuid()}"
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# setup.sh compiles no development tool ahead, so without this each process would do it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
os.environ.pop("DURAX_ALERTS", None)  # or the tests' failing runs would page the developer
for name in [name for name in os.environ if name.startswith(("M_", "AWS_"))]:
    del os.environ[name]
# Without credentials, and with nowhere to look for any, no test can reach S3 itself.
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.update(BOTO_CONFIG=os.devnull, AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("DURAX_TEST_DATA")
    if not folder:
        pytest.skip("set DURAX_TEST_DATA to the folder of public test data")
    return Path(folder).resolve()


@pytest.fixture
def durax_says(capsys):
    from durax.cli.main import run_command

    def command(*arguments, code=0):
        capsys.readouterr()
        assert run_command([str(argument) for argument in arguments]) == code, capsys.readouterr()
        output = capsys.readouterr()
        return output.err if code else output.out

    return command


def pytest_collection_modifyitems(items):
    # The longest start first, so that none runs alone at the end.
    items.sort(key=lambda item: item.path.name != "test_end_to_end.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU")
