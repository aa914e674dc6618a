from durax.checkpoint.store import load_arrays

__all__ = ["load_arrays"]
