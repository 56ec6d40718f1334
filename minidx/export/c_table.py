"""For a model of a table: a struct with a field for each column, and the code that encodes it."""

import math

from minidx.compiler.c.expressions import CExpressions
from minidx.export.c_text import block, comment, identifier, indented
from minidx.export.graph import free_name
from minidx.tables import dates
from minidx.tables.encoding import CategoryCode, Encoding, NumberCode

# C's and C++'s keywords, and macros in lower case.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex
    concept const consteval constexpr constinit continue decltype default delete do double else enum
    errno explicit export extern false float for friend goto if inline int linux long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    requires restrict return short signed sizeof static stderr stdin stdout struct switch template
    this throw true try typedef typeid typename typeof union unix unsigned using virtual void
    volatile while xor xor_eq
"""
_DOUBLE = CExpressions("double").literal
_UNITS = {"number": "", "time": ", as a fraction of a day"}


def _unique(texts: list[str], taken: set[str], start: str = "") -> list[str]:
    """Identifiers for users' text, in the case of `start`."""
    names = []
    for text in texts:
        stem = identifier(text)[:40].rstrip("_") or "x"
        if start:
            stem = start + stem.upper()
        else:
            stem = f"x{stem.lower()}" if stem[0].isdigit() else stem.lower()
        name = free_name(stem, taken.__contains__)
        taken.add(name)
        names.append(name)
    return names


def _of_number(code: NumberCode, field: str, start: int, real: str) -> list[str]:
    values = [f"value - {_DOUBLE(code.offset)}" if code.offset else "value"]
    if code.kind != "number":
        angle = f"value * {_DOUBLE(2 * math.pi / dates.YEAR)}"
        weekday = f"(floor(value) + {dates.EPOCH.weekday()})"
        every = (
            *(f"value - {_DOUBLE(code.origin)}", f"sin({angle})", f"cos({angle})"),
            *(f"{weekday} - 7 * floor({weekday} / 7)", "(value - floor(value)) * 24"),
        )
        values = dates.of_kind(every, code.kind)
    c = _type_of(code)
    lines = [f"const {c.type} value = isnan(row->{field}) ? {c.literal(code.fill)} : row->{field};"]
    if code.is_flagged:
        values.append(f"isnan(row->{field}) != 0")
    return block("", lines + [f"input[{k}] = ({real})({x});" for k, x in enumerate(values, start)])


def _type_of(code: NumberCode) -> CExpressions:
    return CExpressions("double" if code.kind != "number" or code.offset else "float")


def _enum(code: CategoryCode, name: str, start: str, taken: set[str]) -> list[str]:
    members = _unique(["unknown", *code.categories], taken, start)
    commas, notes = [","] * len(code.categories) + [""], ["", *map(comment, code.categories)]
    lines = [f"{m}{comma} {n}".rstrip() for m, comma, n in zip(members, commas, notes, strict=True)]
    return ["typedef enum {", *indented(lines), f"}} {name};", ""]


def _predict(encoding: Encoding, prefix: str, real: str) -> list[str]:
    macro, offset = prefix.upper(), getattr(encoding.target, "offset", 0.0)
    lines = [
        f"{real} input[{macro}_INPUT_SIZE], output[{macro}_OUTPUT_SIZE];",
        f"{prefix}_encode(row, input);",
        f"{prefix}_forward(input, output);",
    ]
    if encoding.labels:
        gives, about = "int32_t", f"The index of the predicted label, for {prefix}_label."
        loop = f"for (int32_t k = 1; k < {len(encoding.labels)}; k++)"
        lines += ["int32_t best = 0;", *block(loop, ["if (output[k] > output[best]) best = k;"])]
        value = "best"
    else:
        gives, about = "double" if offset else real, f"The prediction of {encoding.target.name}."
        value = f"(double)output[0] + {_DOUBLE(offset)}" if offset else "output[0]"
    head = f"{macro}_API {gives} {prefix}_predict(const {prefix}_row *row)"
    return [comment(about), *block(head, [*lines, f"return {value};"]), ""]


def table_functions(encoding: Encoding, prefix: str, real: str) -> list[str]:
    macro, enums, fields, taken = prefix.upper(), list[str](), list[str](), set[str]()
    names = _unique([code.name for code in encoding.inputs], set(_RESERVED.split()))
    body = [f"memset(input, 0, {macro}_INPUT_SIZE * sizeof *input);"]
    for code, field, span in zip(encoding.inputs, names, encoding.spans.values(), strict=True):
        if isinstance(code, CategoryCode):
            kind, unit, index = f"{prefix}_{field}_kind", "", f"(uint32_t)row->{field} - 1u"
            enums += _enum(code, kind, f"{macro}_{field.upper()}_IS_", taken)
            if count := len(code.categories):
                body.append(f"if ({index} < {count}u) input[{span.start}u + {index}] = 1;")
        else:
            kind = _type_of(code).type
            unit = _UNITS.get(code.kind, ", in days since 1970-01-01")
            body += _of_number(code, field, span.start, real)
        fields.append(f"{kind} {field}; {comment(code.name + unit)}")
    return [
        *enums,
        comment("One row of the table. A number that is unknown is NAN."),
        *["typedef struct {", *indented(fields), f"}} {prefix}_row;", ""],
        *block(f"{macro}_API void {prefix}_encode(const {prefix}_row *row, {real} *input)", body),
        "",
        *_predict(encoding, prefix, real),
    ]
