"""What `durax inspect` finds: duplicates, and held-out text that is in the training data."""
