import contextlib
import http.client
import json
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import durax
from durax.logging import status_server
from durax.logging.status_server import StatusServer
from tests.helpers import losses, tiny_config
from tests.logging.waiting import wait_until
from tests.trainers import tiny_trainer

FRIEND = "https://dashboard.example"


@pytest.fixture
def server(tmp_path):
    with contextlib.closing(start(tmp_path)) as server:
        yield server


def start(folder):
    server = StatusServer(tiny_config(folder, status_port=0, status_allowed_origins=[FRIEND]))
    server.trainer = types.SimpleNamespace(status=durax.Status("ready", 0, 10**6))
    server.url = server.watch(server.trainer)
    return server


def request(url, path="/status", method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as client:
        client.request(method, path, headers=headers)
        response = client.getresponse()
        return types.SimpleNamespace(**vars(response), body=response.read())


def stream(url, **options):
    return connect(f"{url.replace('http', 'ws')}/stream", proxy=None, open_timeout=60, **options)


def status_threads():
    return {thread for thread in threading.enumerate() if thread.name == "durax: status"}


def publish(server, step, **metrics):
    server.trainer.status = durax.Status("training", step, 10**6, metrics=metrics)
    server.on_step_end(server.trainer, server.trainer.status)


def test_a_client_follows_a_run_from_its_resumed_step_to_its_end(tmp_path):
    with tiny_trainer(tmp_path) as trainer:
        trainer.fit(steps=2)
        assert trainer.status_url is None
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as clients:
        with tiny_trainer(tmp_path, status_port=0) as trainer:
            assert trainer.status_url.startswith("http://127.0.0.1:")
            before = json.loads(request(trainer.status_url).body)
            client = clients.enter_context(stream(trainer.status_url))
            first = json.loads(client.recv(60))
            rest = pool.submit(list, client)
            trainer.fit()
            after = json.loads(request(trainer.status_url).body)
        messages = [first, *map(json.loads, rest.result(60))]
    assert (before["state"], before["step"], before["checkpoint"]["step"]) == ("ready", 2, 2)
    assert (messages[0], messages[-1]) == (before, after)
    assert (after["state"], after["reason"], after["total_steps"]) == ("finished", "completed", 6)
    assert (after["seconds_left"], after["checkpoint"]["step"]) == (0, 6)
    steps = [message["step"] for message in messages]
    assert steps == sorted(steps)
    curve = {message["step"]: message["metrics"]["learning/loss"] for message in messages}
    assert curve == {step: loss for step, loss in losses(trainer.run_dir).items() if step >= 2}
    with pytest.raises(ConnectionRefusedError):
        request(trainer.status_url)


def test_status_is_valid_json_even_when_the_loss_is_not_finite(server):
    publish(server, 3, loss=float("nan"))
    response = request(server.url, "/status?fresh=1")
    assert response.headers.get_all("Content-Type") == ["application/json"]
    assert json.loads(response.body)["metrics"] == {"loss": None}


def test_there_is_nothing_else_to_ask(server):
    assert request(server.url, "/stop").status == 404
    assert request(server.url, "/stream").status == 426
    with contextlib.suppress(http.client.RemoteDisconnected):  # how older websockets refuse it
        assert request(server.url, method="POST").status == 405
    assert request(server.url).status == 200


@pytest.mark.parametrize("origin", ["https://other.example", f"{FRIEND}.other.example", "null"])
def test_a_foreign_page_is_refused(server, origin):
    assert request(server.url, Origin=origin).status == 403
    with pytest.raises(InvalidStatus, match="403"), stream(server.url, origin=origin):
        pass


def test_a_foreign_name_for_loopback_is_refused(server):
    assert request(server.url, Host="other.example:80").status == 403
    assert request(server.url, Host="localhost:80").status == 200


def test_an_allowed_page_is_served(server):
    assert request(server.url, Origin=FRIEND).headers["Access-Control-Allow-Origin"] == FRIEND
    with stream(server.url, origin=FRIEND) as client:
        assert json.loads(client.recv(60))["state"] == "ready"


def test_stalled_and_vanished_clients_hold_nobody_up(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(status_server, "BACKLOG", 20)
    monkeypatch.setattr(status_server, "SECONDS_BETWEEN_SENDS", 0.001)
    monkeypatch.setattr(status_server, "SECONDS_TO_CLOSE", 0.5)
    threads_before, server = status_threads(), start(tmp_path)
    with (
        stream(server.url, max_queue=1) as stalled,
        stream(server.url, max_queue=1, close_timeout=0.1),
        stream(server.url) as vanished,
        stream(server.url) as attentive,
    ):
        vanished.socket.shutdown(socket.SHUT_RDWR)
        attentive.recv(60)
        for step in range(1, 201):  # 40 MB, far more than the sockets hold
            publish(server, step, **{"x" * 200_000: 1.0})
            assert json.loads(attentive.recv(60))["step"] == step
        steps = []
        while 200 not in steps:
            steps.append(json.loads(stalled.recv(60))["step"])
        assert len(steps) < 200
        assert steps[-20:] == list(range(181, 201))
        server.close()
        wait_until(lambda: threads_before.issuperset(status_threads()))
    assert not [record for record in caplog.records if record.name.startswith(("durax", "async"))]


def test_clients_past_the_limit_are_refused(server, monkeypatch):
    monkeypatch.setattr(status_server, "MOST_CLIENTS", 1)
    with stream(server.url) as first:
        first.recv(60)
        with pytest.raises(InvalidStatus, match="503"), stream(server.url):
            pass


def test_a_taken_port_is_one_message_and_frees_the_run(server, tmp_path):
    port = urlsplit(server.url).port
    with pytest.raises(durax.ConfigError, match=f"status_port={port} .*already in use"):
        tiny_trainer(tmp_path, status_port=port)
    tiny_trainer(tmp_path).close()


@pytest.mark.parametrize("origin", ["*", "friend.example", f"{FRIEND}/page", "http://["])
def test_an_origin_that_no_browser_sends_is_refused(tmp_path, origin):
    config = tiny_config(tmp_path, status_port=0, status_allowed_origins=[origin])
    with pytest.raises(durax.ConfigError, match=r"status_allowed_origins=.*SCHEME://HOST"):
        status_server.StatusServer(config)


def scrape(url):
    from prometheus_client.parser import text_string_to_metric_families

    response = request(url, "/metrics")
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(response.body.decode()))
    assert len({family.name for family in families}) == len(families)
    return [sample for family in families for sample in family.samples]


def test_prometheus_reads_a_runs_progress_metrics_and_events(tmp_path):
    with tiny_trainer(tmp_path, status_port=0, checkpoint_period=2) as trainer:
        assert {sample.name: sample.value for sample in scrape(trainer.status_url)}[
            "durax_step"
        ] == 0
        trainer.fit()
        samples = scrape(trainer.status_url)
    values = {(s.name, s.labels.get("type") or s.labels.get("state")): s.value for s in samples}
    assert values["durax_learning_loss", None] == losses(trainer.run_dir)[6]
    assert values["durax_step", None] == values["durax_checkpoint_step", None] == 6
    assert (values["durax_state", "finished"], values["durax_events_total", "commit"]) == (1, 3)
    assert {sample.labels["run"] for sample in samples} == {"default"}


def test_prometheus_reads_any_name_and_number(server):
    metrics = {'eval/a"\\\n/x': float("inf"), "eval/\u65e5/x": float("-inf"), "eval/\u672c/x": 1e-9}
    publish(server, 1, **metrics, lost=float("nan"))
    found = {s.labels["name"]: s.value for s in scrape(server.url) if "name" in s.labels}
    assert str(found.pop("lost")) == "nan" and found == metrics
