"""What only S3 has. The tests that take the `bucket` fixture cover the rest."""

import functools
import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from durax import storage
from durax.checkpoint.lock import RunLock
from durax.doctor.output import deleted_checkpoints
from durax.errors import InputError, RetryableError
from durax.logging import read_json_lines
from durax.storage import objects
from durax.storage import s3 as back_end
from durax.storage.private_server import PrivateServer
from tests import s3
from tests.buckets import objects_in, upload
from tests.data.corpora import DOCUMENTS, load, write
from tests.helpers import ROOT, losses, run_job, start_durax, tiny_arguments

PART_BYTES = 5 << 20  # the least that S3 allows


def name_of(bucket):
    return bucket.removeprefix("s3://")


def test_a_large_object_is_written_and_moved_in_parts(s3_bucket, monkeypatch):
    monkeypatch.setattr(back_end, "PART_BYTES", PART_BYTES)
    content, faults = random.Random(0).randbytes(2 * PART_BYTES + 7), ["throttle"]
    s3.proxy().fault = lambda request: "partNumber=2" in request.path and faults and faults.pop()
    storage.write_atomically(f"{s3_bucket}/a b", content)
    storage.move_file(f"{s3_bucket}/a b", f"{s3_bucket}/moved")
    assert sum("partNumber" in request.path for request in s3.proxy().requests) == 3 + 1 + 3
    assert storage.read(f"{s3_bucket}/moved") == content and objects_in(s3_bucket) == ["moved"]

    s3.proxy().fault = lambda request: "forbid" * ("partNumber=2" in request.path)
    with pytest.raises(RetryableError, match="AccessDenied"):
        storage.write_atomically(f"{s3_bucket}/moved", content[::-1])
    assert storage.read(f"{s3_bucket}/moved") == content
    assert not s3.client().list_multipart_uploads(Bucket=name_of(s3_bucket)).get("Uploads")


@pytest.mark.long
def test_an_object_of_more_than_five_gigabytes(minio_bucket, tmp_path):
    size = (5 << 30) + 3
    with open(tmp_path / "large", "wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    with storage.retry_limit(600):
        storage.move_file(tmp_path / "large", f"{minio_bucket}/large")
        storage.move_file(f"{minio_bucket}/large", f"{minio_bucket}/moved")
    assert max(request.size for request in s3.proxy().requests) < 5e9
    assert storage.sizes(minio_bucket) == {"moved": size}
    assert storage.read_ranges([(f"{minio_bucket}/moved", size - 4, 4)]) == [b"\0end"]
    storage.remove_folder(minio_bucket)


def test_threads_that_start_together_get_credentials_that_last(moto_bucket, monkeypatch):
    def slow_server(*arguments):
        time.sleep(0.2)
        return PrivateServer(*arguments)

    def token_file(_):
        driver = back_end.S3().tensorstore_driver(moto_bucket.removeprefix("s3://"), {})
        return driver["aws_credentials"]["auth_token_file"]

    monkeypatch.setattr(back_end, "PrivateServer", slow_server)
    # A cache of its own, since the process's TensorStore still uses the file in the real one.
    lend = functools.cache(back_end._lend_credentials.__wrapped__)
    monkeypatch.setattr(back_end, "_lend_credentials", lend)
    with ThreadPoolExecutor(4) as threads:
        assert all(map(os.path.exists, list(threads.map(token_file, range(4)))))


def test_a_listing_of_several_pages(s3_bucket):
    for name in "abc":
        upload(f"{s3_bucket}/{name}", b"")
    first = back_end.S3().list_page(f"{s3_bucket}/", True, None, 2)
    last = back_end.S3().list_page(f"{s3_bucket}/", True, first.next_token, 2)
    assert [file.location[-1] for file in first.files + last.files] == [*"abc"]
    assert last.next_token is None


@pytest.mark.parametrize("ignored", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(moto_bucket, ignored):
    s3.proxy().fault = lambda request: request.headers.__delitem__(ignored)
    with pytest.raises(InputError, match="doesn't honour conditional writes"):
        RunLock(f"{moto_bucket}/run").acquire()
    assert objects_in(moto_bucket) == []


def test_a_bucket_that_may_only_be_read_is_the_users_to_correct(moto_bucket):
    s3.proxy().fault = lambda request: "forbid" * (request.method == "PUT")
    with pytest.raises(InputError, match=r"can't write in .*AccessDenied"):
        RunLock(f"{moto_bucket}/run").acquire()


@pytest.mark.parametrize("before", [b"", b"1\n"])
def test_an_append_that_comes_late_undoes_no_other(s3_bucket, monkeypatch, before):
    monkeypatch.setattr(objects, "SECONDS_BETWEEN_WRITES", 0)
    location, others = f"{s3_bucket}/log", [b"2\n"]
    if before:
        upload(location, before)

    def overtake(request):
        if request.method == "PUT" and others:
            upload(location, before + others.pop())

    s3.proxy().fault = overtake
    storage.appender(location).append(b"3\n")
    assert storage.read(location) == before + b"2\n3\n"


def test_data_is_known_by_its_content_and_is_read_once_for_that(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("durax.data.files.REMEMBERED_FROM_BYTES", 0)
    on_disk = load(tmp_path, file := write(tmp_path / "a.jsonl", DOCUMENTS))
    with monkeypatch.context() as patch:
        patch.setattr(back_end, "PART_BYTES", 0)  # an upload in one part
        patch.setattr(back_end, "_MOST_PARTS", 1)
        storage.copy(file, location := f"{s3_bucket}/a.jsonl")
    assert hashlib.md5(storage.read(location)).hexdigest() not in storage.stat(location).digest
    load(tmp_path, location).check_resume(on_disk.fingerprint)

    s3.proxy().reset()
    load(tmp_path, location).check_resume(on_disk.fingerprint)
    assert not [r for r in s3.proxy().requests if r.method == "GET" and "Range" in r.headers]
    upload(location, b"".join(storage.read(location).splitlines(keepends=True)[::-1]))
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        load(tmp_path, location).check_resume(on_disk.fingerprint)


def test_doctor_names_versions_that_never_expire(s3_bucket):
    def check():
        [found] = deleted_checkpoints(f"{s3_bucket}/runs")
        return found.ok, found.detail

    client, bucket = s3.client(), {"Bucket": name_of(s3_bucket)}
    assert check() == (True, "are not billed")
    client.put_bucket_versioning(**bucket, VersioningConfiguration={"Status": "Enabled"})
    assert not check()[0] and "Suspend versioning" in check()[1]
    rule = {"Status": "Enabled", "Filter": {}, "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
    client.put_bucket_lifecycle_configuration(**bucket, LifecycleConfiguration={"Rules": [rule]})
    assert check() == (True, "are not billed")
    s3.proxy().fault = lambda request: "forbid"
    assert check()[0] and check()[1].startswith("not checked")


@pytest.mark.parametrize("source", ["variables", "credential_process"])
def test_both_clients_sign_with_what_aws_finds(moto_bucket, tmp_path, source):
    keys = {"AccessKeyId": "other-key", "SecretAccessKey": "other", "SessionToken": "a-token"}
    endpoint = f"http://127.0.0.1:{s3.proxy().server_port}"
    if source == "variables":
        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
        env = dict(zip(names, keys.values(), strict=True))
        env |= {"AWS_ENDPOINT_URL_S3": endpoint, "AWS_REGION": "auto", "AWS_PROFILE": "lab"}
    else:
        (tmp_path / "keys").write_text(json.dumps(keys | {"Version": 1}))
        (tmp_path / "config").write_text(
            f"[profile other]\ncredential_process = cat {tmp_path}/keys\nregion = auto\n"
            f"services = own\n[services own]\ns3 =\n  endpoint_url = {endpoint}\n"
        )
        env = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "other"}
    program = (
        f"from durax import storage; storage.write_atomically(file := '{moto_bucket}/a', b'123')\n"
        "assert storage.read_ranges([(file, 1, 1)]) == [b'2']"
    )
    s3.proxy().reset()
    subprocess.run([sys.executable, "-c", program], env=os.environ | env, check=True)
    assert [request.method for request in s3.proxy().requests] == ["PUT", "HEAD", "GET"]
    for request in s3.proxy().requests:
        assert "=other-key/" in request.headers["Authorization"]
        assert "/auto/s3/" in request.headers["Authorization"]
        assert request.headers["X-Amz-Security-Token"] == "a-token"


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"AWS_SHARED_CREDENTIALS_FILE": os.devnull}, "needs AWS credentials"),
        ({"AWS_PROFILE": "typo"}, "profile (typo) could not be found"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:{port}"}, "should read like https://HOST:PORT"),
        ({}, "there is no bucket s3://moto-"),
    ],
)
def test_a_mistake_in_the_set_up_gets_one_message(moto_bucket, env, message):
    env = {name: value.format(port=s3.proxy().server_port) for name, value in env.items()}
    command = start_durax("checkpoints", f"{moto_bucket}-typo/run", env=env)
    [line] = command.communicate()[1].splitlines()
    assert message in line and "127.0.0.1" not in line
    assert command.returncode == 2


@pytest.mark.slow
def test_a_job_with_everything_on_s3_is_killed_resumed_reported_and_exported(
    s3_bucket, tmp_path, monkeypatch, durax_says
):
    storage.copy(text := write(tmp_path / "a.jsonl", DOCUMENTS * 20), f"{s3_bucket}/data/a.jsonl")
    settings = {"dataset_type": "files", "steps": 14, "checkpoint_period": 4, "log_period": 100}
    settings |= {"async_checkpointing": False, "heartbeat_timeout_seconds": 10}
    run_job("train", *tiny_arguments(tmp_path, train_files=text, **settings))

    settings |= {"train_files": f"{s3_bucket}/data", "enable_tensorboard": True}
    settings |= {"callbacks": "[tests.parallel.faults:Disturbs]"}
    arguments = "train", *tiny_arguments(f"{s3_bucket}/runs", **settings)
    monkeypatch.setenv("FAULT", "0 10 SIGKILL")
    outputs = run_job(*arguments, codes=(-signal.SIGKILL, 42), cwd=ROOT)
    monkeypatch.setenv("FAULT", "0 -1 none")
    outputs += run_job(*arguments, cwd=ROOT)
    assert "resuming at step 8" in outputs[2][1]

    run = f"{s3_bucket}/runs/default"
    lines = read_json_lines(f"{run}/metrics.jsonl")
    assert {line["step"]: line["learning/loss"] for line in lines} == losses(tmp_path / "default")
    assert json.loads(durax_says("report", run, "--json"))["report"] == f"{run}/report.html"
    assert json.loads(durax_says("status", run, "--json"))["runs"][0]["state"] == "finished"
    durax_says("export", f"{run}/config.yml", "--out", f"{s3_bucket}/model")
    durax_says("export", tmp_path / "default/config.yml", "--out", tmp_path / "model")
    weights = storage.read(f"{s3_bucket}/model/model.safetensors")
    assert weights == (tmp_path / "model/model.safetensors").read_bytes()

    names = objects_in(s3_bucket)
    assert all(any(part in name for name in names) for part in ("tfevents", "token_cache/shards"))
    everything = repr(outputs).encode() + b"".join(storage.read(f"{s3_bucket}/{n}") for n in names)
    for private in (s3.KEY, s3.SECRET, f"127.0.0.1:{s3.proxy().server_port}"):
        assert private.encode() not in everything
