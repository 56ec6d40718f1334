"""The inner loops of products: functions that multiply a few vectors by a few rows of weights."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from minidx.export.c_text import block, indented, wrapped
from minidx.shapes import Array

# Arm's DSP extension multiplies two pairs of 16 bits at once.
_FEATURES = ("__ARM_FEATURE_DSP", "__ARM_FEATURE_UNALIGNED", "__ARMEL__", "__GNUC__")
_HAS_DSP = f"#if {' && '.join(f'defined({name})' for name in _FEATURES)}"
# Compilers don't find the vectors in sums that are written out.
_HAS_SIMD = "#if defined(__GNUC__) && (defined(__SSE2__) || defined(__ARM_NEON))"


@dataclass(frozen=True)
class Dot:
    """`sums[v][r]` is the dot product of vector `v` with row `r`, over `count` terms.

    The first three fields are C types. The weights are in the order in which the loop reads them.
    """

    inputs: str
    weights: str
    total: str
    vectors: int
    rows: int
    count: int

    @property
    def is_integer(self) -> bool:
        return self.total.startswith("int")

    @property
    def excess(self) -> int:
        """What is added to each weight. The smallest cores load unsigned bytes twice as fast."""
        return 128 if (self.weights, self.total) == ("int8_t", "int32_t") else 0

    @property
    def sum_type(self) -> str:
        """With an excess they may wrap, until it is taken off again."""
        return "uint32_t" if self.excess else self.total

    @property
    def label(self) -> str:
        bits = [t[3:-2] for t in (self.inputs, self.weights, self.total) if self.is_integer]
        return "_".join([f"dot_{self.vectors}x{self.rows}x{self.count}", *bits])

    @property
    def strides(self) -> tuple[int, int]:
        """Between the vectors, and between the terms of one."""
        return (self.count, 1) if self.is_integer else (1, self.vectors)

    @property
    def _order(self) -> tuple[int, ...]:
        """Bytes come in fours from each row, so that they pair up as the inputs do."""
        if not self.excess:
            return (0,)
        return (0, 2, 1, 3) if self.inputs == "int16_t" else (0, 1, 2, 3)

    def packed(self, matrix: Array) -> Array:
        width = len(self._order)
        end = self.count // width * width
        quads = matrix[:, :end].reshape(self.rows, -1, width)[..., self._order]
        values = np.concatenate([quads.transpose(1, 0, 2), matrix[:, end:].T], axis=None)
        return (values.astype(int) + self.excess).astype(np.uint8) if self.excess else values

    def _plain(self, start: int, order: tuple[int, ...]) -> list[str]:
        """For `len(order)` terms from `start` on."""
        lines = []
        for k, v in itertools.product(range(len(order)), range(self.vectors)):
            lines.append(f"a = x[{v * self.strides[0] + (start + k) * self.strides[1]}];")
            for r in range(self.rows):
                product = f"a * w[{start * self.rows + r * len(order) + order.index(k)}]"
                product = f"({self.sum_type})({product})" if self.is_integer else product
                lines.append(f"s{v * self.rows + r} += {product};")
        return lines

    def _paired(self, start: int) -> list[str]:
        """For four terms. It is assembly, since compilers reorder intrinsics until they spill."""
        code, vectors = [], range(self.vectors)
        for v in vectors:
            at = v * self.count + start
            if self.inputs == "int8_t":  # bytes 0 and 2 become one pair, and bytes 1 and 3 another
                code += [f"ldr %[b{v}], [%[x], #{at}]", f"sxtb16 %[a{v}], %[b{v}]"]
                code += [f"sxtb16 %[b{v}], %[b{v}], ror #8"]
            else:
                code += [f"ldr %[a{v}], [%[x], #{2 * at}]", f"ldr %[b{v}], [%[x], #{2 * at + 4}]"]
        for r in range(self.rows):
            code.append(f"ldr %[word], [%[w], #{start * self.rows + 4 * r}]")
            for half, turn in (("a", ""), ("b", ", ror #8")):
                code.append(f"uxtb16 %[pair], %[word]{turn}")
                sums = (f"%[s{v * self.rows + r}]" for v in vectors)
                code += [f"smlad {s}, %[{half}{v}], %[pair], {s}" for v, s in enumerate(sums)]
        changed = [f'[s{k}] "+r"(s{k})' for k in range(self.vectors * self.rows)]
        changed += [f'[{name}] "=&r"({name})' for name in self._registers]
        lines = [f'"{line}\\n"' for line in code]
        lines += [*wrapped(f": {', '.join(changed)}"), ': [x] "r"(x), [w] "r"(w) : "memory");']
        return ["__asm__(", *indented(lines)]

    @property
    def _registers(self) -> list[str]:
        return ["word", "pair", *(f"{half}{v}" for v in range(self.vectors) for half in "ab")]

    def _loop(self, terms: Callable[[int], list[str]], unrolled: int) -> list[str]:
        """`terms` gives the code for one group of weights, of which a pass has `unrolled`."""
        width = len(self._order)
        span, whole = width * unrolled, self.count // width * width
        passes = whole // span if whole >= 2 * span else 0
        lines = []
        if passes:
            step = [line for start in range(0, span, width) for line in terms(start)]
            step.append(f"x += {span * self.strides[1]}, w += {span * self.rows};")
            end = f"const {self.inputs} *const end = x + {passes * span * self.strides[1]};"
            lines = [end, "do {", *indented(step), "} while (x != end);"]
        left, rest = whole - passes * span, self.count - passes * span
        lines += [line for start in range(0, left, width) for line in terms(start)]
        return lines + [line for start in range(left, rest) for line in self._plain(start, (0,))]

    def _summed(self, loop: list[str]) -> list[str]:
        sums = [f"s{k}" for k in range(self.vectors * self.rows)]
        start = wrapped(f"{self.sum_type} {', '.join(f'{s} = 0' for s in sums)};")
        if any("a = " in line for line in loop):
            start.append(f"{'int32_t' if self.is_integer else self.total} a;")
        return [*start, *loop, *(f"sums[{k}] = {s};" for k, s in enumerate(sums))]

    def _portable(self) -> list[str]:
        if self.vectors == 1 or not self.is_integer:
            plain = functools.partial(self._plain, order=self._order)
            return self._summed(self._loop(plain, 1 if self.excess else 2))
        # The smallest cores have registers for one vector only.
        first = [
            f"const {self.inputs} *const vectors = x;",
            f"const {self._stored_type} *const rows = w;",
        ]
        one = [f"x = vectors + {self.count} * v, w = rows;", *replace(self, vectors=1)._portable()]
        each_vector = f"for (int32_t v = 0; v < {self.vectors}; v++, sums += {self.rows})"
        return first + block(each_vector, one)

    def _in_lanes(self, lanes: int) -> list[str]:
        """A last group of lanes that is short overlaps the one before it."""
        starts = [min(r, self.rows - lanes) for r in range(0, self.rows, lanes)]
        sums = {(v, r): f"s{v}_{r}" for v in range(self.vectors) for r in starts}

        def terms(k: int) -> list[str]:
            lines = []
            for r in starts:
                lines.append(f"memcpy(&b, w + {k * self.rows + r}, 16);")
                lines += [
                    f"{sums[v, r]} += b * x[{k * self.vectors + v}];" for v in range(self.vectors)
                ]
            return lines

        return [
            f"typedef {self.total} lanes __attribute__((vector_size(16)));",
            *wrapped(f"lanes b, {', '.join(f'{s} = {{0}}' for s in sums.values())};"),
            *self._loop(terms, 2),
            *(f"memcpy(sums + {v * self.rows + r}, &{s}, 16);" for (v, r), s in sums.items()),
        ]

    @property
    def _stored_type(self) -> str:
        return "uint8_t" if self.excess else self.weights

    def definition(self, name: str) -> list[str]:
        body = self._portable()
        if self.excess:
            paired = self._summed(self._loop(self._paired, 2 * self.vectors))
            registers = f"int32_t {', '.join(self._registers)};"
            body = [_HAS_DSP, registers, *paired, "#else", *body, "#endif"]
        elif not self.is_integer and self.rows >= (lanes := 4 if self.total == "float" else 2):
            body = [_HAS_SIMD, *self._in_lanes(lanes), "#else", *body, "#endif"]
        takes = f"{self.sum_type} *sums, const {self.inputs} *x, const {self._stored_type} *w"
        head = f"void {name}({takes})"
        if not self.is_integer:
            return block(f"static inline {head}", body)
        # One copy serves all layers, which saves flash, and has the registers to itself.
        return [
            "#ifdef __GNUC__",
            "__attribute__((noinline, unused))",
            "#endif",
            *block(f"static {head}", body),
        ]
