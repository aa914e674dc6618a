"""Scoring weights: the loss on held-out data, and downstream tasks."""
