"""What every layer must do."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import minidx as mx
from minidx.layers.base import with_leading
from minidx.shapes.nested import leaves, map_leaves, shape_of
from tests.finite_differences import assert_gradients_agree, slope
from tests.layer_table import NETS, flat, mse_for, ready_model, rows_at, rows_for

every_net = pytest.mark.parametrize("net", NETS.values(), ids=NETS)


def classes_in(value):
    if isinstance(value, tuple):
        return set().union(*map(classes_in, value))
    if not isinstance(value, mx.AnyLayer):
        return set()
    fields = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    return {type(value)} | classes_in(fields)


def test_no_layer_is_missing_from_the_table():
    exported = (getattr(mx, name) for name in mx.__all__)
    layers = {c for c in exported if isinstance(c, type) and issubclass(c, mx.AnyLayer)}
    assert layers - classes_in(tuple(NETS.values())) == {mx.AnyLayer, mx.Layer, mx.SameShape}


@every_net
def test_a_description_is_a_value(net):
    copies = [
        eval(repr(net), dict(vars(mx))),
        mx.from_json(mx.to_json(net)),
        pickle.loads(pickle.dumps(net)),
        copy.deepcopy(net),
    ]
    assert set(copies) == {net}
    assert list(NETS.values()).count(net) == 1
    with pytest.raises(AttributeError):
        setattr(net, dataclasses.fields(net)[0].name, 1)


@every_net
def test_a_model_survives_its_file_pickle_and_state_dict(net, tmp_path):
    model = ready_model(net, backend="numpy")
    model.save(tmp_path / "model")
    refilled = net.build(seed=5, backend="numpy")
    refilled.load_state_dict(model.state_dict())
    loaded = mx.load(tmp_path / "model", like=net, backend="numpy")
    x, _ = rows_for(model, 3)
    for other in (loaded, refilled, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (other.net, other.params) == (net, model.params)
        np.testing.assert_array_equal(flat(other(x)), flat(model(x)), strict=True)


@every_net
def test_a_rows_output_does_not_depend_on_its_batch(net):
    model = ready_model(net, dtype="float64", backend="numpy")
    x, y = rows_for(model, 3)
    assert (
        shape_of(model(x)) == shape_of(y) == with_leading((3,), net.output_shape(model.input_shape))
    )
    for k in range(3):
        np.testing.assert_allclose(
            flat(model(rows_at(x, k))), flat(rows_at(model(x), k)), atol=1e-13
        )


@every_net
@pytest.mark.parametrize("rows", [1, 17])
def test_parameter_gradients_agree_with_finite_differences(net, rows):
    model = ready_model(net, dtype="float64", backend="numpy")
    (x, y), rng = rows_for(model, rows), np.random.default_rng(3)
    _, grads = model.loss_and_grads(x, y, mse_for(model.output_shape), seed=0)

    for (path, values, _), (_, grad, _) in zip(model.params.leaves(), grads.leaves(), strict=True):
        start = values.copy()

        def loss(shift, values=values, start=start):
            values[...] = start + shift
            return model.loss_and_grads(x, y, mse_for(model.output_shape), seed=0)[0]

        direction = rng.normal(size=values.shape)
        is_frozen = net is NETS["Frozen"] and path[0] == 1
        assert_gradients_agree(np.vdot(grad, direction), 0 if is_frozen else slope(loss, direction))
        values[...] = start


@every_net
def test_input_gradients_agree_with_finite_differences(net):
    model = ready_model(net, dtype="float64", backend="numpy")
    x, incoming = rows_for(model, 3)
    grads, _ = model.backprop(x, incoming)
    assert shape_of(grads) == shape_of(x)
    for array, grad in zip(leaves(x), leaves(grads), strict=True):

        def score(shift, array=array):
            moved = map_leaves(lambda a: a + shift if a is array else a, x)
            return np.vdot(flat(model(moved)), flat(incoming))

        direction = np.random.default_rng(3).normal(size=array.shape)
        if array.dtype.kind == "i":
            assert not grad.any()
        else:
            assert_gradients_agree(np.vdot(grad, direction), slope(score, direction))
