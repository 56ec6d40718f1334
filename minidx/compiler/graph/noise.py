"""Counter-based random numbers, written in ops so that every back end draws the same ones."""

import hashlib

from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.tensor import Tensor, as_float, constant, elementwise, position
from minidx.shapes import Shape

KEY_RANGE = 1 << 24
"""Keys stay below this, so that a float32 carries them exactly."""


def seed_key(*numbers: int) -> int:
    """Hash integers of any size into one key."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:3])


def _integer(function: FunctionName, a: Tensor, b: Tensor | int) -> Tensor:
    if isinstance(b, int):
        b = constant((b + 2**31) % 2**32 - 2**31, dtype="int32")
    return elementwise(function, a, b, dtype="int32")


def _scramble(bits: Tensor) -> Tensor:
    """A 32-bit bijection in which each input bit flips about half of the output bits.

    The shifts and multipliers are those of MurmurHash3's finaliser.
    """
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = _integer("xor", bits, _integer("shift_right", bits, shift))
        bits = _integer("mul", bits, multiplier)
    return _integer("xor", bits, _integer("shift_right", bits, 16))


def uniform(shape: Shape, keys: tuple[Tensor, ...], stream: int) -> Tensor:
    """For each row, numbers in [0, 1) that depend on `keys`, `stream` and their position alone."""
    key = constant(stream + 1, dtype="int32")
    for part in keys:
        key = _integer("add", _scramble(key), elementwise("to_index", part, dtype="int32"))
    counter = _integer("mul", position(shape, batched=True), 0x9E3779B1)
    bits = _scramble(_integer("xor", counter, _scramble(key)))
    return as_float(_integer("shift_right", bits, 8)) * (1 / KEY_RANGE)
