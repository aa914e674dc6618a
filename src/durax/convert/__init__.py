"""Trained weights, wherever they are: a checkpoint, a run, a Hugging Face model, a registry."""

from durax.convert.kept_tokenizer import keep_tokenizer
from durax.convert.sources import Weights, open_weights

__all__ = ["Weights", "keep_tokenizer", "open_weights"]
