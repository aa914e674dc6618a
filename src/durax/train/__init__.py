"""Training a run: its start-up, its state, the loop, and recovery from faults."""
