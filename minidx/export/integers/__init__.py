"""Quantization, as a pass from a frozen graph to one in fixed point."""
