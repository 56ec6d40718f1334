"""The table that `model.summary()` gives."""

import html
import math
from collections.abc import Iterator
from typing import Self

from minidx.layers.trace import Visit
from minidx.models.traced import TracedNet
from minidx.shapes.nested import shape_of

_HEADER = ("", "Layer", "Output", "Parameters")


class Summary(str):
    """A text table, which a notebook shows as an HTML one."""

    _rows: list[tuple[str, ...]]

    @classmethod
    def of(cls, traced: TracedNet) -> Self:
        rows: list[tuple[str, ...]] = [_HEADER, ("", "Input", str(traced.input_shape), "")]
        rows += [(*cells, (f"{count:,}" if count else "")) for *cells, count in _layer_rows(traced)]
        rows.append(("", "Total", "", f"{traced.parameter_count:,}"))
        a, b, c, d = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{r[0]:{a}}  {r[1]:{b}}  {r[2]:{c}}  {r[3]:>{d}}".rstrip() for r in rows]
        rule = "-" * (a + b + c + d + 6)
        summary = cls("\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1]]))
        summary._rows = rows
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line(row, "td") for row in self._rows[1:])
        return f"<table><thead>{line(self._rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _layer_rows(traced: TracedNet) -> list[tuple[str, str, str, int]]:
    """Name, layer, output shape and parameter count. A repeated branch gets one row."""
    visits, rows = traced.inference.trace.visits, list[tuple[str, str, str, int]]()

    def shown(name: str) -> str:
        return f"{name}.".removeprefix(traced.prefix).removesuffix(".")

    repeats = dict(_repeated_branches(visits))
    for visit in visits:
        name, shape = shown(visit.name), str(shape_of(visit.output))
        count = sum(math.prod(variable.tensor.shape) for variable in visit.parameters)
        if visit.name in repeats:
            while rows and f"{rows[-1][0]}.".startswith(f"{name}."):
                count += rows.pop()[-1]
            rows.append((name, f"Same layers as {shown(repeats[visit.name])}", shape, count))
        elif count or visit.is_leaf or _adds_work(visit, visits):
            text = repr(visit.layer) if visit.is_leaf else type(visit.layer).__name__
            frozen = " (frozen)" if any(variable.frozen for variable in visit.parameters) else ""
            rows.append((name, text + frozen, shape, count))
    return rows


def _repeated_branches(visits: list[Visit]) -> Iterator[tuple[str, str]]:
    """The name of each container that equals an earlier sibling with the same input, as an
    ensemble's members do, and that sibling's name."""
    siblings: dict[tuple[str, int], list[Visit]] = {}
    # A wrapper has the name of its inner layer, and is visited after it.
    for name, visit in {visit.name: visit for visit in visits}.items():
        earlier = siblings.setdefault((name.rpartition(".")[0], id(visit.input)), [])
        same = [other.name for other in earlier if other.layer == visit.layer]
        if same and not visit.is_leaf:
            yield name, same[0]
        earlier.append(visit)


def _adds_work(container: Visit, visits: list[Visit]) -> bool:
    """Whether a container computes something, as `Residual` does, beyond running its members."""
    return next(visit for visit in visits if visit.output is container.output) is container
