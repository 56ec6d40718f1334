"""Pieces of C source: comments, strings, names and arrays. Users' text is always escaped."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np

from minidx.compiler.c.expressions import CExpressions, index_literal
from minidx.compiler.c.writer import INDENT
from minidx.shapes import Array

_WIDTH = 100

# Comment marks, and the start of a trigraph: ??/ is a backslash to a C99 compiler.
_MARKS = re.compile(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?")


def _commented(text: str) -> str:
    """`text` as it may stand on one line of a comment."""
    shown = (c if c.isprintable() and c != "\\" else ascii(c)[1:-1] for c in text)
    return _MARKS.sub(r"\\\g<0>", "".join(shown))


def comment(text: str) -> str:
    return f"/* {_commented(text)} */"


def block_comment(lines: Iterable[str]) -> list[str]:
    return ["/*", *(f" * {_commented(line)}".rstrip() for line in lines), " */"]


def string(text: str) -> str:
    """A literal that holds `text` in UTF-8, whatever the compiler's character set."""

    def written(byte: int) -> str:
        return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"

    return f'"{"".join(map(written, text.encode(errors="replace")))}"'


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")


def type_of(dtype: np.dtype[np.generic]) -> str:
    return expressions(dtype).type if dtype.kind == "f" else f"{dtype.name}_t"


def expressions(floats: np.dtype[np.generic]) -> CExpressions:
    return CExpressions("double" if floats == np.float64 else "float")


def indented(lines: Iterable[str]) -> list[str]:
    return [line and INDENT + line for line in lines]


def block(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *indented(lines), "}"]


def counting(name: str, end: int | str) -> str:
    """The head of a loop from 0 up to `end`."""
    return f"for (int32_t {name} = 0; {name} < {end}; {name}++)"


def array(name: str, values: Array) -> list[str]:
    """The definition of a flat constant array."""
    write = expressions(values.dtype).literal if values.dtype.kind == "f" else index_literal
    lines, line = [], ""
    for number in map(write, values.ravel().tolist()):
        if len(line) + len(number) >= _WIDTH - 2 * len(INDENT):
            lines.append(line.rstrip())
            line = ""
        line += f"{number}, "
    opening = f"static const {type_of(values.dtype)} {name}[{values.size}] = {{"
    return [opening, *indented([*lines, line.rstrip()]), "};"]


def wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH - len(" * "))
