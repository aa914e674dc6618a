import os
import subprocess
import sys
import textwrap

import pytest

from durax import storage
from durax.errors import InputError, RetryableError
from durax.storage import mounts
from tests import gcs

gcs_bucket = gcs.gcs_bucket


@pytest.mark.parametrize(
    "location", ["s3://bucket/run", "s3:/bucket/run", "https://host/run", "gs://", "gs:/bucket"]
)
def test_a_scheme_that_does_not_work_is_refused_and_nothing_is_made(
    location, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="neither a local path nor a gs://"):
        storage.make_folder(location)
    assert not os.listdir()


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


@pytest.mark.parametrize("name", ["run", "a b", "lr=1e-4#2", "what?x=1", "50%25", "[é]*"])
def test_every_client_sees_the_same_object(gcs_bucket, name):
    location = f"{gcs_bucket}/{name}/file"
    storage.make_folder(f"{gcs_bucket}/{name}")
    assert not storage.path(location).exists()
    storage.write_atomically(location, b"content")
    bucket, _ = storage.open_bucket(location)
    assert [blob.name for blob in bucket.list_blobs()] == [f"{name}/file"]
    assert storage.path(location).read_bytes() == b"content"


def test_a_listing_shows_what_another_client_wrote_since(gcs_bucket):
    storage.write_atomically(f"{gcs_bucket}/run/first", b"1")
    folder = storage.path(f"{gcs_bucket}/run")
    assert [file.name for file in folder.iterdir()] == ["first"]
    bucket, _ = storage.open_bucket(gcs_bucket)
    bucket.blob("run/second").upload_from_string(b"2")
    assert sorted(file.name for file in folder.iterdir()) == ["first", "second"]


def test_an_object_reads_like_a_file(gcs_bucket):
    content, path = bytes(range(256)) * 4, storage.path(f"{gcs_bucket}/folder/file")
    with pytest.raises(FileNotFoundError):
        path.open("rb")
    path.write_bytes(content)
    assert (path.stat().length, path.is_dir(), path.parent.is_dir()) == (1024, False, True)
    with path.open("rb") as file:
        file.seek(-24, os.SEEK_END)
        assert (file.read(4), file.tell(), file.read()) == (
            content[1000:1004],
            1004,
            content[1004:],
        )
        file.seek(0)
        assert file.read() == content
    path.unlink()
    assert not path.parent.exists()


def test_a_mistyped_bucket_is_named_and_not_created(gcs_bucket):
    for _ in range(2):
        with pytest.raises(InputError, match=f"can't write in {gcs_bucket}-typo/run"):
            storage.make_folder(f"{gcs_bucket}-typo/run")


def test_an_outage_at_start_up_is_worth_a_restart(gcs_bucket, monkeypatch):
    monkeypatch.setattr(storage.patience, "SECONDS_WITHOUT_DEADLINE", 0.1)
    gcs.emulator().fault = lambda request: "refuse"
    with pytest.raises(RetryableError, match="503"):
        storage.make_folder(f"{gcs_bucket}/run")


def test_a_child_process_reaches_the_emulator_with_tensorstore(gcs_bucket):
    program = """
        import sys, tensorstore
        tensorstore.KvStore.open(sys.argv[1] + "/").result()["key"] = b"value"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), gcs_bucket], check=True)
    assert storage.path(f"{gcs_bucket}/key").read_bytes() == b"value"


@pytest.mark.parametrize(("kind", "lasts"), [("ext4", True), ("fuse.gcsfuse", False)])
def test_only_a_disks_inodes_identify_a_file(tmp_path, monkeypatch, kind, lasts):
    status, table = tmp_path.stat(), tmp_path / "mountinfo"
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    table.write_text(f"9 1 999:1 / /a rw - fuse a rw\n8 1 {device} / /fuse rw - {kind} b rw\n")
    monkeypatch.setattr(mounts, "_MOUNT_TABLE", table)
    monkeypatch.setattr(mounts, "_is_fuse", mounts._is_fuse.__wrapped__)
    assert mounts.lasting_inode(status) == (status.st_ino if lasts else 0)
