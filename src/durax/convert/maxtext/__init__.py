"""MaxText's checkpoints: store.py finds the arrays, layout.py arranges them, loading.py reads."""
