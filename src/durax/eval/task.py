"""A task: what it asks of the model, and the metrics that the answers add up to."""

import math
from collections.abc import Sequence

import numpy as np

from durax.data.tokenizer import Tokenizer
from durax.eval.requests import encode_pairs, split_at_word
from durax.eval.task_layouts import Item

METRICS = ("accuracy", "accuracy_norm", "bits_per_byte")


class Task:
    def __init__(
        self, name: str, items: Sequence[Item], tokenizer: Tokenizer, add_bos: bool, length: int
    ) -> None:
        self.name, self.items = name, items
        pairs = [(item.context, item.joint + choice) for item in items for choice in item.choices]
        self.requests = encode_pairs(tokenizer, pairs, add_bos)
        ends = np.cumsum([len(item.choices) for item in items]).tolist()
        self._spans = [slice(*span) for span in zip([0, *ends], ends, strict=False)]
        self._answers = [s.start + item.answer for s, item in zip(self._spans, items, strict=True)]
        self._answer_bytes = sum(len(split_at_word(*pairs[n])[1].encode()) for n in self._answers)
        self.truncated = sum(
            not all(request.fits(length) for request in self.requests[span]) for span in self._spans
        )

    def metrics(self, log_probabilities: np.ndarray, is_greedy: np.ndarray) -> dict[str, float]:
        """From the result of each of `requests`."""
        right = right_by_length = 0
        for item, span in zip(self.items, self._spans, strict=True):
            scores = log_probabilities[span]
            if np.isnan(scores).any():  # argmax would pick the first choice, which may be right
                continue
            if len(item.choices) == 1:
                right += int(is_greedy[span.start])
                right_by_length += int(is_greedy[span.start])
            else:
                characters = [max(len(choice), 1) for choice in item.choices]
                right += int(scores.argmax() == item.answer)
                right_by_length += int((scores / characters).argmax() == item.answer)
        bits = -float(log_probabilities[self._answers].sum()) / math.log(2)
        count = len(self.items)
        values = right / count, right_by_length / count, bits / self._answer_bytes
        metrics = dict(zip(METRICS, values, strict=True))
        if self.truncated:
            metrics["truncated_items"] = self.truncated
        return {f"eval/{self.name}/{name}": value for name, value in metrics.items()}
