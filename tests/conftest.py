import os
from pathlib import Path

import pytest

# Set before JAX loads. The first device is the reference; the rest make meshes.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
# Workers and the processes they start share a GPU, of which JAX would reserve three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
for name in [name for name in os.environ if name.startswith("M_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("DURAX_TEST_DATA")
    if not folder:
        pytest.skip("set DURAX_TEST_DATA to the folder of public test data")
    return Path(folder).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU")
