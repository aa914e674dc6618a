"""A restart loads its programs: in every process, and from a bucket too."""

import re

import pytest

from durax import storage
from tests import gcs
from tests.helpers import run_job, tiny_arguments

gcs_bucket = gcs.gcs_bucket


@pytest.mark.long
def test_each_process_of_a_restart_finds_its_step_in_a_bucket(tmp_path, gcs_bucket, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    hits = []
    for name in "first", "second":
        settings = {"jax_cache_dir": f"{gcs_bucket}/cache", "steps": 1, "run_name": name}
        outputs = run_job("train", *tiny_arguments(tmp_path, **settings), cwd=tmp_path)
        hits.append([bool(re.search("cache hit for 'jit__update'", log)) for _, log in outputs])
    assert hits == [[False, False], [True, True]]
    assert len(storage.glob(f"{gcs_bucket}/cache/jit__update*")) == 2
    assert not (tmp_path / "gs:").exists()
