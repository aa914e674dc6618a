"""Which row comes when: each source's shuffle, their mixture, and a run's timeline."""
