"""Slow hosts are named, and healthy ones aren't."""

import socket

import pytest

from durax.parallel import stragglers
from tests.helpers import ROOT, read_lines, run_job, tiny_arguments
from tests.logging import webhook as webhooks
from tests.trainers import events

webhook = webhooks.webhook
NAMED = {
    "data": ("data", stragglers.DATA),
    "callback": ("device", stragglers.CALLBACKS),
    "storage": ("storage", stragglers.SAVE),
    "device": ("device", stragglers.PROBE),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("healthy_seconds", "faults"),
    [(7, "data callback storage"), pytest.param(120, "device", marks=pytest.mark.long)],
)
def test_a_slow_host_of_each_kind_is_named_and_a_healthy_one_is_not(
    tmp_path, monkeypatch, webhook, healthy_seconds, faults
):
    monkeypatch.setenv("FAULTS", faults)
    monkeypatch.setenv("HEALTHY_SECONDS", str(healthy_seconds))
    plugins = {"callbacks": "[tests.parallel.slow_hosts:PlantsFaults]"}
    plugins |= {"evaluators": "[tests.parallel.slow_hosts:step]", "enable_tensorboard": True}
    outputs = run_job("train", *tiny_arguments(tmp_path, steps=10**6, **plugins), cwd=ROOT)
    planted = dict(line.split() for line in outputs[1][0].splitlines())
    named = events(tmp_path / "default", "straggler")[: len(faults.split())]
    for fault, event in zip(faults.split(), named, strict=True):
        assert (event["cause"], event["activity"]) == NAMED[fault], named
        assert (event["process"], event["host"]) == (1, socket.gethostname())
        assert event["time"] > float(planted[fault]) and event["seconds"] > event["usual_seconds"]
    assert "keeps the others waiting" in outputs[0][1]
    assert webhook.titles().count("Durax: default has a straggler") == 1

    # Only process 1 asked for the saves and the evaluation.
    assert events(tmp_path / "default", "save")[0]["reasons"] == ["request"]
    lines = read_lines(tmp_path / "default/metrics.jsonl")
    [scored] = [line for line in lines if "eval/step/of_weights" in line]
    assert scored["eval/step/of_weights"] == scored["step"]


def slow_writers(*saves):
    """Each save gives each process's seconds and bytes."""
    named = []
    suspects = stragglers.Suspects(
        lambda _, step, **fields: named.append((step, fields["process"])), stragglers.SAVE
    )
    for step, save in enumerate(saves):
        reports = [stragglers.report_of_save(*share) for share in save]
        suspects.add(step, stragglers.slowest_writer(reports))
    return named


def test_a_host_is_named_once_and_again_only_after_it_was_well():
    well, slow = [(10, 1), (11, 1), (12, 1)], [(10, 1), (11, 1), (60, 1)]
    assert slow_writers(*[slow] * 6, *[well] * 6, slow, slow) == [(1, 2), (13, 2)]


def test_hiccups_larger_shares_and_a_slow_bucket_blame_nobody():
    hiccups = [[(60 if process == turn else 10, 1) for process in range(8)] for turn in range(8)]
    assert not slow_writers(*hiccups * 3)
    assert not slow_writers(*[[(10, 1), (0.1, 0), (0.1, 0), (60, 5)]] * 4)
    assert not slow_writers(*[[(600, 1), (700, 1)]] * 4)
    assert not slow_writers(*[[(0.1, 1), (1.5, 1)]] * 4)
