"""`einsum`, as a sequence of products of two tensors."""

import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence

from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.tensor import Operand, Tensor
from minidx.errors import ConfigError, ShapeError
from minidx.ops.shaping import diagonal, moved_axis

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


def terms_of(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of `...`."""
    text = subscripts.replace(" ", "")
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise ConfigError(f"einsum: can't read {subscripts!r}; write it like 'ij,jk->ik'")
    inputs, arrow, result = text.partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)
    terms, most = [], 0
    for term, x in zip(inputs.split(","), operands, strict=False):
        count = max(0, len(x.shape) - len(term) + 3) if "..." in term else 0
        terms.append(term.replace("...", spare[:count][::-1]))
        most = max(most, count)
    if inputs.count(",") + 1 != len(operands) or any(
        len(term) != len(x.shape) for term, x in zip(terms, operands, strict=True)
    ):
        shapes = " and ".join(str(x.shape) for x in operands)
        raise ShapeError(f"{subscripts!r} doesn't fit the shapes {shapes}")
    if not arrow:
        result = "..." + "".join(
            sorted(c for c, n in Counter(inputs).items() if n == 1 and c.isalpha())
        )
    result = result.replace("...", spare[:most][::-1])
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise ConfigError(
            f"einsum: in {subscripts!r}, each letter of the result must occur there once, and in "
            "an operand"
        )
    return terms, result


def _reduced(x: Tensor, term: str, wanted: Collection[str]) -> tuple[Tensor, str]:
    """Take the diagonal for a repeated letter, and sum over those that are not `wanted`."""
    for letter in term:
        while (first := term.find(letter)) != (last := term.rfind(letter)):
            if x.shape[first] != x.shape[last]:
                raise ShapeError(f"einsum: {letter!r} stands for two sizes in shape {x.shape}")
            x = diagonal(moved_axis(moved_axis(x, last, -1), first, -1))
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + letter
    summed = [axis for axis, letter in enumerate(term) if letter not in wanted]
    return graph.sum_axes(x, summed), "".join(letter for letter in term if letter in wanted)


def einsum(subscripts: str, *operands: Operand) -> Tensor:
    """Einstein summation, as in NumPy, such as `einsum("qd,kd->qk", queries, keys)`.

    Args:
        subscripts: A letter for each axis of the sample. Axes with one letter must have one size.
        *operands: One or more tensors. The pair with the cheapest product is multiplied first.
    """
    tensors = [*map(graph.as_float, operands)]
    terms, result = terms_of(subscripts, tensors)
    left = [
        _reduced(x, term, "".join([*terms[:k], *terms[k + 1 :], result]))
        for k, (x, term) in enumerate(zip(tensors, terms, strict=True))
    ]
    sizes = {letter: n for x, term in left for letter, n in zip(term, x.shape, strict=True)}

    def cost(pair: tuple[int, int]) -> int:
        letters = {letter for k in pair for letter in left[k][1]}
        return math.prod(sizes[letter] for letter in letters)

    while len(left) > 1:
        i, j = min(itertools.combinations(range(len(left)), 2), key=cost)
        (b, second), (a, first) = left.pop(j), left.pop(i)
        wanted = result + "".join(term for _, term in left)
        kept = "".join(c for c in dict.fromkeys(wanted) if c in first + second)
        left.append((graph.contract(a, b, first, second, kept), kept))
    ((y, term),) = left
    return y if term == result else graph.transpose(y, [*map(term.index, result)])
