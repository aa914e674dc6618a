"""Few-shot prompts, held to those of lm-evaluation-harness's own task definitions."""

from pathlib import Path

import pytest

from durax.errors import InputError
from durax.eval.tasks import read_prompted_tasks
from tests.eval.support import PUBLISHED, write_lines
from tests.eval.test_harness import DEFINITIONS
from tests.helpers import tiny_config
from tests.trainers import events, tiny_trainer

QUESTIONS = {"hellaswag": "ctx_a", "piqa": "goal", "lambada": "text"}


def records_of(task, split, count):
    field = QUESTIONS.get(task, "question")
    pairs = ((number, PUBLISHED[task][number % 2]) for number in range(count))
    return [record | {field: f"{split} {number}: {record[field]}"} for number, record in pairs]


def prompts(folder, task, records, examples=None, **settings):
    settings |= {"eval_tasks": [write_lines(folder / f"{task}.jsonl", records)]}
    if examples:
        write_lines(folder / "examples.jsonl", examples)
        settings |= {"dataset_path": folder, "eval_fewshot_files": [f"{task}=examples.jsonl"]}
    return [item.context for item in read_prompted_tasks(tiny_config(folder, **settings))[task]]


def prompts_of_harness(task, records, examples, count):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.defaults import DEFAULT_OTHER_SEED
    from lm_eval.tasks._yaml_loader import load_yaml

    splits = {"test": records, "train": examples or records}
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    definition = load_yaml(Path(lm_eval.__file__).with_name("tasks") / DEFINITIONS[task]) | {
        "custom_dataset": lambda **_: data,
        "test_split": "test",
        "fewshot_split": "train" if examples else "test",
        "num_fewshot": count,
    }
    theirs = ConfigurableTask(config=definition)
    theirs.set_fewshot_seed(DEFAULT_OTHER_SEED)
    theirs.build_all_requests()
    return list({each.doc_id: each.arguments[0] for each in theirs.instances}.values())


@pytest.mark.slow
@pytest.mark.parametrize("task", PUBLISHED)
def test_the_prompts_are_the_harnesss_to_the_character(tmp_path, task):
    records = records_of(task, "Test", 9)
    records += records[:2]  # it draws again if it has drawn both copies of the item
    for examples, count in (None, 1), (None, 7), (records_of(task, "Train", 30), 5):
        ours = prompts(tmp_path, task, records, examples, eval_fewshot=count)
        assert ours == prompts_of_harness(task, records, examples, count)


def test_mmlu_takes_the_first_examples_of_the_items_own_subject(tmp_path):
    anatomy = records_of("mmlu", "Anatomy", 3)
    law = [record | {"subject": "law"} for record in records_of("mmlu", "Law", 3)]
    apart = [prompts(tmp_path, "mmlu", subject, eval_fewshot=2) for subject in (anatomy, law)]
    assert prompts(tmp_path, "mmlu", anatomy + law, eval_fewshot=2) == apart[0] + apart[1]


def sums(count):
    return [{"context": f"{n}+1=", "choices": [f"{n + 1}", "x"], "answer": 0} for n in range(count)]


@pytest.mark.parametrize("examples", [None, sums(3)])
def test_an_item_is_never_its_own_example(tmp_path, examples):
    found = prompts(tmp_path, "sums", sums(3), examples, eval_fewshot=2)
    for number, prompt in enumerate(found):
        *solved, question = prompt.split("\n\n")
        assert sorted(solved) == [f"{n}+1={n + 1}" for n in range(3) if n != number]
        assert question == f"{number}+1="


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_fewshot": 10**12}, "eval_fewshot=.*in sums, only 2 examples can go before '0"),
        ({"eval_fewshot": 1, "eval_fewshot_files": "sum=a"}, r"TASK=FILE, with a task of \[sums\]"),
        ({"eval_fewshot": 1, "eval_fewshot_files": "sums=/no/such"}, "there is no file /no/such"),
        ({"eval_fewshot_files": "sums=a"}, "no effect without eval_fewshot"),
    ],
)
def test_examples_that_cannot_be_had_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        prompts(tmp_path, "sums", sums(3), **settings)


def test_other_examples_start_the_best_score_afresh(tmp_path):
    settings = {"eval_tasks": [write_lines(tmp_path / "sums.jsonl", sums(4))], "eval_interval": 1}
    # No score improves by that much, so the second evaluation in a row ends the run.
    settings |= {"early_stopping_patience": 1, "early_stopping_min_delta": 100}
    with tiny_trainer(tmp_path, **settings) as trainer:
        trainer.fit(1)
        zero_shot = trainer.evaluate()
    with tiny_trainer(tmp_path, eval_fewshot=2, **settings) as trainer:
        few_shot = trainer.evaluate()
        assert few_shot == trainer.evaluate()
        assert trainer.fit().step == 3
    assert few_shot["eval/sums/bits_per_byte"] != zero_shot["eval/sums/bits_per_byte"]
    assert "evaluated_data" in events(trainer.run_dir, "config_change")[0]["changes"]
