import json

import pytest

import minidx as mx
from tests.layer_table import NETS

OTHERS = [
    mx.MSE(),
    mx.Huber(0.3),
    mx.CrossEntropy(weight=(1.0, 2.5)),
    mx.BCEWithLogits(pos_weight=2.0),
    mx.SGD(mx.StepDecay(0.1, 0.5, 10), 0.9, nesterov=True),
    mx.AdamW(1e-30, (0.8, 0.9), decay_classes=(mx.GradClass.BIAS, mx.GradClass.CONNECTIVE)),
    mx.TrainParams(mx.LinearDecay(1e-2, 1e-6), l2=1e-4).rmsprop(0.9, 0.5, similarity_penalty=0.1),
    mx.CosineDecay(1.0, 0.0, 5),
]


def linear(i, o, **more):
    return {"type": "Linear", "in_features": i, "out_features": o, **more}


def sequential(*layers):
    return {"type": "Sequential", "layers": list(layers)}


def faults(data, error=mx.ConfigError, **options):
    with pytest.raises(error) as caught:
        mx.from_json(data if isinstance(data, str) else json.dumps(data), **options)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("value", [*NETS.values(), *OTHERS], ids=lambda v: type(v).__name__)
def test_round_trip(value):
    back = mx.from_json(mx.to_json(value))
    assert (back, hash(back), repr(back)) == (value, hash(value), repr(value))
    assert vars(back).keys() == vars(value).keys()


def test_defaults_may_be_left_out_and_a_whole_number_is_a_float():
    assert mx.from_json('{"type": "Adam", "lr": 1}') == mx.Adam(1.0)
    assert mx.from_json('{"type": "Softmax", "temperature": 2}') == mx.Softmax(2.0)


def test_every_fault_is_reported_with_its_path():
    net = sequential(
        {"type": "Linear", "in_feature": 3, "out_features": 0},
        {"type": "Relu"},
        {"type": "Residual", "inner": sequential({"type": "Dropout", "p": 2}), "extra": 1},
        linear(3, 3, init="glorrot"),
        "Tanh",
        {"type": "MSE"},
    )
    assert faults(net) == [
        "$.layers[0].in_feature: Linear has no such field; did you mean 'in_features'?",
        "$.layers[0].in_features: Linear needs this field",
        "$.layers[0].out_features: must be a whole number of 1 or more, not 0",
        "$.layers[1].type: there is no layer 'Relu'; did you mean 'ReLU'? "
        "If it is your own class, import its module first",
        "$.layers[2].extra: Residual has no such field; it has inner",
        "$.layers[2].inner.layers[0].p: must be a number from 0 to 1, not 2",
        "$.layers[3].init: must be 'default' or 'glorot' or 'he' or 'zeros', "
        "not \"glorrot\"; did you mean 'glorot'?",
        '$.layers[4]: this needs to be an object whose "type" names the layer class',
        "$.layers[5]: MSE is not a valid layer",
    ]


def test_a_flood_of_faults_is_cut_short():
    assert len(faults(sequential(*[{"type": "Relu"}] * 5000))) == 100


@pytest.mark.parametrize("size", [True, "3", 3.0, 3.5, None, [3], {}, -1])
def test_a_size_is_a_whole_number_and_nothing_else(size):
    (fault,) = faults(linear(size, 2))
    assert fault.startswith("$.in_features: must be a whole number of 1 or more")


@pytest.mark.parametrize("rate", ["NaN", "Infinity", "1e999", "-1", "true", '"0.1"', "[{}]"])
def test_a_rate_is_a_finite_number_or_a_schedule(rate):
    assert "lr" in faults(f'{{"type": "Adam", "lr": {rate}}}')[0]


def test_a_misfit_is_a_shape_error_at_the_layer_that_does_not_fit():
    net = sequential(sequential(linear(2, 3), {"type": "ReLU"}, linear(4, 1)))
    (fault,) = faults(net, mx.ShapeError)
    assert fault.startswith("$.layers[0].layers[2]: ")
    assert "in_features=3 would fit" in fault


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "ends too soon"),
        ('{"type": "ReLU",}', "trailing comma"),
        ('// note\n{"type": "ReLU"}', "no comments"),
        ("{'type': 'ReLU'}", "double quotes"),
        ('{"type": "ReLU", "type": "Tanh"}', "'type' appears twice"),
        ("[]", '"type"'),
        ('{"type": "os.system"}', "there is no description 'os.system'"),
        ('{"type": "Sequential", "layers": []}', "at least one layer"),
        ('{"type": "ReLU", "a\\nb": 1}', '$["a\\nb"]'),
    ],
)
def test_bad_text_names_the_cause(text, cause):
    (fault,) = faults(text)
    assert cause in fault


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_allowed(encoding):
    assert mx.from_json('{"type": "ReLU"}'.encode(encoding)) == mx.ReLU()
    assert mx.from_json('\ufeff{"type": "ReLU"}') == mx.ReLU()


def test_kind_and_like_check_the_result():
    net = mx.Linear(2, 3) >> mx.Dropout(0.1)
    assert mx.from_json(mx.to_json(net), like=mx.Linear(2, 3) >> mx.Dropout(0.5)) == net
    assert (
        "Linear(2, 4)"
        in faults(mx.to_json(net), mx.ShapeError, like=mx.Linear(2, 4) >> net.layers[1])[0]
    )
    assert faults(mx.to_json(net), kind=mx.Loss) == ["$: Sequential is not a valid loss"]


def test_a_users_class_is_read_once_it_is_defined():
    text = '{"type": "Blend", "shares": [1, 2], "inner": [{"type": "Tanh"}]}'
    assert "import its module first" in faults(text, kind=mx.Layer)[0]

    class Blend(mx.SameShape):
        shares: tuple[float, ...]
        inner: tuple[mx.AnyLayer, ...]

    assert mx.from_json(text, kind=mx.Layer) == Blend((1.0, 2.0), (mx.Tanh(),))
