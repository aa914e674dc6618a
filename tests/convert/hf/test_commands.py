"""`durax eval`, `generate` and `export`, on runs that really trained."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import durax
from durax import storage
from durax.checkpoint.lock import RunLock
from durax.config import load_config_from_arguments
from tests.convert.hf import reference
from tests.convert.hf.reference import torch, transformers
from tests.convert.hf.test_tokenizer import LINES, trained_json
from tests.helpers import read_lines, start_job, tiny_arguments

GREEDY = ["prompt=def é", "temperature=0", "max_new_tokens=12"]


class Trained:
    def __init__(self, folder, devices=1, **settings):
        for name, lines in {"train": LINES[:600], "eval": LINES[600:620]}.items():
            (folder / f"{name}.txt").write_text("\n".join(lines))
        files = {"dataset_type": "files", "train_files": "train.txt", "eval_files": "eval.txt"}
        self.arguments = tiny_arguments(
            folder, dataset_path=folder, steps=4, eval_interval=2, **files | settings
        )
        self.folder = folder / "default"
        self.config_file = self.folder / "config.yml"
        config = load_config_from_arguments(self.arguments)
        with durax.Trainer(config, devices=jax.devices()[:devices]) as trainer:
            trainer.fit()
            self.params = jax.device_get(trainer.get_params())

    def logged_loss(self, step):
        lines = read_lines(self.folder / "metrics.jsonl")
        return next(line["eval/avg_loss"] for line in lines if line["step"] == step)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"ici_tensor_parallelism": 2, "logits_via_embedding": True, "vocab_size": 264}
    return Trained(tmp_path_factory.mktemp("run"), devices=2, checkpoint_period=2, **settings)


def loss_in(output):
    return pytest.approx(json.loads(output.splitlines()[-1])["eval/avg_loss"], abs=1e-5)


def greedy_text_of_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("def é", return_tensors="pt")
    ids = reference.load_in_transformers(folder).generate(**prompt, max_new_tokens=12)
    return tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_the_commands_work_beside_a_live_run_and_leave_it_as_it_is(run, durax_says, tmp_path):
    lock = RunLock(str(run.folder))
    lock.acquire()
    try:
        before = contents(run.folder)
        assert loss_in(durax_says("eval", *run.arguments)) == run.logged_loss(4)
        text = durax_says("generate", *run.arguments, *GREEDY)
        assert durax_says("export", *run.arguments, "--out", tmp_path) == f"{tmp_path}\n"
        assert contents(run.folder) == before
    finally:
        lock.release()
    assert text == greedy_text_of_transformers(tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert generation.suppress_tokens == list(range(258, 264))
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_a_checkpoint_brings_its_model_and_its_evaluation_data(run, durax_says, tmp_path):
    asked = f"load_parameters_path={run.folder}/checkpoints/2"
    output = durax_says("eval", asked, f"base_output_directory={tmp_path}", "jax_cache_dir=")
    assert loss_in(output) == run.logged_loss(2) != run.logged_loss(4)


def test_the_config_of_a_moved_run_from_other_hardware(run, durax_says, tmp_path, caplog):
    caplog.set_level("INFO")
    moved = shutil.copytree(run.folder, tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints" / "4")
    output = durax_says("eval", moved / "config.yml", "ici_data_parallelism=64")
    assert loss_in(output) == run.logged_loss(2)
    assert "mesh doesn't fit" in caplog.text


def test_sampling_follows_the_seed(run, durax_says):
    texts = [
        durax_says(
            "generate", run.config_file, "prompt=", "max_new_tokens=40", f"init_weights_seed={seed}"
        )
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]
    assert durax_says("generate", run.config_file, "prompt=a=b", "max_new_tokens=0") == "a=b\n"
    assert "should be UTF-8" in durax_says("generate", run.config_file, "prompt=\udcff", code=2)


@pytest.mark.slow
def test_a_run_that_began_from_hugging_face_outlives_its_source(durax_says, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    original = reference.save_tiny(
        "qwen3", source, vocab_size=400, head_dim=8, intermediate_size=64, num_hidden_layers=2
    )
    trained_json(source)
    run = Trained(tmp_path, load_parameters_path=source)
    shutil.rmtree(source)

    # The training command's own arguments mean the result, not the starting point.
    assert loss_in(durax_says("eval", *run.arguments)) == run.logged_loss(4)
    durax_says("export", run.config_file, "--out", out)
    embedding = load_file(out / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_array_equal(embedding, run.params["embedding"]["tokens"])
    assert not torch.equal(torch.tensor(embedding), original.get_input_embeddings().weight)
    assert durax_says("generate", run.config_file, *GREEDY) == greedy_text_of_transformers(out)

    # Another spelling of the same tokenizer is no contradiction. Another tokenizer is.
    durax_says("export", run.config_file, f"tokenizer_path={out}", "--out", tmp_path / "again")
    error = durax_says("generate", run.config_file, "tokenizer_path=bytes", code=2)
    assert "has another tokenizer" in error


@pytest.mark.slow
def test_a_run_on_token_files_has_the_tokenizer_that_the_user_names(durax_says, tmp_path):
    np.arange(400, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    np.arange(99, dtype=np.uint16).tofile(tmp_path / "val.bin")
    ids = {"token_dtype": "uint16", "document_separator_id": -1}
    run = Trained(tmp_path, train_files="ids.bin", eval_files="val.bin", **ids)
    durax_says("export", run.config_file, "--out", tmp_path / "out")
    assert not list((tmp_path / "out").glob("tokenizer*"))
    named = f"tokenizer_path={trained_json(tmp_path)}/tokenizer.json"
    durax_says("export", run.config_file, named, "--out", tmp_path / "out")
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 400


def test_an_export_replaces_an_earlier_one(run, durax_says, tmp_path):
    durax_says("export", run.config_file, "--out", tmp_path)
    (tmp_path / ".durax-draft-of-a-killed-export").mkdir()
    names = {file.name for file in tmp_path.glob("[!.]*")}
    durax_says("export", run.config_file, "--out", tmp_path, "--dtype", "bfloat16")
    assert {file.name for file in tmp_path.iterdir()} == names
    assert reference.load_in_transformers(tmp_path, "auto").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("exported_before", "name", "content", "message"),
    [
        (False, "config.json", "{}", "holds config.json"),
        (True, "notes.txt", "mine", "holds notes.txt"),
        (True, "config.json", "{}", "holds config.json"),
        (True, "durax_export.json", '{"format_version": 2, "files": {}}', "export format 2"),
    ],
)
def test_an_export_overwrites_nothing_else(
    exported_before, name, content, message, run, durax_says, tmp_path
):
    if exported_before:
        durax_says("export", run.config_file, "--out", tmp_path)
    (tmp_path / name).write_text(content)
    before = contents(tmp_path)
    assert message in durax_says("export", run.config_file, "--out", tmp_path, code=2)
    assert "is a file" in durax_says("export", run.config_file, "--out", tmp_path / name, code=2)
    assert contents(tmp_path) == before


def test_an_export_to_a_bucket(run, durax_says, tmp_path, bucket):
    for out in (f"{bucket}/model", f"{bucket}/model"):
        durax_says("export", run.config_file, "--out", out)
    durax_says("export", f"load_parameters_path={out}", "--out", tmp_path)
    for name in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / name).read_bytes() == storage.read(f"{out}/{name}")


@pytest.mark.parametrize("command", [["eval"], ["generate"], ["export", "--out=unused"]])
def test_a_run_without_a_checkpoint_is_named(command, durax_says, tmp_path):
    error = durax_says(*command, *tiny_arguments(tmp_path), code=2)
    assert f"the run {tmp_path}/default has no checkpoint" in error
    assert not contents(tmp_path)


@pytest.mark.slow
def test_two_processes_print_one_answer(run, durax_says):
    def outputs(*arguments):
        job = start_job(*arguments, "ici_tensor_parallelism=1")
        results = [process.communicate(timeout=240) for process in job]
        assert [process.returncode for process in job] == [0, 0], results
        return [out for out, _ in results]

    first, second = outputs("eval", run.config_file)
    assert (loss_in(first), second) == (run.logged_loss(4), "")
    text = durax_says("generate", run.config_file, *GREEDY)
    assert outputs("generate", run.config_file, *GREEDY) == [text, ""]
