"""ONNX's own tests of single operators, with all inputs but one float array made constants."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import minidx as mx
from minidx.importing.graph import ELEMENT_TYPES
from minidx.importing.operators import OPERATORS
from minidx.shapes.nested import leaves


def graphs(graph):
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs(attribute.g)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def applies(case):
    operators = {node.op_type for graph in graphs(case.model.graph) for node in graph.node}
    arrays = [as_array(x) for side in case.data_sets[0] for x in side]
    return (
        operators <= {*OPERATORS, "Constant"}
        and all(isinstance(x, np.ndarray | np.generic) for x in arrays)
        and all(x.dtype.name in ELEMENT_TYPES.values() for x in arrays)
        and any(as_array(x).dtype == np.float32 for x in case.data_sets[0][0])
    )


def verdict(case, path, backend):
    inputs, expected = ([*map(as_array, side)] for side in case.data_sets[0])
    given = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
    x = given.pop(next(name for name, x in given.items() if x.dtype == np.float32))
    onnx.save(case.model, path)
    try:
        model = mx.from_onnx(path, constants=given, backend=backend)
        found = leaves(model(x.reshape(1, *model.input_shape)))
    except mx.MinidxError as error:
        return f"refused: {error}"
    for y, wanted in zip(found, expected, strict=True):
        if wanted.shape not in (y.shape, y.shape[1:]):
            return f"wrong: shape {y.shape}, not {wanted.shape}"
        if not np.allclose(y.ravel(), wanted.ravel(), case.rtol, 1e-5, equal_nan=True):
            return f"wrong: {y.ravel()[:6]}, not {wanted.ravel()[:6]}"
    return "right"


@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_nine_in_ten_are_right_and_none_is_wrong(backend, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [*filter(applies, collect_testcases())]
    # The expanded forms of operators are long, and so run on one back end.
    cases = [case for case in cases if backend == "numpy" or "expanded" not in case.name]
    found = {case.name: verdict(case, tmp_path / "node.onnx", backend) for case in cases}
    others = {name: text for name, text in found.items() if text != "right"}
    print(*others.items(), f"{len(found) - len(others)} of {len(found)} are right", sep="\n")
    assert len(found) > 500
    assert not [name for name, text in others.items() if text.startswith("wrong")]
    assert len(others) < 0.1 * len(found)
