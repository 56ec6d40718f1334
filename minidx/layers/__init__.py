"""Layers: immutable descriptions, one family a file."""
