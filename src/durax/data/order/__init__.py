"""Which row comes when: a shuffle, a cursor in each source, their blend, and a run's timeline."""

from durax.data.order.shuffle import Interleaver, scramble, shuffled, turn_of_last_row

__all__ = ["Interleaver", "scramble", "shuffled", "turn_of_last_row"]
