"""Readers for data set files."""

from minidx.data.idx import read_idx

__all__ = ["read_idx"]
