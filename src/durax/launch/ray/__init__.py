"""Elastic jobs on Ray. The driver keeps an agent on each node, and an agent starts the workers.

These are plain actors. Ray Train starts new processes after a fault, so it can have no standbys.
"""
