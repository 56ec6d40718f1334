"""The inner loops of products: functions that multiply a few vectors by a few rows of weights."""

import itertools
from dataclasses import dataclass

import numpy as np

from minidx.export.c_text import block
from minidx.shapes import Array

# Arm's DSP extension multiplies two pairs of 16 bits at once. Older compilers lack the intrinsics.
_HAS_DSP = "#if defined(__ARM_FEATURE_DSP) && defined(__GNUC__) && defined(__ARMEL__)"


def _asm(template: str, result: str, *operands: str) -> str:
    inputs = ", ".join(f'"r"({operand})' for operand in operands)
    return f'__asm__("{template}" : {result} : {inputs});'


def _halves(word: str, even: str, odd: str) -> list[str]:
    """Bytes 0 and 2 of a word as two 16-bit numbers, and bytes 1 and 3."""
    return [
        _asm("sxtb16 %0, %1", f'"=r"({even})', word),
        _asm("sxtb16 %0, %1, ror #8", f'"=r"({odd})', word),
    ]


@dataclass(frozen=True)
class Dot:
    """`sums[v][o]` is the dot product of vector `v` with row `o`. The fields are C types.

    The vectors are interleaved. The weights are in the order in which the loop reads them.
    """

    inputs: str
    weights: str
    sums: str
    vectors: int
    rows: int

    @property
    def label(self) -> str:
        types = dict.fromkeys(t.removesuffix("_t") for t in (self.inputs, self.weights, self.sums))
        return f"dot_{self.vectors}x{self.rows}_{'_'.join(types)}_{self.weights.removesuffix('_t')}"

    @property
    def _is_integer(self) -> bool:
        return self.sums.startswith("int")

    @property
    def _quad(self) -> tuple[int, ...]:
        """Integer weights come in fours from each row, so that two words pair up as the inputs do."""
        if not self._is_integer:
            return (0,)
        return (
            (0, 2, 1, 3) if (self.inputs, self.weights) == ("int16_t", "int8_t") else (0, 1, 2, 3)
        )

    def packed(self, matrix: Array) -> Array:
        width = len(self._quad)
        end = matrix.shape[1] // width * width
        quads = matrix[:, :end].reshape(self.rows, -1, width)[..., self._quad]
        return np.concatenate([quads.transpose(1, 0, 2), matrix[:, end:].T], axis=None)

    def _pass(self, order: tuple[int, ...]) -> list[str]:
        """For `len(order)` inputs of each vector."""
        lines, cast = [], f"({self.sums})" if self._is_integer else ""
        for k, v in itertools.product(range(len(order)), range(self.vectors)):
            lines.append(f"a = x[{k * self.vectors + v}];")
            for o in range(self.rows):
                weight = f"w[{o * len(order) + order.index(k)}]"
                product = f"a * {weight}" if self.sums != "int64_t" else f"{cast}(a * {weight})"
                lines.append(f"s{v * self.rows + o} += {product};")
        kind = "int32_t" if self._is_integer else self.sums
        return [
            f"{kind} a;",
            *lines,
            f"x += {len(order) * self.vectors}, w += {len(order) * self.rows};",
        ]

    def _dsp_pass(self) -> list[str]:
        lines = ["int32_t first, second, word, even, odd;"]
        if self.inputs == "int8_t":
            lines += ["memcpy(&word, x, 4);", *_halves("word", "first", "second")]
        else:
            lines += ["memcpy(&first, x, 4);", "memcpy(&second, x + 2, 4);"]
        for o in range(self.rows):
            lines += [f"memcpy(&word, w + {4 * o}, 4);", *_halves("word", "even", "odd")]
            pairs = (("first", "even"), ("second", "odd"))
            lines += [_asm("smlad %0, %1, %2, %0", f'"+r"(s{o})', *pair) for pair in pairs]
        return [*lines, f"x += 4, w += {4 * self.rows};"]

    def definition(self, name: str) -> list[str]:
        sums, width = [f"s{k}" for k in range(self.vectors * self.rows)], len(self._quad)
        body = [
            f"{self.sums} {', '.join(f'{s} = 0' for s in sums[k : k + 8])};"
            for k in range(0, len(sums), 8)
        ]
        step = self._pass(self._quad)
        if (self.weights, self.sums) == ("int8_t", "int32_t"):
            step = [_HAS_DSP, *self._dsp_pass(), "#else", *step, "#endif"]
        whole = f"count / {width} * {width}" if width > 1 else f"{self.vectors} * count"
        body += [
            f"const {self.inputs} *const end = x + {whole};",
            *block("do", step)[:-1],
            "} while (x != end);",
        ]
        if width > 1:
            body += block(f"for (count %= {width}; count; count--)", self._pass((0,)))
        body += [f"sums[{k}] = {s};" for k, s in enumerate(sums)]
        takes = (
            f"{self.sums} *sums, const {self.inputs} *x, const {self.weights} *w, uint32_t count"
        )
        # One copy serves all layers, which saves flash.
        start = [
            "#ifdef __GNUC__",
            "__attribute__((noinline, unused))",
            "#endif",
        ] * self._is_integer
        return [
            *start,
            *block(f"static {'inline ' * (not self._is_integer)}void {name}({takes})", body),
        ]
