"""Counter-based random numbers, written in ops so that every back end draws the same ones."""

import hashlib
import math

from minidx.compiler.graph.opset import FunctionName
from minidx.compiler.graph.origins import tame
from minidx.compiler.graph.scans import for_each_step
from minidx.compiler.graph.tensor import (
    Tensor,
    apply,
    as_float,
    constant,
    elementwise,
    position,
)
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


class Noise:
    """A source of random numbers, which depend on `keys` and on the order of the draws alone."""

    def __init__(self, *keys: Tensor) -> None:
        self._keys, self.draws = keys, 0

    def uniform(self, shape: Shape, *, shared: bool = False) -> Tensor:
        """Numbers in [0, 1), for each row unless they are `shared`."""
        self.draws += 1
        key = constant(self.draws + 1, dtype="int32")
        for part in self._keys:
            key = _integer("add", _scramble(key), elementwise("to_index", part, dtype="int32"))

        def draw(shape: Shape) -> Tensor:
            counter = _integer("mul", position(shape, batched=not shared), 0x9E3779B1)
            bits = _scramble(_integer("xor", counter, _scramble(key)))
            return as_float(_integer("shift_right", bits, 8)) * (1 / KEY_RANGE)

        return for_each_step(draw, shape)


@tame()
def normal(first: Tensor, second: Tensor) -> Tensor:
    """Standard normal numbers from two uniform ones, by the Box-Muller transform."""
    return apply("sqrt", -2 * apply("log", 1 - first)) * apply("cos", 2 * math.pi * second)
