"""What a run will cost, and whether it fits, worked out before it is launched."""
