import numpy as np
import pytest

from durax import Trainer
from durax.errors import InputError
from durax.eval.requests import Request
from durax.eval.scoring import Scorer
from tests.eval.support import new_model, plain_score, plain_scorer
from tests.helpers import tiny_config

PAIRS = [
    ("The capital of France is", " Paris"),
    ("", "From nothing"),
    ("Größe ", "🙂"),
    ("Nothing follows", ""),
    ("A context that is far longer than a row," * 2, " cut"),
    *((f"{n} + {n} =", f" {2 * n}") for n in range(30)),  # more than one batch
]
MESH = {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2}
CASES = {
    "alone": ({}, {}, 1),
    "on a mesh": ({}, MESH, 8),
    "in a pipeline": ({}, {"ici_pipeline_parallelism": 2}, 2),
    "a user's model": ({"model_factory": "tests.stock_models:Stock"}, {}, 8),
}


@pytest.mark.parametrize("case", CASES)
def test_scores_and_logits_are_those_of_each_sequence_alone(tmp_path, case):
    settings, mesh, devices = CASES[case]
    config = tiny_config(tmp_path, vocab_size=258, **settings)
    reference = plain_scorer(*new_model(config))
    config = config.replace(**mesh)
    model, params = new_model(config, devices)
    scorer = Scorer(config, model)

    expected = [plain_score(reference, *pair) for pair in PAIRS]
    expected[2] = plain_score(reference, "Größe", " 🙂")
    assert scorer.score(params, PAIRS) == pytest.approx(expected, abs=1e-4)
    assert scorer.score(params, []) == []

    tokens = np.random.default_rng(0).integers(0, 258, (3, 5))
    logits = scorer.logits(params, tokens)
    normalized = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
    np.testing.assert_allclose(normalized, [reference(row) for row in tokens], atol=1e-4)
    np.testing.assert_allclose(scorer.logits(params, tokens[1].tolist()), logits[1], atol=1e-5)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("score", ("a", "b"), "list of .context, continuation. texts"),
        ("score", [("a", 5)], "texts"),
        ("score", [("a", "\ud83d")], "texts"),
        ("score", [("a", "b")], "vocab_size=100.*the id 256"),
        ("logits", "text", "shape"),
        ("logits", [], "shape"),
        ("logits", [[1], [1, 2]], "differ in length"),
        ("logits", [0] * 33, "max_target_length=32.*33 tokens"),
        ("logits", [1, 100], "vocab_size=100.*from 1 to 100"),
    ],
)
def test_a_mistake_is_named(tmp_path, method, argument, message):
    config = tiny_config(tmp_path, vocab_size=100, model_factory="tests.stock_models:Bigram")
    model, params = new_model(config)
    with pytest.raises(InputError, match=message):
        getattr(Scorer(config, model), method)(params, argument)


def test_a_users_module_that_trains_unpacked_gets_a_row_for_each_request(tmp_path):
    config = tiny_config(tmp_path, vocab_size=258, model_factory="tests.stock_models:Bigram")
    model, requests = new_model(config)[0], [Request(np.array([1]), np.array([2]))] * 3
    for packing, rows in (True, 1), (False, 3):
        (group,) = Scorer(config.replace(packing=packing), model).pack(requests).groups
        assert group.total_rows == rows


def test_a_model_that_trains_on_bytes_scores_text_though_its_vocabulary_is_padded(tmp_path):
    (text := tmp_path / "a.txt").write_text("some words " * 100)
    data = {"dataset_type": "files", "train_files": text}
    config = tiny_config(
        tmp_path, vocab_size=384, model_factory="tests.stock_models:Bigram", **data
    )
    with Trainer(config) as trainer:
        assert trainer.score(PAIRS[:1])[0] < 0


def test_text_is_not_scored_as_bytes_by_a_model_of_more_ids_unless_asked(tmp_path):
    config = tiny_config(tmp_path, vocab_size=1000, model_factory="tests.stock_models:Bigram")
    model, params = new_model(config)
    with pytest.raises(InputError, match=r"tokenizer_path=.*scored as bytes"):
        Scorer(config, model).score(params, PAIRS[:1])
    assert Scorer(config.replace(tokenizer_path="bytes"), model).score(params, PAIRS[:1])[0] < 0
