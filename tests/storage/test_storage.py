import errno
import itertools
import os
import re
import subprocess
import sys
import textwrap
import threading
import time

import pytest

from durax import background, storage
from durax.doctor.output import deleted_checkpoints
from durax.errors import InputError, RetryableError
from durax.storage import disk, objects
from tests import gcs
from tests.buckets import objects_in, server_of, upload


@pytest.fixture
def root(disk_or_bucket, monkeypatch):
    monkeypatch.setattr(objects, "SECONDS_BETWEEN_WRITES", 0)
    return disk_or_bucket


def write_all(root, *names):
    for name in names:
        storage.write_atomically(f"{root}/{name}", name.encode())


@pytest.mark.parametrize(
    "location", ["az://bucket/run", "s3:/bucket/run", "https://host/run", "gs://", "gs:/bucket"]
)
def test_a_scheme_that_does_not_work_is_refused_and_nothing_is_made(
    location, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="neither a local path nor a gs://"):
        storage.make_folder(location)
    assert not os.listdir()


@pytest.mark.parametrize("start", ["https://me:s3cr@t@", "s3://key:s3cr/t@"])
def test_a_refused_address_is_shown_without_its_password(start):
    with pytest.raises(InputError, match=r"^\w+://host/run is neither"):
        storage.read(f"{start}host/run")


def test_a_colon_in_a_local_name_is_no_scheme(tmp_path):
    storage.write_atomically(tmp_path / "12:30/file", b"content")
    assert (tmp_path / "12:30/file").read_bytes() == b"content"


def test_a_folder_under_a_file_is_the_users_mistake(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"can't write in .*file/run"):
        storage.make_folder(tmp_path / "file/run")


def test_a_failed_write_keeps_the_old_content_and_leaves_no_draft(tmp_path, monkeypatch):
    storage.write_atomically(tmp_path / "file", b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(RetryableError, match=r"could not write .*file: .*No space left"):
        storage.write_atomically(tmp_path / "file", b"new")
    assert os.listdir(tmp_path) == ["file"]
    assert (tmp_path / "file").read_bytes() == b"old"


def test_files_and_folders(root):
    write_all(root, "run/a", "run/inner/bc", "runner")
    assert storage.names(f"{root}/run") == storage.names(f"{root}/run/") == ["a", "inner"]
    assert storage.sizes(f"{root}/run") == {"a": 5, "inner/bc": 12}
    assert storage.stat(f"{root}/run/a").size == 5 and storage.stat(f"{root}/run") is None
    assert storage.is_folder(f"{root}/run") and not storage.is_folder(f"{root}/runner")
    storage.move_file(f"{root}/run/a", f"{root}/new/a")
    storage.remove_folder(f"{root}/run")
    assert storage.sizes(root) == {"new/a": 5, "runner": 6}


def test_what_is_missing(root):
    missing = f"{root}/none"
    assert not storage.exists(missing) and storage.read_or_none(missing) is None
    assert storage.names(missing) == storage.glob(missing) == [] and storage.sizes(missing) == {}
    storage.remove(missing)
    storage.remove_folder(missing)
    for read in (storage.read, storage.open_file):
        with pytest.raises(FileNotFoundError):
            read(missing)


def test_patterns(root):
    write_all(root, "a.txt", "b.md", "x/c.txt", "x/junk/d.txt", "set[1]/e.txt")

    def matches(pattern):
        files = storage.glob(f"{root}/{pattern}", skip=lambda location: "/junk/" in location)
        return [file.location.removeprefix(f"{root}/") for file in files]

    assert matches("*.txt") == matches("a.txt") == ["a.txt"]
    assert matches("**/*.txt") == ["a.txt", "set[1]/e.txt", "x/c.txt"]
    assert matches("x") == matches("?") == ["x/c.txt"]
    assert matches("set[1]") == ["set[1]/e.txt"]


def test_a_broken_link_among_the_matches_is_named(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "nothing")
    with pytest.raises(InputError, match="link is not a file that this user can read"):
        storage.glob(str(tmp_path))


def test_ranges(root):
    write_all(root, "0123456789")
    file = f"{root}/0123456789"
    ranges = [(file, 4, 2), (f"{root}/none", 0, 1), (file, 0, 1), (file, 4, 2), (file, 8, 5)]
    *contents, past_the_end = storage.read_ranges(ranges)
    assert contents == [b"45", None, b"0", b"45"] and len(past_the_end) < 5


def test_a_stream_appears_whole_or_not_at_all(root):
    with storage.writing(f"{root}/file") as stream:
        stream.write(b"first")
        assert not storage.exists(f"{root}/file")
    with pytest.raises(KeyError), storage.writing(f"{root}/file") as stream:
        stream.write(b"second")
        raise KeyError
    assert (storage.names(root), storage.read(f"{root}/file")) == (["file"], b"first")


def test_copies(root, tmp_path_factory):
    local = tmp_path_factory.mktemp("local")
    write_all(local, "a.json", "b.bin", "inner/c.json")
    storage.copy(local, f"{root}/all")
    storage.move_file(local / "b.bin", f"{root}/moved")
    assert storage.sizes(f"{root}/all") == storage.sizes(local) | {"b.bin": 5}
    with storage.local_copy(f"{root}/all", "*.json") as folder:
        assert (folder / "inner/c.json").read_bytes() == b"inner/c.json"
    with storage.local_copy(f"{root}/moved") as file:
        assert file.read_bytes() == b"b.bin" and not (local / "b.bin").exists()


def test_appended_lines_begin_on_a_line_of_their_own(root):
    storage.write_atomically(f"{root}/log", b"1\n2")
    for line in (b"3\n", b"4\n"):
        log = storage.appender(f"{root}/log", is_record=bytes.isdigit)
        log.append(line)
        log.append(line)
        log.close()
    assert storage.sizes(root) == {"log": 12}
    assert storage.read(f"{root}/log") == b"1\n2\n3\n3\n4\n4\n"


def is_append(request):
    return "compose" in request.path or request.method == "PUT"


def test_an_append_whose_reply_was_lost_is_not_repeated(bucket, monkeypatch):
    monkeypatch.setattr(objects, "SECONDS_BETWEEN_WRITES", 0)
    log, faults = storage.appender(f"{bucket}/log"), ["hang up"]
    log.append(b"a")
    server_of(bucket).fault = lambda request: is_append(request) and faults and faults.pop()
    log.append(b"b")
    assert not faults and storage.read(f"{bucket}/log") == b"ab"


@pytest.mark.parametrize("name", ["run", "a b", "lr=1e-4#2", "what?x=1", "50%25", "[é]*", "a+b"])
def test_every_client_sees_the_same_object(bucket, name):
    location = f"{bucket}/{name}/file"
    storage.make_folder(f"{bucket}/{name}")
    assert not storage.exists(location)
    storage.write_atomically(location, b"content")
    assert objects_in(bucket) == [f"{name}/file"]
    assert storage.read(location) == b"content"
    assert storage.read_ranges([(location, 1, 2)]) == [b"on"]


def test_a_listing_shows_what_another_client_wrote_since(bucket):
    storage.write_atomically(f"{bucket}/run/first", b"1")
    assert storage.names(f"{bucket}/run") == ["first"]
    upload(f"{bucket}/run/second", b"2")
    assert storage.names(f"{bucket}/run") == ["first", "second"]


def test_an_object_reads_like_a_file(bucket):
    content, location = bytes(range(256)) * 4, f"{bucket}/folder/file"
    storage.write_atomically(location, content)
    with storage.open_file(location) as file:
        file.seek(-24, os.SEEK_END)
        assert (file.read(4), file.tell()) == (content[1000:1004], 1004)
        assert file.read() == content[1004:]
        file.seek(0)
        assert file.read() == content
    storage.remove(location)
    assert not storage.exists(f"{bucket}/folder")


def test_a_mistyped_bucket_is_named_and_not_created(bucket):
    for _ in range(2):
        with pytest.raises(InputError, match=f"(can't write in|no bucket) {bucket}-typo"):
            storage.make_folder(f"{bucket}-typo/run")
    with pytest.raises(InputError, match=f"(can't list|no bucket) {bucket}-typo"):
        storage.glob(f"{bucket}-typo/data")


def test_a_zonal_bucket_is_refused(gcs_bucket):
    gcs.emulator().storage.get_bucket(gcs_bucket.removeprefix("gs://"))["locationType"] = "zone"
    with pytest.raises(InputError, match=r"zonal bucket.*Use a regional bucket"):
        storage.make_folder(f"{gcs_bucket}/run")


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, ""),
        ({"softDeletePolicy": {"retentionDurationSeconds": "604800"}}, "7 days.*-soft-delete"),
        ({"versioning": {"enabled": True}}, "--no-versioning"),
    ],
)
def test_doctor_names_soft_delete_and_versioning(gcs_bucket, settings, advice):
    stored = gcs.emulator().storage.get_bucket(gcs_bucket.removeprefix("gs://"))
    stored.update({"softDeletePolicy": {"retentionDurationSeconds": "0"}} | settings)
    [check] = deleted_checkpoints(f"{gcs_bucket}/runs")
    assert check.ok == (not advice) and re.search(advice, check.detail)


def test_an_outage_at_start_up_is_worth_a_restart(bucket):
    server_of(bucket).fault = lambda request: "refuse"
    with storage.retry_limit(0.1), pytest.raises(RetryableError, match="503"):
        storage.make_folder(f"{bucket}/run")


def test_a_short_outage_is_ridden_out_with_one_warning(bucket, caplog):
    writes = itertools.count()  # Google's client also reads the bucket's settings, on its own
    server_of(bucket).fault = lambda request: "refuse" * (request.size > 0 and next(writes) < 3)
    storage.write_atomically(f"{bucket}/file", b"content")
    assert storage.read(f"{bucket}/file") == b"content"
    assert caplog.text.count("Trying again") == 1


@pytest.mark.parametrize(
    ("error", "raised", "is_repeated"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), RetryableError, True),
        (ValueError("UNAVAILABLE: CURL error"), RetryableError, True),
        (OSError(errno.ENOSPC, "No space left"), RetryableError, False),
        (ValueError("DATA_LOSS: bad checksum"), RetryableError, False),
        (ValueError("RESOURCE_EXHAUSTED: Out of memory"), ValueError, False),
        (ValueError("too many values to unpack"), ValueError, False),
        (AttributeError("typo"), AttributeError, False),
        (InputError("bad file"), InputError, False),
    ],
)
def test_only_a_fault_of_the_storage_is_retried_or_worth_a_restart(error, raised, is_repeated):
    attempts = []

    def work():
        attempts.append(error)
        raise error

    with storage.retry_limit(0.2), pytest.raises(raised) as caught:
        storage.retry("read", work)
    assert type(caught.value) is raised and (len(attempts) > 1) == is_repeated


@pytest.mark.parametrize("limit", ["seconds", "deadline", "give_up"])
def test_an_outer_limit_ends_the_retries_of_background_work(limit):
    give_up = threading.Event()
    threading.Timer(0.1, give_up.set).start()
    limits = {"seconds": 0.1, "deadline": time.monotonic() + 0.1, "give_up": give_up}

    def work():
        with storage.retry_limit(3600):
            storage.retry("ask", {}.popitem, also=lambda error: isinstance(error, KeyError))

    with storage.retry_limit(**{limit: limits[limit]}):
        future = background.submit("test", work)
    assert isinstance(future.exception(60), RetryableError)


def test_a_child_process_reaches_the_emulator_with_tensorstore(gcs_bucket):
    program = """
        import sys, tensorstore
        tensorstore.KvStore.open(sys.argv[1] + "/").result()["key"] = b"value"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), gcs_bucket], check=True)
    assert storage.read(f"{gcs_bucket}/key") == b"value"


@pytest.mark.parametrize(("kind", "lasts"), [("ext4", True), ("fuse.gcsfuse", False)])
def test_only_a_disks_inodes_identify_a_file(tmp_path, monkeypatch, kind, lasts):
    status, table = tmp_path.stat(), tmp_path / "mountinfo"
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    table.write_text(f"9 1 999:1 / /a rw - fuse a rw\n8 1 {device} / /fuse rw - {kind} b rw\n")
    monkeypatch.setattr(disk, "_MOUNT_TABLE", table)
    monkeypatch.setattr(disk, "_is_fuse", disk._is_fuse.__wrapped__)
    assert storage.stat(table).inode == (table.stat().st_ino if lasts else 0)
