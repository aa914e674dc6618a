"""Items in each published layout, and a model with a plain way to score it."""

import errno
import json
from unittest import mock

import jax
import numpy as np

import durax
from durax.data.held_out import HeldOut
from durax.model.user_model import load_model
from durax.parallel.mesh import create_mesh

# Made up for these tests, in the fields of each data set.
PUBLISHED = {
    "hellaswag": [
        {
            "activity_label": "Home and Garden",
            "ctx_a": "[header] How to plant a tree [title] Dig a hole.",
            "ctx_b": "then YOU",
            "endings": ["put it in. [step] Water it.", "fly away", "sing  loudly ", "eat it."],
            "label": "0",
        },
        {
            "activity_label": "Cooking",
            "ctx_a": "A man cracks an egg.",
            "ctx_b": "",
            "endings": ["He naps.", "A car.", "He whisks it in a bowl.", "Sí, señor"],
            "label": "2",
        },
    ],
    "arc_easy": [
        {
            "question": "What melts ice?",
            "choices": {"text": ["cold", "heat", "the dark"], "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        {
            "question": "Which is a mammal?",
            "choices": {"text": ["a trout", "an ant", "an oak", "a cow"], "label": list("ABCD")},
            "answerKey": "D",
        },
    ],
    "piqa": [
        {"goal": "To dry a cup", "sol1": "use a towel.", "sol2": "use more water.", "label": 0},
        {"goal": "Open a jar?", "sol1": "Shout.", "sol2": "Twist the lid.", "label": 1},
    ],
    "mmlu": [
        {"question": " Toes? ", "subject": "anatomy", "choices": list("4567"), "answer": 1},
        {"question": "Legs?", "subject": "anatomy", "choices": list("8642"), "answer": 3},
    ],
    "lambada": [
        {"text": "It was the first document. It has two paragraphs"},
        {"text": "She lives in the United States of America"},
    ],
}


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def new_model(config, devices=1):
    model = load_model(config, create_mesh(config, jax.devices()[:devices]))
    with model.context():
        return model, model.init(0)


def plain_scorer(model, params, length=32):
    """From all logits of one sequence alone: no packing, no chunks."""
    logits = jax.jit(model.logits)

    def log_probabilities(ids):
        """`[len(ids), vocab]`: of the token that follows each."""
        with model.context():
            rows = logits(params, np.pad(np.array(ids), (0, length - len(ids)))[None])
        row = np.asarray(rows, float)[0, : len(ids)]
        return row - np.logaddexp.reduce(row, axis=1, keepdims=True)

    return log_probabilities


def plain_score(log_probabilities, context, continuation, length=32):
    ids = [256, *context.encode(), *continuation.encode()][-length - 1 :]
    each = log_probabilities(ids[:-1])[np.arange(len(ids) - 1), ids[1:]]
    return each[len(each) - len(continuation.encode()) :].sum()


class LosesHeldOutRows(durax.Callback):
    """For `callbacks=[...]`: in process 1, each read of held-out rows fails."""

    def on_fit_start(self, trainer, status):
        if trainer.process_index == 1:
            HeldOut.take = mock.Mock(side_effect=OSError(errno.ESTALE, "Stale file handle"))
