"""Optimizers: immutable rules in ops. Their state lives in the trainer."""
