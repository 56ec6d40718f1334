"""Register blocking: choosing how many accumulators a reduction keeps in registers.

Costs are rough cycles on a core that does two vector loads and two multiply-adds in each cycle.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minidx.shapes import Shape

# The latency of a multiply-add, which bounds a step that has few independent accumulators.
_LATENCY = 4.6
_LOADS_PER_CYCLE = 1.8
_COST_OF_CODE = 0.004


class Operand(NamedTuple):
    """A load in the reduction: the free axes that it varies along, and the registers and loads that
    one value needs. A scalar is broadcast."""

    varies: tuple[bool, ...]
    registers: int
    loads: int
    is_vector: bool


class Problem(NamedTuple):
    """What the cost model knows of a reduction.

    `sizes` are those of the free axes. The SIMD axis is counted in vectors.
    """

    sizes: Shape
    operands: tuple[Operand, ...]
    operations: int
    registers_per_vector: int
    registers: int


@dataclass(frozen=True)
class Blocking:
    """The block size along each free axis, and the cycles for one step of the reduction over all
    blocks."""

    counts: Shape
    cycles: float


def _distinct(problem: Problem, counts: Shape) -> list[int]:
    return [math.prod(itertools.compress(counts, each.varies)) for each in problem.operands]


def _fits(problem: Problem, counts: Shape) -> bool:
    """The operand with the most values streams through; the others stay in registers."""
    pairs = zip(_distinct(problem, counts), problem.operands, strict=True)
    *held, (_, streamed) = sorted((n * x.registers, x.registers) for n, x in pairs) or [(0, 0)]
    spare = 2 * problem.registers_per_vector * (problem.operations > 1)
    sums = math.prod(counts) * problem.registers_per_vector
    return sums + sum(size for size, _ in held) + streamed + spare <= problem.registers


@functools.lru_cache(maxsize=4096)
def _step_cycles(problem: Problem, counts: Shape) -> float:
    work = math.prod(counts) * problem.registers_per_vector * problem.operations
    pairs = zip(_distinct(problem, counts), problem.operands, strict=True)
    loads = [(n * operand.loads, operand.is_vector) for n, operand in pairs]
    # Whole vectors may have to come from the second-level cache.
    traffic = sum(count * (0.15 if is_vector else 0.05) for count, is_vector in loads)
    return max(work / 2, sum(count for count, _ in loads) / _LOADS_PER_CYCLE, _LATENCY) + traffic


def pieces(size: int, block: int) -> list[tuple[int, int]]:
    """`(length, how many)` of the full blocks and of the remainder."""
    full, rest = divmod(size, block)
    return [(length, count) for length, count in ((block, full), (rest, 1)) if length and count]


def _candidates(problem: Problem) -> Iterator[Shape]:
    rank, most = len(problem.sizes), problem.registers // problem.registers_per_vector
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
        # Penalize code size: large blocks and their remainders take longer to compile.
        emitted = sum(math.prod(size for size, _ in kind) for kind in kinds)
        return Blocking(counts, cycles * (1 + _COST_OF_CODE * emitted))

    return min(map(blocking, dict.fromkeys(_candidates(problem))), key=lambda found: found.cycles)
