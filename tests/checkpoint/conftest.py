import pytest

from durax import storage
from durax.checkpoint import lock


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch, request):
    monkeypatch.setattr(lock, "_SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(lock, "_LOOKS_MISSED_BY_A_FROZEN_JOB", 600)  # also on a busy machine
    with storage.retry_limit(3600 if "full_retries" in request.fixturenames else 0.1):
        yield


@pytest.fixture
def full_retries():
    """For a test in which a fault passes."""
