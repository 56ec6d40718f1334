"""Deciding how many of a reduction's results are held in registers at once.

Costs are rough cycles on a core that loads two vectors and does two multiply-adds a cycle.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minidx.shapes import Shape

# With fewer sums in flight than this many cycles can start, each waits for its own last step.
_LATENCY = 4.6
_LOADS_A_CYCLE = 1.8
_COST_OF_CODE = 0.004


class Operand(NamedTuple):
    """The free axes that it varies along, and what one value takes. A scalar is broadcast."""

    varies: tuple[bool, ...]
    registers: int
    loads: int
    is_vector: bool


class Problem(NamedTuple):
    """A reduction's loops, as far as they bear on blocking.

    `sizes` are those of the free axes, counted in vectors along the lanes' axis.
    """

    sizes: Shape
    operands: tuple[Operand, ...]
    operations: int
    registers_a_vector: int
    registers: int


@dataclass(frozen=True)
class Blocking:
    """How many points along each free axis are held at once, and the cycles for one step of the
    reduction over all the points."""

    counts: Shape
    cycles: float


def _distinct(problem: Problem, counts: Shape) -> list[int]:
    return [math.prod(itertools.compress(counts, each.varies)) for each in problem.operands]


def _fits(problem: Problem, counts: Shape) -> bool:
    """The operand with the most values streams through; the others stay in registers."""
    pairs = zip(_distinct(problem, counts), problem.operands, strict=True)
    *held, (_, streamed) = sorted((n * x.registers, x.registers) for n, x in pairs) or [(0, 0)]
    spare = 2 * problem.registers_a_vector * (problem.operations > 1)
    sums = math.prod(counts) * problem.registers_a_vector
    return sums + sum(size for size, _ in held) + streamed + spare <= problem.registers


@functools.lru_cache(maxsize=4096)
def _step_cycles(problem: Problem, counts: Shape) -> float:
    work = math.prod(counts) * problem.registers_a_vector * problem.operations
    pairs = zip(_distinct(problem, counts), problem.operands, strict=True)
    loads = [(n * operand.loads, operand.is_vector) for n, operand in pairs]
    # Whole vectors may have to come from the second-level cache.
    traffic = sum(count * (0.15 if is_vector else 0.05) for count, is_vector in loads)
    return max(work / 2, sum(count for count, _ in loads) / _LOADS_A_CYCLE, _LATENCY) + traffic


def pieces(size: int, block: int) -> list[tuple[int, int]]:
    """`(length, how many)` of the full blocks and of the remainder."""
    full, rest = divmod(size, block)
    return [(length, count) for length, count in ((block, full), (rest, 1)) if length and count]


def _candidates(problem: Problem) -> Iterator[Shape]:
    rank, most = len(problem.sizes), problem.registers // problem.registers_a_vector
    for axes in itertools.combinations(reversed(range(rank)), min(rank, 2)):
        ranges = (
            range(1, min(size, most) + 1 if a in axes else 2)
            for a, size in enumerate(problem.sizes)
        )
        for counts in itertools.product(*ranges):
            if math.prod(counts) <= most and (math.prod(counts) == 1 or _fits(problem, counts)):
                yield counts


@functools.lru_cache(maxsize=4096)
def best_blocking(problem: Problem) -> Blocking:
    unsized = problem._replace(sizes=())  # layers of all sizes then share the cached costs

    def blocking(counts: Shape) -> Blocking:
        kinds = list(itertools.product(*map(pieces, problem.sizes, counts)))
        cycles = sum(
            math.prod(n for _, n in kind) * _step_cycles(unsized, tuple(size for size, _ in kind))
            for kind in kinds
        )
        # Large blocks and their remainders are more code to compile, so they must earn their place.
        emitted = sum(math.prod(size for size, _ in kind) for kind in kinds)
        return Blocking(counts, cycles * (1 + _COST_OF_CODE * emitted))

    return min(map(blocking, dict.fromkeys(_candidates(problem))), key=lambda found: found.cycles)
