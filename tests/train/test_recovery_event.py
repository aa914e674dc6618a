import json
import time

import jax

from durax import Trainer
from durax.logging import read_events
from tests.helpers import tiny_config


def test_a_restarted_job_reports_its_halt_once_and_keeps_the_full_batch(tmp_path, monkeypatch):
    since = time.time() - 100
    recovery = {"cause": "node_lost", "nodes": 1, "full_nodes": 2, "since": since}
    monkeypatch.setenv("DURAX_RECOVERY", json.dumps(recovery))
    config = tiny_config(tmp_path, global_batch_size=None, per_device_batch_size=8)
    with Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit(2)
        result = trainer.fit(1)
    (event,) = (each for each in read_events(trainer.run_dir) if each["event_type"] == "recovery")
    assert (event["step"], event["cause"], event["nodes"]) == (1, "node_lost", 1)
    assert 100 < event["seconds"] <= event["time"] - since
    assert result.metrics["data/tokens"] == 3 * 16 * config.max_target_length
