"""The jitted step, evaluation, and the loop that orders them."""
