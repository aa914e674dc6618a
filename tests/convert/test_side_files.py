"""What a published model's side files say comes through import, training and export."""

import json
import shutil
import tempfile
from pathlib import Path

import jax
import pytest

import durax
from durax import storage
from durax.cli.main import run_command
from durax.convert.hf import weights
from tests.convert.hf import reference
from tests.convert.hf.reference import transformers
from tests.convert.hf.test_tokenizer import trained_json
from tests.gcs import gcs_bucket  # noqa: F401
from tests.helpers import tiny_arguments, tiny_config

CHAT = [{"role": "user", "content": "naïve"}]
SAMPLING = {
    "do_sample": True,
    "temperature": 0.6,
    "repetition_penalty": 1.1,
    "eos_token_id": [1, 400],
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    sizes = {"head_dim": 8, "intermediate_size": 64, "num_hidden_layers": 2}
    reference.save_tiny("qwen3", folder, vocab_size=404, eos_token_id=[1, 400], **sizes)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(trained_json(folder) / "tokenizer.json"),
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        truncation_side="left",
        model_max_length=777,
        chat_template={
            "default": "{% for m in messages %}¶{{ m.content }}<|end|>{% endfor %}",
            "tool_use": "tools: {{ messages[0].content }}",
        },
    )
    tokenizer.save_pretrained(folder)
    # As older releases of transformers saved added tokens: beside tokenizer.json, not in it.
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {"400": {"content": "<|end|>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"pad_token": {"content": "<s>"}}')
    transformers.GenerationConfig(**SAMPLING).save_pretrained(folder)
    return folder


def train(config):
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        trainer.fit()


def test_a_model_keeps_its_behaviour_after_its_source_is_gone(published, tmp_path):
    source, out = shutil.copytree(published, tmp_path / "source"), tmp_path / "out"
    run = {"load_parameters_path": source, "base_output_directory": tmp_path}
    sizes = [key for key in tiny_config(tmp_path).model.model_dump() if key.startswith("base_")]
    arguments = [a for a in tiny_arguments(tmp_path, **run) if a.split("=")[0] not in sizes]
    config = durax.config.load_config_from_arguments(arguments)
    train(config.replace(steps=1))
    shutil.rmtree(source)
    train(config.replace(steps=2))
    for _ in range(2):  # the second replaces the first, with its folder of templates
        assert run_command(["export", *arguments, "--out", str(out)]) == 0

    before, after = map(transformers.AutoTokenizer.from_pretrained, (published, out))
    for template in ("default", "tool_use"):
        ids = [t.apply_chat_template(CHAT, chat_template=template) for t in (before, after)]
        assert ids[0] == ids[1]
    assert after.apply_chat_template(CHAT)["input_ids"][-1] == 400
    for name in ("padding_side", "truncation_side", "model_max_length", "eos_token"):
        assert getattr(after, name) == getattr(before, name)
    assert after.pad_token == "<s>"
    generation = transformers.GenerationConfig.from_pretrained(out)
    assert {key: getattr(generation, key) for key in SAMPLING} == SAMPLING
    assert generation.suppress_tokens == [401, 402, 403]
    assert transformers.AutoConfig.from_pretrained(out).eos_token_id == [1, 400]


def test_a_borrowed_tokenizer_brings_its_template_but_not_its_models_sampling(published, tmp_path):
    tokenizer = shutil.copytree(published, tmp_path / "tokenizer")
    arguments = tiny_arguments(tmp_path, tokenizer_path=tokenizer)
    config = durax.config.load_config_from_arguments(arguments)
    train(config.replace(steps=1))
    shutil.rmtree(tokenizer)
    train(config.replace(steps=2))
    assert run_command(["export", *arguments, "--out", str(tmp_path / "out")]) == 0
    template = (tmp_path / "out" / "chat_template.jinja").read_bytes()
    assert template == (published / "chat_template.jinja").read_bytes()
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (bool(generation.do_sample), generation.eos_token_id) == (False, 1)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 32


def test_an_export_to_a_bucket_keeps_one_file_of_tensors_at_a_time_on_disk(
    published,
    tmp_path,
    monkeypatch,
    gcs_bucket,  # noqa: F811
):
    on_disk, save_file = [], weights.save_file

    def save_and_count(*arguments, **options):
        save_file(*arguments, **options)
        on_disk.append(len(list(tmp_path.rglob("*.safetensors"))))

    monkeypatch.setattr(weights, "save_file", save_and_count)
    monkeypatch.setattr(weights, "MAX_FILE_BYTES", 50_000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    out = f"{gcs_bucket}/model"
    assert run_command(["export", f"load_parameters_path={published}", "--out", out]) == 0
    assert len(on_disk) > 2 and set(on_disk) == {1}
    names = storage.names(out)
    assert sum(Path(name).suffix == ".safetensors" for name in names) == len(on_disk)
    assert "chat_template.jinja" in names
