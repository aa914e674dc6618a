"""Trained weights, wherever they are: a checkpoint, a run, a Hugging Face model, a registry."""

from durax.convert.kept_tokenizer import keep_tokenizer

__all__ = ["keep_tokenizer"]
