"""Submitting a run to a cluster. Nothing here imports JAX."""
