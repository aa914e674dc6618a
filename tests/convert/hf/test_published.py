"""Real models, which the first run downloads."""

import json

import jax
import pyarrow.parquet
import pytest

from durax.cli.main import run_command
from durax.config import load_config
from durax.convert.architecture import differences
from durax.convert.hf.stored_tensors import stored_tensors
from durax.convert.resize import resize
from durax.convert.sources import open_weights
from durax.parallel.mesh import create_mesh
from durax.train.starting_point import find_start
from durax.train.teacher import Teacher
from tests.convert.hf import reference
from tests.convert.hf.reference import torch, transformers
from tests.helpers import TINY

pytestmark = pytest.mark.slow
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
PRESETS = {SMOL: "smollm2-135m", GPT2: "gpt2"}
PROMPT = "The capital of France is"
LENGTH = 256


@pytest.fixture(scope="module", params=[pytest.param(SMOL, marks=pytest.mark.long), GPT2])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def theirs(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture
def durax_says(name, tmp_path, capsys, monkeypatch):
    # Eight virtual devices would each gather their own copy of the weights.
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)

    def command(*arguments):
        settings = [f"load_parameters_path=hf://{name}", f"base_output_directory={tmp_path}"]
        settings += [f"{key}={TINY[key]}" for key in ("dtype", "jax_cache_dir")]
        assert run_command([*arguments, *settings, "matmul_precision=highest"]) == 0
        return capsys.readouterr().out

    return command


def test_the_preset_is_the_published_architecture(name):
    published = open_weights(f"hf://{name}", load_config()).adopt(load_config())
    assert not differences(published.model, load_config(model_name=PRESETS[name]).model)


def test_resize_and_a_teacher_take_an_address_on_the_hub(name, tmp_path):
    resize(load_config(load_parameters_path=f"hf://{name}", keep_layers=[0]), str(tmp_path))
    config = load_config(load_parameters_path=tmp_path, teacher_path=f"hf://{name}")
    student = find_start(config).config
    teacher = Teacher(student, create_mesh(student, jax.devices()[:1])).model.config
    assert student.model.num_layers == 1
    assert not differences(teacher, load_config(model_name=PRESETS[name]).model)


def test_the_loss_on_c4(theirs, durax_says, test_data, tmp_path):
    model, tokenizer = theirs
    texts = pyarrow.parquet.read_table(test_data / "c4/validation.parquet")["text"].to_pylist()
    documents = {text: [*tokenizer(text).input_ids, tokenizer.eos_token_id] for text in texts}
    # Documents that fit in a row are read whole by both sides.
    short = [text for text in texts if len(documents[text]) <= LENGTH][:8]
    (tmp_path / "c4.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in short))
    with torch.no_grad():
        rows = [torch.tensor([documents[text]]) for text in short]
        total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    targets = sum(row.numel() - 1 for row in rows)

    settings = f"max_target_length={LENGTH}", "packing=false", "per_device_batch_size=1"
    ours = json.loads(durax_says("eval", f"eval_files={tmp_path}/c4.jsonl", *settings))
    assert ours["eval/total_weights"] == targets > 500
    assert ours["eval/avg_loss"] == pytest.approx(total / targets, abs=1e-3)


def test_the_greedy_text(theirs, durax_says):
    model, tokenizer = theirs
    ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=16)
    ours = durax_says("generate", f"prompt={PROMPT}", "temperature=0", "max_new_tokens=16")
    assert ours == tokenizer.decode(ids[0]) + "\n"


def test_an_export_has_the_published_tensors(name, theirs, durax_says, tmp_path):
    out = tmp_path / "out"
    durax_says("export", f"--out={out}")
    published, exported = stored_tensors(f"hf://{name}"), stored_tensors(str(out))
    # GPT-2's file also holds each layer's causal mask.
    assert exported.keys() == {key for key in published if not key.endswith(".attn.bias")}
    for key, tensor in exported.items():
        assert (tensor.dtype, tensor.shape) == (published[key].dtype, published[key].shape)
        assert tensor.read().tobytes() == published[key].read().tobytes()
    assert type(reference.load_in_transformers(out)) is type(theirs[0])
    text = " 12 naïve <|endoftext|>\n\tcafés"
    assert (
        transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == theirs[1](text).input_ids
    )
