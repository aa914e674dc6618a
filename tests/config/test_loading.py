import codecs
import io
import pickle
import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from durax import ConfigError, load_config, storage
from durax.cli.main import run_command
from durax.config import load_config_from_arguments
from durax.config.files import MAX_FILE_BYTES
from durax.config.schema import SECTION_OF_KEY
from tests.helpers import ROOT


def write(path, text):
    path.write_text(text)
    return str(path)


def test_base_yml_explains_every_key_of_the_schema():
    explained = re.findall(r"^(\w+): .* # \S.*$", (ROOT / "base.yml").read_text(), re.MULTILINE)
    assert sorted(explained) == sorted(SECTION_OF_KEY)


def test_later_layers_win(tmp_path, monkeypatch):
    write(tmp_path / "parent.yml", "model_name: llama2-7b\nhead_dim: 16\nsteps: 1\nlog_period: 1\n")
    child = write(
        tmp_path / "child.yml", "base_config: parent.yml\nsteps: 2\nlog_period: 2\ntop_k: 2"
    )
    monkeypatch.setenv("M_LOG_PERIOD", "3")
    monkeypatch.setenv("M_TOP_K", "3")
    config = load_config_from_arguments([child, "top_k=4"])
    assert (config.base_emb_dim, config.head_dim) == (4096, 16)
    assert (config.steps, config.log_period, config.top_k) == (2, 3, 4)
    assert f"steps: 2  # {child}:2\n" in config.to_yaml()


def test_naming_base_yml_does_not_undo_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("base.yml", model_name="llama2-7b").base_emb_dim == 4096


def test_a_short_file_named_base_yml_wins_over_its_preset(tmp_path):
    path = write(tmp_path / "base.yml", "model_name: llama2-7b\nbase_num_decoder_layers: 4\n")
    assert load_config(path).base_num_decoder_layers == 4


def test_a_file_in_a_bucket_can_build_on_a_bundled_one(bucket):
    storage.write_atomically(f"{bucket}/run.yml", b"base_config: shared.yml\nsteps: 7\n")
    storage.write_atomically(f"{bucket}/shared.yml", b"base_config: base.yml\ntop_k: 2\n")
    assert load_config(f"{bucket}/run.yml") == load_config(steps=7, top_k=2)


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("learning_rate", "1e-4", 1e-4),
        ("steps", "1e5", 100_000),
        ("steps", "10_000", 10_000),
        ("packing", "False", False),
        ("num_epoch", "None", None),
        ("adamw_mask", "[a,b]", ("a", "b")),
        ("run_name", "0123", "0123"),
        ("run_name", "no", "no"),
        ("prompt", "a=b", "a=b"),
        ("scan_layers", "true", True),
        ("remat_policy", "none", "none"),
        ("remat_policy", "None", "none"),
        ("quantization", "False", ""),
        ("enable_diloco", "None", False),
        ("record_internal_nn_metrics", "True", 1),
        ("dtype", "bf16", "bfloat16"),
        ("mu_dtype", "BF16", "bfloat16"),
        ("opt_type", "AdamW", "adamw"),
        ("opt_type", "Adam", "adamw"),
        ("mlp_activations", "[SiLU, Linear]", ("silu", "linear")),
        ("eval_tasks", "a.jsonl;b.parquet", ("a.jsonl", "b.parquet")),
    ],
)
def test_values_mean_what_was_typed(tmp_path, key, typed, meant):
    in_file = load_config(write(tmp_path / "run.yml", f"{key}: {typed}\n"))
    for config in (in_file, load_config_from_arguments([f"{key}={typed}"])):
        assert getattr(config, key) == meant
        assert type(getattr(config, key)) is type(meant)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("learning_rte=1", r"learning_rte.*command line.*did you mean `learning_rate`"),
        ("steps=1.5", r"steps=1.5.*whole number"),
        ("learning_rate=nan", r"learning_rate=nan.*finite"),
        ("dtype=bfloat", r"dtype=bfloat.*did you mean `bfloat16`"),
        ("model_name=lama2-7b", r"did you mean `llama2-7b`"),
        ("base_num_kv_heads=3", r"base_num_query_heads=4.*base_num_kv_heads=3.*divide"),
        ("ici_tensor_parallelism=3", r"ici_tensor_parallelism=3.*doesn't divide"),
        ("quantize_kvcache=true", r"not supported. Use dtype=bfloat16"),
        ("dataset_type=tfds", r"not supported. Use dataset_type=files"),
        ("base_output_directory=az://bucket", r"az:// is not supported"),
        ("base_output_directory=gs:/bucket", r"gs:/ is not supported"),
        ("run_name=../other", r"run_name.*plain name"),
        ("data_encoding=utf-9", r"data_encoding=utf-9.*no such text encoding"),
        ("trainable_parameters_mask=(", r"no regular expression"),
        ("local_checkpoint_period=5", r"local_checkpoint_directory.*need a folder"),
        ("shared_experts=1", r"shared_experts=1.*needs num_experts above 1"),
        ("phases=[warmup]", r"phases=.*such as \[\{name: main"),
        ("phases=[{name: a, stepz: 1}]", r"phase `a`.*did you mean `steps`"),
        ("missing.yml", r"missing.yml doesn't exist"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(argument, message):
    with pytest.raises(ConfigError, match=message):
        load_config_from_arguments([argument])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1\nlog_period: 2\nsteps: 3\n", r"`steps` is set twice, at .*:1 and .*:3"),
        ("base_config: run.yml\n", "cycle"),
        ("\nstepz: 1\n", r"run.yml:2.*did you mean `steps`"),
        ("steps: [1\n", r"run.yml:1 is not valid YAML"),
        ("train_files: *.jsonl\n", r"run.yml:1 .*single quotes"),
        ("steps=1\n", "key: value"),
        ("steps: 1\n---\nsteps: 2\n", r"run.yml:3 begins a second YAML document"),
        (f"a: &a [{'x,' * 99}]\nb: &b [{'*a,' * 99}]\nc: [{'*b,' * 99}]\n", "aliases"),
        ("config_version: 3\n", "Upgrade Durax"),
        ("#" * (MAX_FILE_BYTES + 1), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write(tmp_path / "run.yml", text))


@pytest.mark.parametrize(
    "text", ["---\nsteps: 7\n---\n", "steps: 7\n---\n# end\n", "steps: 7\n...\n"]
)
def test_document_marks_around_the_settings_change_nothing(tmp_path, text):
    assert load_config(write(tmp_path / "run.yml", text)) == load_config(steps=7)


def test_all_the_mistakes_are_reported_at_once(tmp_path):
    text = "stepz: 1\ndtype: bfloat\nhead_dim: x\nhead_dim: y\nbase_num_kv_heads: 3\nmoba: true\n"
    arguments = [write(tmp_path / "run.yml", text), "learning_rate=-1", "model_name=lama2-7b"]
    with pytest.raises(ConfigError, match="the config has 8 mistakes") as caught:
        load_config_from_arguments(arguments)
    for part in (
        "`stepz`",
        "dtype=",
        "set twice",
        "head_dim=y",
        "divide",
        "moba=",
        "rate=-1",
        "lama",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": "device"}, "context=device.*no effect without remat_policy=custom"),
        ({"muon_beta": 0.9, "adam_b1": 0.8}, "^muon_beta=0.9.*no effect without opt_type=muon"),
        ({"model_name": "llama3.1-8b", "rope_factor": 4}, "no effect without rope_type=yarn"),
        ({"loss_scale_initial": 8}, "no effect without dtype=float16"),
    ],
)
def test_a_setting_that_nothing_would_read_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(**settings)


@pytest.mark.parametrize(
    ("settings", "notices"),
    [
        ({"context": "device", "remat_policy": "custom"}, []),
        ({"muon_beta": 0.95}, []),
        ({"rope_factor": 4, "load_parameters_path": "weights"}, []),
        ({"muon_beta": 0.9, "load_full_state_path": "trunk"}, []),
        ({"rope_factor": 4, "phases": "[{name: long, steps: 1, rope_type: yarn}]"}, []),
        ({"muon_beta": 0.9, "opt_type": "sgd"}, ["muon_beta has no effect without opt_type=muon"]),
    ],
)
def test_a_setting_that_may_be_read_or_was_turned_off_on_purpose_passes(settings, notices, caplog):
    load_config(**settings)
    assert caplog.messages == notices


@pytest.mark.parametrize(
    ("in_file", "typed"),
    [
        ("total_tokens: 1e6", "steps=300"),
        ("phases: [{name: a, steps: 1}]", "steps=5"),
        ("global_batch_size: 16", "per_device_batch_size=8"),
        ("dataset_type: synthetic", "train_files=a.txt"),
    ],
)
def test_an_argument_that_the_file_would_overrule_is_refused(tmp_path, in_file, typed):
    with pytest.raises(ConfigError, match=f"^{typed}.*{in_file.partition(':')[0]}=.*no effect"):
        load_config_from_arguments([write(tmp_path / "run.yml", in_file), typed])


def test_a_full_copy_of_base_yml_counts_only_where_it_was_edited(tmp_path):
    text = (ROOT / "base.yml").read_text().replace("learning_rate: auto", "learning_rate: 3e-3")
    config = load_config(write(tmp_path / "base.yml", text), model_name="llama2-7b")
    assert (config.base_emb_dim, config.max_target_length) == (4096, 2048)
    assert config.learning_rate == 3e-3


def test_origins_are_data_whatever_their_labels_say(tmp_path):
    path = write(tmp_path / "a:1 preset", "steps: 300\nmodel_name: gpt2\n")
    config = pickle.loads(pickle.dumps(load_config(path).updated({"top_k": 1}, "the defaults")))
    assert [config.is_default(key) for key in ("steps", "top_k", "top_p")] == [False, False, True]
    assert (config.origins["steps"].file, config.origins["head_dim"].file) == (path, None)
    assert config.origins["head_dim"].is_preset and not config.origins["steps"].is_preset


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = "run_name: café\nsteps: 7  # a comment\n"
    (tmp_path / "windows.yml").write_bytes(codecs.encode(text.replace("\n", "\r\n"), encoding))
    assert load_config(tmp_path / "windows.yml") == load_config(run_name="café", steps=7)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(prompt=st.text(), tags=st.lists(st.text(min_size=1), max_size=3), rate=st.floats(0, 10))
def test_the_printed_config_reads_back_the_same(tmp_path_factory, prompt, tags, rate):
    config = load_config(prompt=prompt, registry_tags=tags, learning_rate=rate, model_name="gpt2")
    assert load_config(write(tmp_path_factory.mktemp("c") / "c.yml", config.to_yaml())) == config


@pytest.mark.parametrize(
    ("chosen", "default"), [("ici_data", "ici_fsdp"), ("dcn_fsdp", "dcn_data")]
)
def test_a_mesh_with_a_chosen_open_axis_reads_back(tmp_path, chosen, default):
    printed = load_config(**{f"{chosen}_parallelism": -1}).to_yaml()
    expected = load_config(**{f"{chosen}_parallelism": -1, f"{default}_parallelism": 1})
    assert load_config(write(tmp_path / "config.yml", printed)) == expected


def test_phases_read_the_same_from_python_a_file_and_a_command_line(tmp_path):
    config = load_config(phases=[{"name": "a", "steps": 5, "train_files": ["x,0.9", "y,0.1"]}])
    assert config.phases == ({"name": "a", "steps": "5", "train_files": ("x,0.9", "y,0.1")},)
    typed = "phases=[{name: a, steps: 5, train_files: ['x,0.9', 'y,0.1']}]"
    printed = write(tmp_path / "run.yml", config.to_yaml())
    assert {load_config_from_arguments([typed]), load_config(printed), config.replace()} == {config}


def test_the_config_command_shows_origins(capsys):
    assert run_command(["config", "base.yml", "steps=7"]) == 0
    printed = capsys.readouterr().out
    assert "steps: 7  # the command line\n" in printed
    assert yaml.safe_load(printed)["adam_eps"] == 1e-8


def test_the_config_command_writes_utf8_in_any_locale(monkeypatch):
    printed = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed, "ascii", write_through=True))
    assert run_command(["config", "run_name=café"]) == 0
    assert "run_name: café".encode() in printed.getvalue()


def test_a_mistake_is_reported_before_jax_loads():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "base.yml", "stepz=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "did you mean `steps`?" in result.stderr
    assert not re.search(r"\| +(jax|numpy)$|Traceback", result.stderr, re.MULTILINE)


def test_the_mistakes_of_all_phases_come_together_and_once_each():
    phases = [
        {"name": "a", "steps": "many", "lerning_rate": 1, "max_target_length": 0},
        {"steps": 1, "global_batch_size": 8, "gradient_accumulation_steps": 3},
        {"name": "c", "learning_rate": "fast"},
    ]
    with pytest.raises(ConfigError, match="has 8 mistakes") as error:
        load_config(phases=phases, adam_b1=7)
    wanted = "adam_b1=7|steps=many|lerning_rate|max_target_length=0|needs a `name`|should divide"
    for words in f"{wanted}|`c` needs a length|learning_rate=fast".split("|"):
        assert str(error.value).count(words) == 1


@pytest.mark.parametrize("off", [False, "False", 0, "0", None, "None", ""])
def test_data_keys_take_every_way_of_saying_off(off):
    keys = "hf_path", "hf_name", "hf_data_dir", "tokenize_train_data", "tokenize_eval_data"
    config = load_config(**dict.fromkeys(keys, off))
    tokenizes = off in (None, "None", "")
    assert [getattr(config, key) for key in keys] == ["", "", "", tokenizes, tokenizes]
    assert load_config(hf_path="org/name", hf_name=0).hf_name == "0"
