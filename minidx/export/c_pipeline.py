"""The steps from a model, or a compiled function, to the text of its header."""

from dataclasses import replace
from typing import Any

import numpy as np

from minidx.compiler.graph import opset
from minidx.compiler.precision import numpy_dtype
from minidx.errors import ConfigError
from minidx.export import c_text
from minidx.export.c_header import Header
from minidx.export.c_self_check import as_hops, self_check, synthetic_rows
from minidx.export.c_table import table_functions
from minidx.export.compiled import frozen_function
from minidx.export.freezing import freeze, one_hop, with_late_reshapes
from minidx.export.graph import FLOAT, ExportGraph, exportable
from minidx.export.integers.calibration import checked_rows, errors
from minidx.export.integers.quantizer import quantized
from minidx.export.integers.stages import staged
from minidx.export.legend import Legend, legend_of
from minidx.export.report import ExportReport
from minidx.functions.arrays import ArraySpec
from minidx.models.aliases import AnyModel
from minidx.models.model import Data
from minidx.tables.encoding import encoding_of
from minidx.training.compiled import CompiledFunction, traced_for

# This many weights make about a gigabyte of text.
_MOST_WEIGHTS = 1 << 26


def _check_size(net: ExportGraph) -> None:
    count = sum(map(np.size, [*net.constants.arrays.values(), *net.initial.values()]))
    if count > _MOST_WEIGHTS:
        raise ConfigError(f"the net has {count:,} weights, but a header holds {_MOST_WEIGHTS:,}")


def header_of_model(
    model: AnyModel,
    prefix: str,
    integers: str | None,
    activations: str,
    calibration: Data | None,
    stream: bool,
    dtype: str,
) -> tuple[str, ExportReport]:
    source = exportable(model)
    net = exact = with_late_reshapes(freeze(source, dtype))
    _check_size(exact)
    given = [] if calibration is None else checked_rows(source, calibration)
    if stream:
        one_hop(exact, has_rings=False)  # raises before the slow part
    accuracy: dict[str, Any] = {}
    if integers:
        rows = dict(zip(exact.inputs, given, strict=True))
        result = quantized(exact, integers, "q8" if activations == "int8" else "q16", rows)
        net = result.net
        accuracy = {"limits": result.limits, "float_layers": result.float_layers}
        accuracy |= errors(exact, net, rows)
    tested = synthetic_rows(source.signature.inputs, source, given)
    if stream:
        step, streamed = one_hop(net, has_rings=not integers)
        net, tested = step, as_hops(tested, net, streamed)
    stages = staged(net) if integers else [net]
    header = Header(stages, prefix, has_state=stream)
    report = replace(header.report, **accuracy)
    ending = self_check(stages, header.routines, prefix, tested)
    if not stream and (encoding := encoding_of(source.attachments, source.signature)):
        ending = table_functions(encoding, prefix, c_text.type_of(np.dtype(dtype))) + ending
    return header.text(model.summary(), legend_of(source), report, ending), report


def header_of_function(
    f: CompiledFunction, prefix: str, example: tuple[Any, ...], dtype: str
) -> tuple[str, ExportReport]:
    traced = traced_for(f, example)
    net = frozen_function(traced, np.dtype(dtype))
    _check_size(net)
    header = Header([net], prefix, has_state=True)
    if not net.inputs:
        raise ConfigError("a function that is exported needs an argument")
    specs = []
    for x in net.inputs.values():
        name = x.op.name if isinstance(x.op, opset.Feed) else ""
        specs.append(traced.index_specs.get(name, ArraySpec.finite(name, x.shape, FLOAT)))
    tested = [
        rows.astype(numpy_dtype(x.dtype, FLOAT))
        for rows, x in zip(synthetic_rows(specs), net.inputs.values(), strict=True)
    ]
    ending = self_check([net], header.routines, prefix, tested)
    return header.text("", Legend(), header.report, ending), header.report
