"""Against the real lm-evaluation-harness: its own task definitions and transformers back end."""

import json
import math
from pathlib import Path
from unittest import mock

import jax
import pytest

from durax.cli.main import run_command
from tests.data.corpora import DOCUMENTS, write_tokenizer
from tests.eval.support import PUBLISHED, write_lines

DEFINITIONS = {
    "hellaswag": "hellaswag/hellaswag.yaml",
    "arc_easy": "arc/arc_easy.yaml",
    "piqa": "piqa/piqa.yaml",
    "mmlu": "mmlu/default/mmlu_anatomy.yaml",
    "lambada": "lambada/lambada_openai.yaml",
}
OTHER_TASKS = {
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{text}}",
        "doc_to_target": "{{text}}",
        "generation_kwargs": {"until": ["e", "."], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    # Eight virtual devices would each gather their own copy of the weights.
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda: first)


def run_harness(model):
    """The records come from memory, so that nothing is downloaded."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._yaml_loader import load_yaml

    folder, texts = Path(lm_eval.__file__).with_name("tasks"), [{"text": t} for t in DOCUMENTS]
    tasks = []
    for name in [*DEFINITIONS, *OTHER_TASKS]:
        records = datasets.Dataset.from_list(PUBLISHED.get(name, texts))
        splits = datasets.DatasetDict(
            dict.fromkeys(("train", "validation", "test", "dev"), records)
        )
        definition = OTHER_TASKS.get(name) or load_yaml(folder / DEFINITIONS[name])
        local = {"task": name, "test_split": "test", "custom_dataset": lambda s=splits, **_: s}
        tasks.append(definition | local)
    loaded = TaskManager(include_defaults=False).load(tasks)
    return lm_eval.evaluate(model, loaded, bootstrap_iters=0)


def assert_all_agree(location, length, folder, capsys):
    """Gives the largest difference between two log-likelihoods."""
    pytest.importorskip("accelerate", reason="the parity tests need requirements/torch.txt")
    from lm_eval.models.huggingface import HFLM

    from durax.lm_eval import DuraxLM

    class Theirs(HFLM):
        def loglikelihood_rolling(self, requests):
            # It would put a BOS before the tokenizer's own, and score the second as text.
            with mock.patch.object(self, "add_bos_token", False):
                return super().loglikelihood_rolling(requests)

    name = str(location).removeprefix("hf://")
    theirs = run_harness(Theirs(name, dtype="float32", device="cpu", max_length=length))
    settings = {"dtype": "float32", "matmul_precision": "highest", "max_target_length": length}
    settings |= {"per_device_batch_size": 2, "base_output_directory": folder, "jax_cache_dir": ""}
    ours = run_harness(DuraxLM(location, **settings))

    def answers(results, task):
        return [each for sample in results["samples"][task] for each in sample["filtered_resps"]]

    assert answers(ours, "writing") == answers(theirs, "writing") and any(answers(ours, "writing"))
    assert answers(ours, "rolling") == pytest.approx(answers(theirs, "rolling"), abs=1e-3)
    gaps = []
    for task in PUBLISHED:
        for answer, wanted in zip(answers(ours, task), answers(theirs, task), strict=True):
            assert answer[1] == wanted[1]
            gaps.append(abs(answer[0] - wanted[0]))
        write_lines(folder / f"tasks/{task}.jsonl", PUBLISHED[task])

    settings |= {"load_parameters_path": location, "eval_tasks": folder / "tasks"}
    settings |= {"max_target_length": length // 2, "max_position_embeddings": length}
    capsys.readouterr()
    assert run_command(["eval", *(f"{k}={v}" for k, v in settings.items())]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "eval/avg_loss" not in found
    for task in PUBLISHED:
        results, log_likelihood, size = theirs["results"][task], 0, 0
        assert found[f"eval/{task}/accuracy"] == results["acc,none"]
        normalized = results.get("acc_norm,none", results["acc,none"])
        assert found[f"eval/{task}/accuracy_norm"] == normalized
        for sample in theirs["samples"][task]:
            right = 0 if task == "lambada" else int(sample["target"])
            log_likelihood += sample["filtered_resps"][right][0]
            size += len(sample["arguments"][right][1].encode())
        gaps.append(abs(found[f"eval/{task}/bits_per_byte"] * size * math.log(2) + log_likelihood))
    assert max(gaps) < 1e-3
    return max(gaps)


@pytest.mark.slow
def test_a_tiny_model_scores_and_writes_as_in_transformers(tmp_path, capsys):
    from tokenizers import processors

    from tests.convert.hf import reference

    tokenizer, folder = write_tokenizer(tmp_path / "tokenizer.json"), tmp_path / "model"
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    reference.transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    reference.save_tiny("smollm2", folder, vocab_size=300, bos_token_id=1, eos_token_id=0)
    # At this length, some items lose their start and a document takes several rows.
    assert_all_agree(folder, 48, tmp_path, capsys)


@pytest.mark.long
def test_smollm2_scores_and_writes_as_in_transformers(tmp_path, capsys):
    gap = assert_all_agree("hf://HuggingFaceTB/SmolLM2-135M", 64, tmp_path, capsys)
    with capsys.disabled():
        print(f"\nThe largest difference in a log-likelihood: {gap:.1e}")
