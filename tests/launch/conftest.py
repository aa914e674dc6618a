import pytest

from tests.launch.slurm_cluster import running_slurm


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A cluster of its own, which starts in half a second. Jobs run in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    with running_slurm() as cluster:
        yield cluster
