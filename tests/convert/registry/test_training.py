from durax import storage
from durax.logging import read_events
from tests.trainers import assert_same, scripted, tiny_trainer


def events(trainer, event_type):
    return [event for event in read_events(trainer.run_dir) if event["event_type"] == event_type]


def test_a_run_uploads_each_new_best_and_another_starts_from_it(kind, tmp_path):
    evaluators = scripted(3.0, 2.0, 2.5, 2.2, 1.0, 1.5)
    settings = {"registry": kind, "eval_interval": 1, "monitor_metric": "eval/script/score"}
    settings["monitor_mode"] = "min"
    for steps in (3, 2, 1):
        with tiny_trainer(tmp_path, evaluators=evaluators, **settings) as first:
            first.fit(steps)
            if first.step == 5:
                best = first.get_params()
    uploads = events(first, "upload")
    assert [event["step"] for event in uploads] == [1, 2, 5]
    with tiny_trainer(
        tmp_path, run_name="b", load_parameters_path=uploads[-1]["address"]
    ) as second:
        assert_same(second.get_params(), best)


def test_a_run_outlives_a_registry_that_always_fails(clearml_server, tmp_path):
    clearml_server.faults = ["upload"] * 1000
    settings = {"registry_upload_mode": "every-checkpoint", "checkpoint_period": 3}
    with storage.retry_limit(0), tiny_trainer(tmp_path, registry="clearml", **settings) as trainer:
        assert trainer.fit().reason == "completed"
    given_up = {
        event["step"] for event in events(trainer, "upload_failed") if not event["will_retry"]
    }
    assert given_up == {3, 6}
    assert clearml_server.tables["models"] == {}
