import shutil
import subprocess

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from durax.config import load_config, load_config_from_arguments
from durax.errors import ConfigError
from durax.launch import job
from durax.launch.job import MAX_SETTINGS_BYTES, quote, train_arguments, train_command
from tests.launch.support import values_received

TEXT = st.text(
    st.sampled_from("\"'$`\\(){}[]=#:,!* \n\r\t") | st.characters(min_codepoint=1, codec="utf-8"),
    max_size=12,
)


def read_by_bash(words):
    script = f"printf '%s\\0' {' '.join(words)}"
    return subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(TEXT, min_size=1, max_size=8))
def test_a_quoted_word_survives_bash_kubernetes_and_xpk(texts):
    words = [quote(text) for text in texts]
    assert read_by_bash(words) == texts
    line = " ".join(words)
    assert "$(" not in line and "$$" not in line  # Kubernetes would rewrite these
    # XPK pastes the command into YAML twice: as a block, and between double quotes.
    assert yaml.safe_load(f"|-\n  {line}") == line
    assert isinstance(yaml.safe_load(f'"{line}"'), str)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(prompt=TEXT, files=st.lists(TEXT, max_size=2), tags=st.lists(TEXT, max_size=3))
@example(prompt="", files=["[a]\x85"], tags=["\x85", "🙂"])  # YAML takes U+0085 for a line break
def test_the_job_reads_the_same_config(prompt, files, tags):
    config = load_config(prompt=prompt, train_files=files, registry_tags=tags)
    received = load_config_from_arguments(read_by_bash(train_arguments(config)))
    assert received.values() == config.values()


def test_files_presets_and_variables_reach_a_job_that_has_none_of_them(tmp_path, monkeypatch):
    (tmp_path / "parent.yml").write_text("model_name: llama3.1-8b\nsteps: 7\n")
    (tmp_path / "mine.yml").write_text("base_config: parent.yml\nbase_num_decoder_layers: 4\n")
    with monkeypatch.context() as submitter:
        submitter.setenv("M_LEARNING_RATE", "1e-4")
        config = load_config(tmp_path / "mine.yml", log_period=3)
    for name in ("parent.yml", "mine.yml"):
        (tmp_path / name).unlink()
    received = values_received(["bash", "-c", train_command("durax", config)], tmp_path)
    assert received == config.values()
    # The preset has 32 layers, and 4 is also the default: it must still be sent.
    assert received["base_num_decoder_layers"] == 4


def test_a_resolved_config_with_every_key_arrives_whole(tmp_path):
    (tmp_path / "config.yml").write_text(load_config(model_name="gemma3-1b").to_yaml())
    config = load_config(tmp_path / "config.yml")
    assert load_config_from_arguments(read_by_bash(train_arguments(config))) == config


def test_defaults_are_left_to_the_job():
    assert train_arguments(load_config(steps=5)) == ["steps=5"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_default_edited_in_a_checkout_is_sent(tmp_path, monkeypatch):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    (tmp_path / "base.yml").write_text("steps: 1\nlog_period: 1\n")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    config = load_config()
    (tmp_path / "base.yml").write_text(f"steps: {config.steps}\nlog_period: 1\n")
    monkeypatch.setattr(job, "BUNDLED", tmp_path)
    assert train_arguments(config) == [f"steps={config.steps}"]


def test_the_longest_settings_fit_one_argument(tmp_path):
    config = load_config(prompt="a" * (MAX_SETTINGS_BYTES - 1000))
    received = values_received(["bash", "-c", train_command("durax", config)], tmp_path)
    assert received == config.values()


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [("a\0b", "NUL"), ("$" * (MAX_SETTINGS_BYTES // 4), "100,000 bytes")],
    ids=["nul", "long"],
)
def test_what_no_command_line_can_carry_is_refused(prompt, problem):
    with pytest.raises(ConfigError, match=f"^prompt=.*{problem}"):
        train_arguments(load_config(prompt=prompt, steps=5))


def test_phases_arrive_exactly(tmp_path):
    phases = [
        {"name": "it's $1 $USD ${HOME}", "steps": 20, "train_files": "web,0.9;gs://b/[a]*,0.1"},
        {"name": "010", "tokens": 1e6, "global_batch_size": 16, "max_target_length": 64},
    ]
    config = load_config(phases=phases)
    received = values_received(["bash", "-c", train_command("durax", config)], tmp_path)
    assert received == config.values()
    assert [phase["name"] for phase in received["phases"]] == ["it's $1 $USD ${HOME}", "010"]
