"""Optimizers: immutable update rules written in `minidx.ops`. The trainer holds their state."""
