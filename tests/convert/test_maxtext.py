"""Checkpoints that real MaxText wrote, against the losses that it logged from them.

Four are in maxtext.zip. The others are long tests, for which DURAX_MAXTEXT_CHECKPOINTS names an
archive that record_maxtext.py wrote.
"""

import dataclasses
import json
import os
import shutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import durax
from durax import storage
from durax.config import load_config_from_arguments
from durax.convert.sources import open_weights
from durax.data.batch import Batch
from durax.model import Model
from durax.parallel.mesh import create_mesh
from durax.train.starting_point import find_start
from durax.train.step import TrainStep
from tests.convert.record_maxtext import CASES, SAVED_STEP
from tests.helpers import losses, start_job

UPDATES = SAVED_STEP + 1
IN_THE_PROJECT = ("llama3.1", "qwen2.5", "qwen3-yarn", "gemma2")
# Where the same model takes other arguments here.
OURS = {
    "gemma2": "base_num_decoder_layers=4",
    "gemma2-unscanned": "base_num_decoder_layers=4",
    "gemma": "model_name=default mlp_activations=gelu,linear logits_via_embedding=true "
    "normalization_layer_epsilon=1e-6",
}


@dataclasses.dataclass
class Case:
    name: str
    run: Path

    def __post_init__(self):
        facts = json.loads((self.run / "facts.json").read_text())
        self.arguments, self.losses = facts["arguments"], facts["losses"]
        self.tokens = np.array(facts["tokens"], np.int32)
        self.items = self.run / "checkpoints" / str(SAVED_STEP) / "items"

    def config(self, without=(), **settings):
        words = [*self.arguments, *OURS.get(self.name, "").split(), "global_batch_size=2"]
        chosen = dict(word.split("=") for word in words) | settings
        chosen = {key: value for key, value in chosen.items() if key not in without}
        return load_config_from_arguments([f"{key}={value}" for key, value in chosen.items()])

    @property
    def batch(self):
        inputs, targets = self.tokens[:, :-1], self.tokens[:, 1:]
        positions = np.broadcast_to(np.arange(16, dtype=np.int32), inputs.shape)
        return Batch(
            inputs=inputs, targets=targets, segment_ids=np.ones_like(inputs), positions=positions
        )

    def load(self, location=None, devices=1, **settings):
        config = self.config(load_parameters_path=location or self.items, **settings)
        weights = open_weights(config.load_parameters_path, config)
        config = weights.adopt(config)
        model = Model(config, create_mesh(config, jax.devices()[:devices]))
        return config, weights.load(model.template)

    def loss(self, config, params):
        if config.logits_via_embedding:
            config, params = with_maxtexts_tied_head(config, params)
        model = Model(config, create_mesh(config, jax.devices()[:1]))
        with model.context():
            return float(jax.jit(model.loss)(params, self.batch)[0]) / self.batch.targets.size


def with_maxtexts_tied_head(config, params):
    """MaxText rounds a tied head to bfloat16, whatever the dtype. That moves these losses 4e-4."""
    root = config.base_emb_dim**0.5
    stored = params["embedding"]["tokens"] * (root if config.scale_embeddings else 1)
    head = np.array(stored).astype(jax.numpy.bfloat16).astype(np.float32)
    head /= root if config.scale_embeddings or config.normalize_embedding_logits else 1
    return config.replace(logits_via_embedding=False), params | {"head": {"kernel": head}}


@pytest.fixture
def unpack(tmp_path):
    def case(name):
        archive = Path(__file__).with_name("maxtext.zip")
        if name not in IN_THE_PROJECT:
            archive = os.environ.get("DURAX_MAXTEXT_CHECKPOINTS")
        if not archive:
            pytest.skip("set DURAX_MAXTEXT_CHECKPOINTS to an archive from record_maxtext.py")
        with zipfile.ZipFile(archive) as files:
            files.extractall(tmp_path, [n for n in files.namelist() if n.startswith(f"{name}/")])
        return Case(name, tmp_path / name)

    return case


def cases(*names):
    marks = {name: () if name in IN_THE_PROJECT else pytest.mark.long for name in names}
    return [pytest.param(name, marks=marks[name]) for name in names]


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(first), jax.device_get(second))


@pytest.mark.parametrize("name", cases(*CASES))
def test_the_same_tokens_give_the_same_loss(name, unpack):
    case = unpack(name)
    assert case.loss(*case.load()) == pytest.approx(case.losses[UPDATES], abs=1e-5)


@pytest.mark.parametrize("name", cases("llama3.1", "llama2-unscanned", "gemma2"))
def test_the_moments_give_maxtexts_next_update(name, unpack):
    case = unpack(name)
    start = find_start(case.config(load_full_state_path=case.items))
    step = TrainStep(start.config, create_mesh(start.config, jax.devices()[:1]))
    state, number, _ = start.load(step)
    assert number == state["step"] == state["opt_state"]["count"] == UPDATES
    before = jax.tree.map(np.array, state["params"])
    batch = jax.tree.map(lambda x: x[None], case.batch)
    after = jax.tree.map(
        np.array, step.lower().compile()(state, batch, np.float32(0.03))[0]["params"]
    )

    # Adam moves every weight by the same amount, however large a constant is folded into it.
    def stretch(old, new, factor):
        new[...] = old + factor * (new - old)

    queries = (p["layers"]["attention"]["qkv"]["kernel"][..., :-2, :] for p in (before, after))
    stretch(*queries, 6**0.5)
    if name == "gemma2":
        stretch(before["embedding"]["tokens"], after["embedding"]["tokens"], 8**-0.5)
    # MaxText's gradient of a tied head passes through bfloat16, and ours doesn't.
    error = 1e-3 if start.config.logits_via_embedding else 1e-5
    assert case.loss(start.config, after) == pytest.approx(case.losses[UPDATES + 1], abs=error)


def test_a_run_goes_on_along_maxtexts_curve_and_then_needs_it_no_more(unpack, tmp_path, caplog):
    caplog.set_level("INFO")
    case = unpack("qwen2.5")
    config = case.config(
        load_full_state_path=case.items,
        base_output_directory=tmp_path,
        dataset_type="files",
        max_target_length=16,
        allow_data_change=True,
        add_bos=False,
        add_eos=False,
        eval_interval=-1,
        enable_tensorboard=False,
        jax_cache_dir="",
    )
    for steps in (6, 8):
        options = {"data": case.tokens.tolist(), "devices": jax.devices()[:1]}
        with durax.Trainer(config.replace(steps=steps), **options) as trainer:
            trainer.fit()
        shutil.rmtree(case.run, ignore_errors=True)
    expected = dict(enumerate(case.losses[UPDATES:], UPDATES + 1))
    assert losses(tmp_path / "default") == pytest.approx(expected, abs=1e-4)
    assert "the data starts from the beginning" in caplog.text


def test_a_mesh_gets_the_same_weights_from_any_name_of_the_checkpoint(unpack):
    case = unpack("gemma2")
    expected = case.load()[1]
    mesh = {"ici_tensor_parallelism": 2, "global_batch_size": 4}
    for location in (case.items.parent, case.run / "checkpoints", case.run):
        params = case.load(location, devices=8, **mesh)[1]
        assert not params["layers"]["attention"]["qkv"]["kernel"].is_fully_replicated
        assert_same(params, expected)


@pytest.mark.long
def test_two_processes_go_on_as_one_does(unpack, tmp_path):
    case, found = unpack("llama3.1"), []
    for processes in (1, 2):
        run = f"run_name={processes} base_output_directory={tmp_path} global_batch_size=2"
        asked = f"load_full_state_path={case.items} eval_interval=-1 jax_cache_dir="
        job = start_job("train", *case.arguments, *run.split(), *asked.split(), processes=processes)
        outputs = [process.communicate(timeout=240) for process in job]
        assert [process.returncode for process in job] == [0] * processes, outputs
        found.append(losses(tmp_path / str(processes)))
    assert list(found[0]) == [5, 6, 7, 8]
    assert found[1] == pytest.approx(found[0], abs=1e-4)


def test_a_checkpoint_in_a_bucket_with_an_unfinished_one_after_it(unpack, bucket):
    case = unpack("qwen2.5")
    for file in filter(Path.is_file, case.run.rglob("*")):
        storage.write_atomically(f"{bucket}/{file.relative_to(case.run)}", file.read_bytes())
    storage.write_atomically(f"{bucket}/checkpoints/9/items/_METADATA", b"{")
    assert_same(case.load(bucket)[1], case.load()[1])


def test_maxtexts_own_preset_outlasts_a_resume(unpack, caplog):
    caplog.set_level("INFO")
    case = unpack("llama3.1")  # its arrays are also a Mistral's
    config = case.config(model_name="mistral-7b", load_parameters_path=case.items)
    first = find_start(config).config
    assert (config.rope_max_timescale, first.rope_max_timescale) == (1e4, 1e6)
    assert "as MaxText's own mistral-7b does" in caplog.text
    assert find_start(config, first.values()).config.model == first.model


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama3.1", {"base_emb_dim": 16}, "base_emb_dim=16.*has a width of 8"),
        ("llama3.1", {"base_mlp_dim": 16}, r"layers/mlp/down/kernel the shape \(2, 12, 8\)"),
        ("llama3.1", {"vocab_size": 40}, "has vocab_size=32"),
        ("llama3.1", {"use_qk_norm": True}, "nothing for this model's layers/attention/key_norm"),
        ("qwen2.5", {"attention_bias": False}, "qkv/bias, which this model lacks"),
        ("gemma2", {"base_num_decoder_layers": 2}, "has 4 layers.*in pairs"),
        ("qwen2.5", {"attn_logits_soft_cap": 5}, "attn_logits_soft_cap=5.* doesn't compute with"),
        ("llama3.1", {"rope_type": "default"}, "rope_type=default.* doesn't compute with"),
        ("qwen2.5", {"use_ema_weights": True}, "holds no moving average"),
    ],
)
def test_a_config_of_another_model_is_named(name, settings, message, unpack):
    with pytest.raises(durax.InputError, match=message):
        unpack(name).load(without=["override_model_config"], **settings)


def test_another_optimizer_is_pointed_to_the_weights_alone(unpack):
    case = unpack("qwen2.5")
    with pytest.raises(durax.ConfigError, match=r"opt_type=muon.*load_parameters_path"):
        find_start(case.config(load_full_state_path=case.items, opt_type="muon"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"without": ["learning_rate", "steps"]}, "defaults are steps=150001 learning_rate=3e-05"),
        ({"dataset_type": "files"}, "place in the data .* allow_data_change=true"),
    ],
)
def test_what_a_full_state_does_not_record_has_to_be_given(settings, message, unpack):
    case = unpack("qwen2.5")
    with pytest.raises(durax.ConfigError, match=message):
        find_start(case.config(load_full_state_path=case.items, **settings))


def test_fused_heads_that_a_mesh_split_are_refused(unpack):
    case = unpack("qwen2.5")
    for name, old, new in [
        ("_METADATA", '"key": "out"', '"key": "qkv_proj"'),
        ("_sharding", "1, 1, 1, 1]", "2, 1, 1, 1]"),  # the fourth axis from the end is `tensor`
    ]:
        (case.items / name).write_text((case.items / name).read_text().replace(old, new))
    with pytest.raises(durax.InputError, match="both fused_qkv and tensor parallelism"):
        case.load()


@pytest.mark.parametrize("lost", ["d", "ocdbt.process_0", "_METADATA", "manifest.ocdbt"])
def test_a_partial_copy_is_never_read_as_zeros(lost, unpack):
    case = unpack("gemma2")
    (case.items / lost).rename(case.run / "elsewhere")
    with pytest.raises(durax.InputError, match="damaged or incomplete"):
        case.load(case.items.parent)


@pytest.mark.long
def test_resize_takes_the_depth_from_the_arrays(unpack, tmp_path, durax_says):
    case = unpack("qwen2.5")
    changes = "base_num_decoder_layers=5", "num_experts=2"
    durax_says("resize", case.items, *case.arguments, *changes, "--out", tmp_path / "resized")
    settings = {"base_num_decoder_layers": 5, "num_experts": 2, "load_balance_loss_weight": 0}
    loss = case.loss(*case.load(tmp_path / "resized", **settings))
    assert loss == pytest.approx(case.losses[UPDATES], abs=1e-5)


def test_a_teacher_goes_by_the_runs_keys_or_has_to_be_copied(unpack):
    case = unpack("qwen2.5")
    config, params = case.load(teacher_path=case.items)
    mesh = create_mesh(config, jax.devices()[:1])
    taught = TrainStep(config, mesh).teacher.load()[0]
    jax.tree.map(np.testing.assert_array_equal, taught, params)
    for other in {"base_num_decoder_layers": 1}, {"load_parameters_path": "other"}:
        with pytest.raises(durax.InputError, match="Copy it by `durax resize"):
            TrainStep(config.replace(**other), mesh)
