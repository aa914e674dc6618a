"""A mixture's loss by source, against the logits of the weights that each step began with."""

import json

import jax
import numpy as np
import optax
import pytest

import durax
from durax.config.phases import read_phases
from durax.data.batch import NO_LOSS, has_loss
from durax.data.datasets import load_data_of_phases
from durax.model.user_model import load_model
from durax.train.schedule import RunSchedule, Span
from tests.data.corpora import DOCUMENTS, files_config, write
from tests.helpers import read_lines
from tests.steps import Driver, configure, on_host, packed_batch
from tests.stock_models import Bigram


@pytest.mark.parametrize(
    ("layout", "settings", "model"),
    [
        ("data=2 tensor=2 microbatches=2", {"z_loss_multiplier": 0.1}, None),
        ("pipeline=2 context=2", {}, None),
        ("diloco=2 data=2 microbatches=2", {"enable_diloco": True}, None),
        ("fsdp=2 microbatches=2", {"z_loss_multiplier": 0.1}, Bigram),
    ],
    ids=["copies", "pipeline", "diloco", "module"],
)
@pytest.mark.slow
def test_the_step_of_a_mixture_gives_each_rows_plain_loss(layout, settings, model):
    driver = Driver(layout, model, dataset_type="files", train_files="a,1;b,1", **settings)
    state, rows = driver.start(), packed_batch(0)
    rows = rows._replace(targets=np.where(rows.positions % 5, rows.targets, NO_LOSS))
    alone = load_model(*configure(), model)
    with alone.context():
        scores, _ = jax.jit(alone.token_scores)(on_host(state["params"]), rows)
    _, metrics = driver.run(state, [rows])
    np.testing.assert_allclose(metrics["rows/losses"].ravel(), -scores.sum(-1), rtol=1e-5)
    np.testing.assert_array_equal(metrics["rows/targets"].ravel(), has_loss(rows).sum(-1))


def test_each_source_logs_the_mean_over_its_own_targets(tmp_path):
    pairs = [{"prompt": "p" * size, "completion": "c" * 5} for size in (3, 9, 20)]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    web, rare = write(tmp_path / "web.jsonl", DOCUMENTS), write(tmp_path / "rare.jsonl", ["0123"])
    settings = {"sft_train_on_completion_only": True, "enable_checkpointing": False}
    mixture = f"{tmp_path}/chat.jsonl,12;{rare},1;{tmp_path}/web.jsonl,3"
    phases = [{"name": "one", "steps": 1}, {"name": "mix", "steps": 4, "train_files": mixture}]
    config = files_config(tmp_path, web, phases=phases, **settings)
    read = read_phases(config)
    spans = [
        Span(phase, data, 8) for phase, data in zip(read, load_data_of_phases(read), strict=True)
    ]
    schedule, expected = RunSchedule.plan(spans, {}), []
    with durax.Trainer(config, model=Bigram, devices=jax.devices()[:1]) as trainer:
        for step in range(1, 6):
            data = schedule.data_of(step)
            numbers = schedule.timeline.segment_of(step).row_after(step - 1) + np.arange(8)
            rows, names = data.take(numbers), np.array([name for name, _ in data.origins(numbers)])
            logits = np.asarray(trainer.logits(rows.inputs))
            losses = np.array(optax.softmax_cross_entropy_with_integer_labels(logits, rows.targets))
            own = {name: has_loss(rows) & (names == name)[:, None] for name in names}
            expected.append({f"learning/{name}/loss": losses[own[name]].mean() for name in own})
            trainer.fit(1)
    assert source_losses(trainer.run_dir) == [pytest.approx(step, rel=1e-5) for step in expected]
    assert sorted(map(len, expected)) == [1, 2, 2, 3, 3]


def source_losses(run_dir):
    lines = read_lines(f"{run_dir}/metrics.jsonl")
    names = [[n for n in line if n.endswith("/loss") and n != "learning/loss"] for line in lines]
    return [{name: line[name] for name in own} for line, own in zip(lines, names, strict=True)]
