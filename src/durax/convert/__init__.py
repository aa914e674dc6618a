"""Trained weights, wherever they are: a checkpoint, a run, a Hugging Face model, a registry."""
