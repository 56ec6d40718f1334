"""Strip-mining gathers and scatters along the table's width."""

from dataclasses import dataclass

from minidx.compiler.backends.native.layout import Layouts
from minidx.compiler.loops.ir import Access, Buffer, Sparse
from minidx.shapes.strides import ceil_div, round_up

_MAX_VECTORS = 8
_SCATTER_STRIP_BYTES = 128


@dataclass(frozen=True)
class Strips(Sparse):
    """A scatter accumulates each strip in its own compact panel, which stays in the cache and
    avoids false sharing. Threads take whole strips, so each sum keeps its order."""

    strip: int
    table_rows: int
    panels: Buffer

    @property
    def writes(self) -> list[Access]:
        return super().writes + ([Access(self.panels, 0, ())] if self.kind == "scatter" else [])


def in_strips(nest: Sparse, layouts: Layouts) -> Strips:
    machine, width = layouts.machine, nest.shape[-1]
    strip = min(_MAX_VECTORS * machine.width, round_up(width, machine.width))
    if nest.kind == "scatter":
        strip = min(strip, _SCATTER_STRIP_BYTES // machine.itemsize)
    rows = ceil_div(nest.table.buffer.size, nest.pitch)
    panels = Buffer("temporary", (rows + 1) * round_up(width, strip), batched=False)
    indices, dense, table = (layouts.place(a, True) for a in (nest.indices, nest.dense, nest.table))
    return Strips(nest.kind, nest.shape, indices, dense, table, nest.pitch, strip, rows, panels)
