import json
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durax
from durax.cli.main import run_command
from durax.data.held_out import load_evaluation_data, share_out
from durax.errors import InputError
from durax.eval.evaluator import load_evaluator
from tests.eval.support import new_model, plain_score, plain_scorer, write_lines
from tests.helpers import read_lines, start_job, tiny_config

TEXTS = {
    "web": [f"Page {n} of the web, é. " * (1 + n % 3) for n in range(40)],
    "books": [f"CHAPTER {n}" for n in range(7)],
}
SUMS = [
    {"context": f"{n} + 1 =", "choices": [f" {n + 1}", " none"], "answer": 0} for n in range(20)
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The settings that find them."""
    folder = tmp_path_factory.mktemp("evaluation")
    for name, texts in TEXTS.items():
        write_lines(folder / f"{name}.jsonl", [{"text": text} for text in texts])
    write_lines(folder / "train.jsonl", [{"text": s["context"] + s["choices"][0]} for s in SUMS])
    write_lines(folder / "sums.jsonl", SUMS)
    data = {"dataset_type": "files", "dataset_path": folder, "train_files": "train.jsonl"}
    return data | {"data_cache_dir": folder / "cache", "vocab_size": 258}


@pytest.fixture(scope="module")
def weights(files):
    return new_model(tiny_config(files["dataset_path"], **files))


@pytest.fixture
def evaluate(files, weights, tmp_path):
    def evaluate(**overrides):
        evaluator = load_evaluator(tiny_config(tmp_path, **files | overrides), weights[0])
        metrics = evaluator.run(weights[1])
        assert evaluator.metric_names == list(metrics)
        return metrics

    return evaluate


def test_each_domain_scores_as_it_does_alone_and_each_token_counts_once(evaluate, weights):
    alone = {name: evaluate(eval_files=f"{name}.jsonl") for name in TEXTS}
    both = evaluate(eval_files="web.jsonl,1;books.jsonl,9")
    for name, metrics in alone.items():
        for kind in ("avg_loss", "bits_per_byte"):
            assert both[f"eval/{name}/{kind}"] == pytest.approx(metrics[f"eval/{kind}"], abs=1e-6)
    total = sum(m["eval/avg_loss"] * m["eval/total_weights"] for m in alone.values())
    text_bytes = len("".join(TEXTS["web"] + TEXTS["books"]).encode())
    assert both["eval/total_weights"] == text_bytes + 47  # each document's EOS
    assert both["eval/avg_loss"] == pytest.approx(total / (text_bytes + 47))
    assert both["eval/bits_per_byte"] == pytest.approx(total / math.log(2) / text_bytes)

    overlapping = evaluate(eval_files="[bw]*.jsonl;books.jsonl;web.jsonl")
    assert overlapping["eval/total_weights"] == both["eval/total_weights"]
    assert overlapping["eval/books/avg_loss"] == pytest.approx(both["eval/books/avg_loss"])

    reference, total = plain_scorer(*weights), 0
    for text in TEXTS["books"]:
        total -= plain_score(reference, "", text) + reference([256, *text.encode()])[-1, 257]
    unpacked = evaluate(eval_files="books.jsonl", packing=False)
    assert unpacked["eval/avg_loss"] == pytest.approx(total / unpacked["eval/total_weights"])


def test_a_partial_evaluation_samples_all_of_every_entry(evaluate, files, tmp_path):
    part = evaluate(eval_files="web.jsonl;books.jsonl", eval_steps=1)
    assert part == evaluate(eval_files="web.jsonl;books.jsonl", eval_steps=1, data_shuffle_seed=5)

    config = tiny_config(tmp_path, **files, eval_files="web.jsonl;books.jsonl")
    everything, sample = load_evaluation_data(config), load_evaluation_data(config, 8)
    rows = np.hstack(everything.take(np.arange(everything.total_rows))).tolist()
    assert (everything.rows_read, sample.rows_read) == ([60, 3], [6, 2])
    chosen = [rows.index(row) for row in np.hstack(sample.take(np.arange(8))).tolist()]
    assert chosen == [5, 15, 25, 35, 45, 55, 60, 62]
    assert part["eval/total_weights"] == 6 * 32 + 32 + 6
    # The small entry's rows are a quarter of the sample, and must not weigh that much.
    losses = part["eval/web/avg_loss"], part["eval/books/avg_loss"]
    assert part["eval/avg_loss"] == pytest.approx(np.average(losses, weights=[60 * 32, 3 * 19]))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 200), st.lists(st.integers(1, 100), min_size=1, max_size=8))
def test_the_budget_is_spent_and_no_domain_is_left_out(budget, sizes):
    shares = share_out(budget, sizes)
    assert sum(shares) == min(max(budget, len(sizes)), sum(sizes))
    assert all(1 <= share <= size for share, size in zip(shares, sizes, strict=True))


def test_tasks_share_one_program_with_the_loss(evaluate, weights, tmp_path, monkeypatch, caplog):
    model, params = weights
    reference = plain_scorer(model, params)
    greedy = {n: reference([256, *f"say {n}".encode()])[-1].argmax() for n in range(40)}
    n, token = next((n, token) for n, token in greedy.items() if 32 < token < 127)
    words = [{"context": f"say {n}", "choices": [chr(token + miss)]} for miss in (0, 1)]
    words += [{"context": "long " * 9, "choices": ["word"]}] * 2
    traces, token_scores = [], model.token_scores
    monkeypatch.setattr(model, "token_scores", lambda *a: traces.append(1) or token_scores(*a))

    tasks = ["sums.jsonl", write_lines(tmp_path / "words.jsonl", words)]
    found = evaluate(eval_files="web.jsonl", eval_tasks=tasks)
    scores = np.array(
        [[plain_score(reference, s["context"], c) for c in s["choices"]] for s in SUMS]
    )
    lengths = np.array([[len(choice) for choice in item["choices"]] for item in SUMS])
    assert found["eval/sums/accuracy"] == np.mean(scores.argmax(1) == 0)
    assert found["eval/sums/accuracy_norm"] == np.mean((scores / lengths).argmax(1) == 0) < 1
    bits = -scores[:, 0].sum() / math.log(2)
    assert found["eval/sums/bits_per_byte"] == pytest.approx(bits / lengths[:, 0].sum())
    assert (found["eval/words/accuracy"], found["eval/words/truncated_items"]) == (1 / 4, 2)
    assert "words: 2 of 4 items are longer" in caplog.text and len(traces) == 1


def test_giving_up_gives_no_metrics_at_all(files, weights, tmp_path):
    config = tiny_config(tmp_path, **files, eval_files="books.jsonl", eval_tasks="sums.jsonl")
    answers = iter([False, True])  # during the tasks, after the one batch of books
    assert load_evaluator(config, weights[0]).run(weights[1], lambda: next(answers)) == {}


def test_nothing_to_evaluate_and_names_that_collide(files, weights, tmp_path):
    config = tiny_config(tmp_path, **files)
    assert load_evaluator(config, weights[0]) is None
    both = dict.fromkeys(["eval_files", "eval_tasks"], "books.jsonl")
    with pytest.raises(InputError, match="would be named eval/books"):
        load_evaluator(config.replace(**both), weights[0])


def test_a_task_can_be_monitored_and_the_command_scores_it_again(files, tmp_path, capsys):
    monitored = "eval/sums/bits_per_byte"
    asked = {"eval_tasks": "sums.jsonl", "monitor_metric": monitored, "checkpoint_keep_best": 1}
    with durax.Trainer(tiny_config(tmp_path, **files, **asked, eval_interval=3)) as trainer:
        trainer.fit()
    lines = [line for line in read_lines(f"{trainer.run_dir}/metrics.jsonl") if monitored in line]
    assert lines[0][monitored] > lines[1][monitored] and "best" in trainer.status.checkpoint.reasons

    assert run_command(["eval", f"{trainer.run_dir}/config.yml"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found == {name: lines[1][name] for name in lines[1] if name.startswith("eval/")}


def test_a_broken_item_stops_the_run_before_its_first_step(files, tmp_path):
    broken = write_lines(tmp_path / "broken.jsonl", [SUMS[0], {}])
    with pytest.raises(InputError, match=r"broken\.jsonl, line 2"):
        durax.Trainer(tiny_config(tmp_path, **files, eval_tasks=[broken], eval_interval=3))


def test_the_command_evaluates_a_users_model(files, tmp_path, capsys):
    model = {"model_factory": "tests.stock_models:Bigram", "eval_files": "books.jsonl"}
    with durax.Trainer(tiny_config(tmp_path, **files, **model, eval_interval=6)) as trainer:
        loss = trainer.fit().metrics["eval/avg_loss"]
    assert run_command(["eval", f"{trainer.run_dir}/config.yml"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/avg_loss"] == pytest.approx(loss)


@pytest.mark.slow
def test_two_processes_score_as_one_does(files, tmp_path):
    asked = files | {"eval_files": "web.jsonl;books.jsonl", "eval_tasks": "sums.jsonl"}
    config = tiny_config(tmp_path, **asked, steps=1, eval_interval=1)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        alone = {k: v for k, v in trainer.fit().metrics.items() if k.startswith("eval/")}
    job = start_job("eval", f"{trainer.run_dir}/config.yml")
    outputs = [process.communicate(timeout=300) for process in job]
    assert [process.returncode for process in job] == [0, 0], outputs
    assert json.loads(outputs[0][0].splitlines()[-1]) == pytest.approx(alone, rel=1e-5)
