"""The distillation loss and its gradient, against plain PyTorch on transformers' models."""

import jax
import numpy as np
import pytest

from durax.config import load_config
from durax.data.batch import NO_LOSS, Batch
from durax.parallel.mesh import create_mesh
from durax.parallel.sharding import filled
from durax.train.starting_point import find_start
from durax.train.step import TrainStep
from tests.convert.hf.reference import LENGTH, load_in_durax, save_tiny, torch

ALPHA, TEMPERATURE, Z_LOSS, ROWS = 0.7, 2.0, 0.01, 8
TOKENS = np.random.default_rng(0).integers(0, 258, (ROWS, LENGTH + 1))
# As with prompts, the rows have different numbers of targets.
COUNTS = np.arange(LENGTH) >= 3 * np.arange(ROWS)[:, None]


def in_pytorch(student, teacher):
    """The terms of the loss. The student's weights become their gradients."""
    inputs, targets = torch.tensor(TOKENS[:, :-1]), torch.tensor(TOKENS[:, 1:][COUNTS])
    logits = student(inputs).logits[COUNTS]
    shared = min(student.config.vocab_size, teacher.config.vocab_size)
    with torch.no_grad():
        taught = (teacher(inputs).logits[COUNTS][:, :shared] / TEMPERATURE).softmax(-1)
    learned = (logits / TEMPERATURE).log_softmax(-1)[:, :shared]
    soft = TEMPERATURE**2 * torch.nn.functional.kl_div(learned, taught, reduction="batchmean")
    hard = torch.nn.functional.cross_entropy(logits, targets)
    loss = ALPHA * soft + (1 - ALPHA) * hard + Z_LOSS * logits.logsumexp(-1).square().mean()
    loss.backward()
    for parameter in student.parameters():
        parameter.data = parameter.grad
    return {"loss": loss.item(), "lm_loss": hard.item(), "distill_loss": soft.item()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student_case", "teacher_case", "teacher_rows", "devices", "mesh"),
    [
        pytest.param("smollm2", "gemma2", 266, 1, {}, marks=pytest.mark.long),
        ("gemma2", "mixtral", 259, 8, {"ici_tensor_parallelism": 2, "ici_data_parallelism": 2}),
    ],
)
def test_the_loss_and_its_gradient(
    tmp_path, student_case, teacher_case, teacher_rows, devices, mesh
):
    # transformers gives a padding token's embedding no gradient.
    student = save_tiny(student_case, tmp_path / "student", pad_token_id=None)
    teacher = save_tiny(teacher_case, tmp_path / "teacher", vocab_size=teacher_rows, hidden_size=48)
    expected = in_pytorch(student, teacher)
    student.save_pretrained(tmp_path / "gradients")

    config = load_config(
        load_parameters_path=tmp_path / "student",
        teacher_path=tmp_path / "teacher",
        distill_alpha=ALPHA,
        distill_temperature=TEMPERATURE,
        z_loss_multiplier=Z_LOSS,
        dataset_type="synthetic",
        max_target_length=LENGTH,
        global_batch_size=ROWS,
        gradient_accumulation_steps=2,
        opt_type="sgd",
        adam_weight_decay=0,
        gradient_clipping_threshold=0,
        **mesh,
    )
    start = find_start(config)
    step = TrainStep(start.config, create_mesh(start.config, jax.devices()[:devices]))
    state = start.load(step).state
    before = jax.tree.map(np.array, state["params"])
    positions = np.broadcast_to(np.arange(LENGTH), COUNTS.shape)
    rows = TOKENS[:, :-1], np.where(COUNTS, TOKENS[:, 1:], NO_LOSS), 1 + 0 * positions, positions
    batch = filled(step.batch_template, Batch(*(x.reshape(step.shape) for x in rows)))
    state, metrics = step.lower().compile()(state, batch, np.float32(1), step.teacher.load()[0])

    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-5)
    assert expected["distill_loss"] > 0.3

    def check(old, new, gradient):
        np.testing.assert_allclose(old - new, gradient, atol=1e-3 * np.abs(gradient).max())

    jax.tree.map(check, before, state["params"], load_in_durax(tmp_path / "gradients")[2])
