import json
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durax
from durax.data.held_out import load_evaluation_data, share_out
from durax.errors import InputError
from durax.eval.evaluator import load_evaluator
from durax.eval.scoring import GaveUp
from tests.eval.support import new_model, plain_score, plain_scorer, write_lines
from tests.helpers import ROOT, read_lines, run_job, tiny_arguments, tiny_config
from tests.trainers import saved_steps, tiny_trainer

BIGRAM = "tests.stock_models:Bigram"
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
        assert {n for part in evaluator.parts for n in evaluator.metric_names(part)} == {*metrics}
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
    caplog.set_level("INFO", "durax")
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
    assert (
        "words: 2 of 4 items exceed the model's context of 32" in caplog.text and len(traces) == 1
    )


def test_giving_up_gives_no_metrics_at_all(files, weights, tmp_path):
    config = tiny_config(tmp_path, **files, eval_files="books.jsonl", eval_tasks="sums.jsonl")
    answers = iter([False, True])  # during the tasks, after the one batch of books
    evaluator = load_evaluator(config, weights[0])
    with pytest.raises(GaveUp):
        evaluator.score(weights[1], evaluator.parts, lambda: next(answers))


def test_nothing_to_evaluate_and_names_that_collide(files, weights, tmp_path):
    config = tiny_config(tmp_path, **files)
    assert load_evaluator(config, weights[0]) is None
    both = dict.fromkeys(["eval_files", "eval_tasks"], "books.jsonl")
    with pytest.raises(InputError, match="would be named eval/books"):
        load_evaluator(config.replace(**both), weights[0])


def test_a_task_can_be_monitored_and_the_command_scores_it_again(files, tmp_path, durax_says):
    monitored = "eval/sums/bits_per_byte"
    asked = {"eval_tasks": "sums.jsonl", "monitor_metric": monitored, "checkpoint_keep_best": 1}
    with durax.Trainer(tiny_config(tmp_path, **files, **asked, eval_interval=3)) as trainer:
        trainer.fit()
    lines = [line for line in read_lines(f"{trainer.run_dir}/metrics.jsonl") if monitored in line]
    assert lines[0][monitored] > lines[1][monitored] and "best" in trainer.status.checkpoint.reasons

    found = json.loads(durax_says("eval", f"{trainer.run_dir}/config.yml"))
    assert found == {name: lines[1][name] for name in lines[1] if name.startswith("eval/")}


def scores_in(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("eval/")}


def test_the_command_scores_the_rows_that_the_run_did(files, tmp_path, durax_says):
    phases = [
        {"name": "ramp", "steps": 1},
        {"name": "main", "steps": 1, "global_batch_size": 16},
        {"name": "long", "steps": 1, "global_batch_size": 8, "max_target_length": 64},
    ]
    asked = {"eval_files": "web.jsonl", "eval_steps": 2, "eval_interval": 1, "phases": phases}
    with tiny_trainer(tmp_path, **files, **asked, model_factory=BIGRAM) as trainer:
        trainer.fit()
    lines = read_lines(f"{trainer.run_dir}/metrics.jsonl")
    # Two batches of 16 rows, in the first phase too, and then of 8 rows that are twice as long.
    assert [line["eval/total_weights"] for line in lines] == pytest.approx([1024] * 3, abs=32)
    for step, line in enumerate(lines, 1):
        weights = f"load_parameters_path={trainer.run_dir}/checkpoints/{step}"
        for others in (
            [f"{trainer.run_dir}/config.yml"],
            [f"{trainer.run_dir}/config.yml", "global_batch_size=24"],
            [f"model_factory={BIGRAM}", f"base_output_directory={tmp_path}"],
        ):
            found = json.loads(durax_says("eval", *others, weights))
            assert found == pytest.approx(scores_in(line), rel=1e-5)


def test_the_command_takes_a_batch_that_the_devices_here_do_not_divide(files, tmp_path, durax_says):
    asked = {"eval_files": "web.jsonl", "eval_steps": 2, "eval_interval": 1, "steps": 1}
    with tiny_trainer(tmp_path, **files, **asked, model_factory=BIGRAM, global_batch_size=3) as run:
        logged = scores_in(run.fit().metrics)
    assert json.loads(durax_says("eval", f"{run.run_dir}/config.yml")) == pytest.approx(logged)


def test_a_run_on_a_programs_documents_is_not_scored_on_the_default_corpus(tmp_path, durax_says):
    config = tiny_config(tmp_path, dataset_type="files", model_factory=BIGRAM, steps=1)
    with durax.Trainer(config, data=TEXTS["web"]) as trainer:
        trainer.fit()
    assert "nothing to evaluate" in durax_says("eval", f"{trainer.run_dir}/config.yml", code=2)


LONG = [
    {"context": "a long story " * n, "choices": [" ends", " on"], "answer": 0} for n in (1, 4, 9)
]


@pytest.mark.parametrize(("context", "devices", "cut"), [(128, 1, 0), (100, 8, 1)])
def test_items_are_scored_whole_as_far_as_the_model_has_room(
    files, tmp_path, context, devices, cut
):
    task = write_lines(tmp_path / "long.jsonl", LONG)
    config = tiny_config(tmp_path, **files, eval_tasks=[task], max_position_embeddings=context)
    model, params = new_model(config, devices)
    found = load_evaluator(config, model).run(params)

    reference = plain_scorer(*new_model(config), length=128)
    total = sum(plain_score(reference, item["context"][:-1], "  ends", context) for item in LONG)
    assert found["eval/long/bits_per_byte"] == pytest.approx(-total / math.log(2) / 18, rel=1e-5)
    assert found.get("eval/long/truncated_items", 0) == cut


def test_a_run_scores_long_items_as_the_command_does(files, tmp_path, durax_says):
    asked = {"eval_tasks": [write_lines(tmp_path / "long.jsonl", LONG)], "eval_interval": 1}
    with tiny_trainer(tmp_path, **files, **asked, max_position_embeddings=128, steps=1) as trainer:
        logged = scores_in(trainer.fit().metrics)
    assert "eval/long/accuracy" in logged and "eval/long/truncated_items" not in logged
    found = json.loads(durax_says("eval", f"{trainer.run_dir}/config.yml"))
    assert found == pytest.approx(logged, rel=1e-5)


def test_a_choice_longer_than_the_context_is_refused(evaluate, tmp_path):
    task = write_lines(tmp_path / "essay.jsonl", [{"context": "Write:", "choices": ["a" * 33]}])
    with pytest.raises(InputError, match=r"max_target_length=32.*a choice in essay has 33 tokens"):
        evaluate(eval_tasks=[task])


@pytest.mark.parametrize("text", ["eval_tasks=sums.jsonl", "eval_files=books.jsonl"])
@pytest.mark.parametrize("largest_id", [99, 999])
def test_a_model_of_other_ids_never_scores_text_as_bytes(
    files, tmp_path, durax_says, text, largest_id
):
    np.save(tmp_path / "ids.npy", np.arange(1000).reshape(-1, 20) % (largest_id + 1))
    ids = files | {"train_files": str(tmp_path / "ids.npy"), "vocab_size": -1}
    with tiny_trainer(tmp_path, **ids, model_factory=BIGRAM, steps=1) as trainer:
        trainer.fit()
    config = f"{trainer.run_dir}/config.yml"
    assert "tokenizer_path" in durax_says("eval", config, text, code=2)
    assert "eval/avg_loss" in durax_says("eval", config, f"eval_files={tmp_path}/ids.npy")


def test_a_broken_item_stops_the_run_before_its_first_step(files, tmp_path):
    broken = write_lines(tmp_path / "broken.jsonl", [SUMS[0], {}])
    with pytest.raises(InputError, match=r"broken\.jsonl, line 2"):
        durax.Trainer(tiny_config(tmp_path, **files, eval_tasks=[broken], eval_interval=3))


def test_the_command_evaluates_a_users_model(files, tmp_path, durax_says):
    model = {"model_factory": BIGRAM, "eval_files": "books.jsonl"}
    with durax.Trainer(tiny_config(tmp_path, **files, **model, eval_interval=6)) as trainer:
        loss = trainer.fit().metrics["eval/avg_loss"]
    found = json.loads(durax_says("eval", f"{trainer.run_dir}/config.yml"))
    assert found["eval/avg_loss"] == pytest.approx(loss)


@pytest.mark.slow
def test_two_processes_score_as_one_does(files, tmp_path):
    asked = files | {"eval_files": "web.jsonl;books.jsonl", "eval_tasks": "sums.jsonl"}
    config = tiny_config(tmp_path, **asked, steps=1, eval_interval=1)
    with durax.Trainer(config, devices=jax.devices()[:1]) as trainer:
        alone = {k: v for k, v in trainer.fit().metrics.items() if k.startswith("eval/")}
    outputs = run_job("eval", f"{trainer.run_dir}/config.yml")
    assert json.loads(outputs[0][0].splitlines()[-1]) == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_a_failed_read_in_one_process_ends_the_job_with_a_save(files, tmp_path):
    asked = files | {"eval_files": "web.jsonl", "eval_interval": 2, "model_factory": BIGRAM}
    arguments = tiny_arguments(tmp_path, **asked, callbacks="tests.eval.support:LosesHeldOutRows")
    outputs = run_job("train", *arguments, codes=(42, 42), cwd=ROOT)
    assert all("Stale file handle" in errors and "Traceback" not in errors for _, errors in outputs)
    assert saved_steps(tmp_path / "default") == [2]
