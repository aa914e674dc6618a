import errno
import hashlib
import json
import os
import shutil

import jax
import jax.numpy as jnp
import pytest

from durax import storage
from durax.checkpoint import manifest, store
from durax.checkpoint.manifest import Manifest
from durax.checkpoint.reading import open_checkpoint
from durax.errors import DamageError, DuraxError, InputError, RetryableError
from durax.storage.disk import Disk
from tests.checkpoint.support import (
    Job,
    assert_same,
    flip_bit,
    largest_file,
    make_state,
    saved_run,
    template_of,
)

DAMAGE = {
    "flipped": flip_bit,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "missing": os.unlink,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_to_any_file_falls_back_to_the_save_before(tmp_path, kind):
    original = saved_run(tmp_path / "original", 1, 2) / "2"
    names = [path.relative_to(original) for path in original.rglob("*") if path.is_file()]
    assert len(names) >= 8
    for number, name in enumerate(names):
        copy = shutil.copytree(tmp_path / "original", tmp_path / str(number))
        DAMAGE[kind](copy / "default/checkpoints/2" / name)
        job = Job(copy)
        assert_same(job.restore().state, make_state(1))
        assert [event["step"] for event in job.events("corrupt")] == [2], name
        assert job.names() == {"1", "2.corrupt"}


def test_a_damaged_step_can_be_saved_and_set_aside_again(tmp_path):
    folder = saved_run(tmp_path, 1, 2)
    for _ in range(2):
        flip_bit(largest_file(folder / "2"))
        job = Job(tmp_path, max_num_checkpoints_to_keep=2)
        assert job.restore().step == 1
        job.save(2)
    assert job.names() == {"1", "2", "2.corrupt", "2.corrupt-2"}
    assert_same(Job(tmp_path).restore().state, make_state(2))


def test_with_no_good_save_left_the_run_never_starts_from_nothing(tmp_path):
    folder = saved_run(tmp_path, 1, 2)
    flip_bit(largest_file(folder / "1"))
    flip_bit(folder / "2/durax.json")
    for _attempt in range(2):
        with pytest.raises(DuraxError, match=r"no good checkpoint.*1.corrupt, 2.corrupt") as caught:
            Job(tmp_path).restore()
        assert caught.value.exit_code == 1


def test_a_checkpoint_under_another_steps_name_is_not_taken_for_it(tmp_path):
    folder = saved_run(tmp_path, 1)
    shutil.copytree(folder / "1", folder / "5")
    job = Job(tmp_path)
    assert job.restore().step == 1
    assert job.events("corrupt")[0]["cause"] == "it holds step 1"


def test_files_that_people_leave_are_harmless(tmp_path):
    folder = saved_run(tmp_path, 1)
    for name in (".DS_Store", "notes.unfinished", "1/.DS_Store", "1/d/Thumbs.db"):
        (folder / name).write_text("mine")
    job = Job(tmp_path)
    assert job.restore().step == 1
    assert job.names() == {"1", ".DS_Store", "notes.unfinished"}


def test_what_a_killed_job_left_is_cleared(tmp_path):
    folder = saved_run(tmp_path, 1, 2, 3)
    (folder / "3").rename(folder / "3.0a1b2c3d.unfinished")  # killed before the commit
    (folder / "2").rename(folder / "2.replaced")  # killed while it wrote step 2 again
    shutil.copytree(folder / "1", folder / "1.replaced")  # killed just after it had
    job = Job(tmp_path)
    assert_same(job.restore().state, make_state(2))
    assert (job.names(), job.events("corrupt")) == ({"1", "2"}, [])


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Disk, "names"), (Disk, "sizes"), (Disk, "read"), (store, "open_arrays")],
)
def test_a_storage_error_is_retried_and_is_never_damage(
    tmp_path, monkeypatch, full_retries, owner, name
):
    folder, real, failures = saved_run(tmp_path, 1, 2), getattr(owner, name), []

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(owner, name, flaky)
    failures += [OSError(errno.EIO, "Input/output error")] * 2
    assert Job(tmp_path).restore().step == 2
    failures += [OSError(errno.EIO, "Input/output error")] * 100
    with storage.retry_limit(0.1), pytest.raises(RetryableError, match="Input/output error"):
        Job(tmp_path).restore()
    assert sorted(os.listdir(folder)) == ["1", "2"]


def test_every_flipped_bit_of_a_manifest_is_damage():
    content = Manifest(1, ["best"], {"a": 1e-9}, 2.5, 0.0, {"é": None}, {}, {}, {}).encode()
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamageError):
            Manifest.decode(bytes(damaged), "here")


def test_a_newer_format_is_refused_by_name_and_left_alone(tmp_path, monkeypatch):
    saved_run(tmp_path, 1)
    with monkeypatch.context() as future:
        future.setattr(manifest, "FORMAT_VERSION", 2)
        Job(tmp_path / "later").save(2)
    (tmp_path / "later/default/checkpoints/2").rename(tmp_path / "default/checkpoints/2")
    job = Job(tmp_path)
    with pytest.raises(InputError, match="format 2, and this Durax reads up to 1"):
        job.restore()
    assert job.names() == {"1", "2"}


def test_the_manifest_is_what_the_format_documents(tmp_path):
    folder = saved_run(tmp_path, 1) / "1"
    fields = json.loads((folder / "durax.json").read_text())
    stated = fields.pop("sha256")
    assert stated == hashlib.sha256(json.dumps(fields).encode()).hexdigest()
    names = "step reasons metrics time backup_timer_start config progress arrays files".split()
    assert list(fields) == ["format_version", *names]
    assert fields["arrays"]["params.table"].keys() == {"shape", "dtype", "checksum"}


def test_another_programs_checkpoints_are_refused_and_left_alone(tmp_path):
    (tmp_path / "default/checkpoints/0/items").mkdir(parents=True)
    job = Job(tmp_path)
    with pytest.raises(InputError, match="another program's checkpoint"):
        job.restore()
    assert job.names() == {"0"}


@pytest.mark.parametrize("place", ["default", "default/checkpoints/", "default/checkpoints/2"])
def test_parameters_alone_load_from_a_run_or_a_checkpoint(tmp_path, place):
    saved_run(tmp_path, 1, 2)
    wanted = {"params": make_state(2)["params"]}
    assert_same(open_checkpoint(f"{tmp_path}/{place}").load(template_of(wanted)), wanted)


def test_parameters_load_in_another_type_but_not_in_another_shape(tmp_path):
    saved = open_checkpoint(saved_run(tmp_path, 1))
    wanted = {"params": {"kernel": make_state(1)["params"]["kernel"].astype(jnp.bfloat16)}}
    unplaced = {"params": {"kernel": jax.ShapeDtypeStruct((2, 32, 48), jnp.bfloat16)}}
    assert_same(saved.load(unplaced), wanted)
    with pytest.raises(InputError, match=r"params.scale with shape \(24,\), not \(3,\)"):
        saved.load(template_of({"params": {"scale": jnp.zeros(3)}}))
    with pytest.raises(InputError, match=r"holds no params.bias"):
        saved.load(template_of({"params": {"bias": jnp.zeros(3)}}))


def test_a_reader_takes_no_older_weights_unasked_and_changes_nothing(tmp_path):
    folder, template = saved_run(tmp_path, 1, 2), template_of(make_state(0))
    for damage in (flip_bit, os.unlink):
        damage(largest_file(folder / "2"))
        with pytest.raises(DamageError, match=r"checkpoints/2 is damaged.* name .*checkpoints/1"):
            open_checkpoint(folder.parent).load(template)
        with pytest.raises(DamageError, match="checkpoints/2 is damaged"):
            open_checkpoint(folder / "2").load(template)
    saved = open_checkpoint(folder / "1")
    assert_same(saved.load(template), make_state(1))
    assert (saved.info.step, saved.progress) == (1, {"rows": 8})
    assert sorted(os.listdir(folder)) == ["1", "2"]


def test_a_reader_names_a_place_without_checkpoints(tmp_path):
    with pytest.raises(InputError, match="nowhere is no checkpoint"):
        open_checkpoint(tmp_path / "nowhere")
