"""Training: the state of a run, and the loops that advance it."""
