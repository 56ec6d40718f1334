import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import safetensors

import minidx as mx
from minidx.functions.executable import Executable
from tests.layer_table import ready_model, rows_for

NET = mx.Linear(3, 4) >> mx.Tanh() >> mx.Linear(4, 1)
X, Y = rows_for(NET.build(backend="numpy"), 6)


@pytest.fixture
def model():
    return NET.build(backend="numpy")


class TestBuild:
    def test_the_seed_alone_decides_the_weights(self, model, backend):
        assert NET.build(0, backend=backend).params == model.params
        assert NET.build(1, backend=backend).params != model.params
        wide = NET.build(dtype="float64", backend=backend)
        assert (wide.params.to_vector().astype(np.float32) == model.params.to_vector()).all()
        assert (wide.net, wide.backend, wide.dtype) == (NET, backend, "float64")

    def test_scale_multiplies_the_matrices_only(self, model):
        for layer in (0, 2):
            model.params[layer][0].scale(0.5)
        assert NET.build(backend="numpy", scale=0.5).params == model.params

    @pytest.mark.parametrize(
        "option",
        [
            {"seed": -1},
            {"seed": None},
            {"dtype": "int32"},
            {"dtype": "real"},
            {"backend": "tpu"},
            {"threads": 0},
            {"scale": np.nan},
        ],
        ids=str,
    )
    def test_bad_options_are_named(self, option):
        with pytest.raises(mx.ConfigError, match=f"{next(iter(option))} must be"):
            NET.build(**option)

    def test_a_net_too_large_for_any_memory(self):
        with pytest.raises(mx.ConfigError, match="don't fit in memory"):
            mx.Linear(10**9, 10**9).build(backend="numpy")


class TestCall:
    def test_one_sample_or_a_batch_and_never_squeezed(self, backend):
        model = NET.build(backend=backend)
        inputs = (X[0], X[0].tolist(), X[:1], X, X[:0])
        assert [model(x).shape for x in inputs] == [(1,), (1,), (1, 1), (6, 1), (0, 1)]
        assert {(type(model(x)), model(x).dtype.name) for x in inputs} == {(np.ndarray, "float32")}

    @pytest.mark.parametrize("shape", [(), (4,), (6, 4), (3, 1), (1, 6, 3)])
    def test_any_other_shape_is_refused(self, model, shape):
        with pytest.raises(mx.ShapeError, match=r"takes one sample of shape \(3,\)"):
            model(np.zeros(shape))

    @pytest.mark.parametrize("x", [X, X[0]])
    def test_outputs_are_fresh_even_from_a_net_that_changes_nothing(self, x, backend):
        model = (mx.Input(3) >> mx.Dropout()).build(dtype="float64", backend=backend)
        first = model(x)
        model(x + 1)
        assert (first == x).all()
        assert not np.shares_memory(first, x)

    def test_params_are_live(self, backend):
        model = NET.build(backend=backend)
        model(X), model(X[0])
        weight, bias = model.params[2]
        weight.array[...], bias.inner.array[...] = 0, 7
        model.params *= 2
        assert (model(X) == model(X[0])).all()
        assert model(X[0]) == [14]

    def test_a_model_remembers_the_columns_of_its_first_frame(self, model, tmp_path):
        frame = pd.DataFrame(X, columns=["a", "b", "c"])
        mx.Trainer(model, mx.MSE(), mx.SGD()).fit(frame, pd.Series(Y[:, 0]))
        model.save(tmp_path / "model")
        for fitted in (model, copy.deepcopy(model), mx.load(tmp_path / "model", backend="numpy")):
            np.testing.assert_array_equal(fitted(frame), fitted(X))
            with pytest.raises(mx.DataError, match="another order"):
                fitted(frame[["b", "a", "c"]])
            with pytest.raises(mx.DataError, match=r"lacks \['c'\] and adds \['d'\]"):
                fitted.loss_and_grads(frame.rename(columns={"c": "d"}), Y, mx.MSE())

    def test_one_row_of_a_frame_must_have_those_columns_too(self, model):
        frame = pd.DataFrame(X, columns=["a", "b", "c"])
        mx.Trainer(model, mx.MSE(), mx.SGD()).fit(frame, Y)
        assert model(frame.iloc[0]) == model(pd.Series(X[0])) == model(X[0])
        with pytest.raises(mx.DataError, match="another order"):
            model(frame[["b", "a", "c"]].iloc[0])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def test_odd_arrays_act_as_clean_ones_and_are_never_written(backend):
    rng = np.random.default_rng(0)
    x, labels = rng.integers(0, 9, (7, 3)).astype(np.float32), rng.integers(0, 4, 7)
    model = mx.Linear(3, 4).build(backend=backend)
    start, trainer = model.params.copy(), mx.Trainer(model, mx.CrossEntropy(), mx.SGD(0.1))

    def results(x, labels):
        model.params.assign(start)
        outputs = model(x), model(x[0]), trainer.step(x, labels)
        trainer.fit(x, labels, batch_size=4, shuffle=False)
        return outputs, model.params.to_vector()

    expected = results(x, labels)
    for disguise in (
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: np.flip(np.flip(a).copy()),
        np.asfortranarray,
        read_only,
        unaligned,
        np.ndarray.tolist,
        *(lambda a, t=t: a.astype(t) for t in ("f8", "f2", ">f4", "i4", "i8", "u1", object)),
    ):
        given = disguise(x), disguise(labels)
        np.testing.assert_equal(results(*given), expected)
        np.testing.assert_equal([np.asarray(array) for array in given], [x, labels])


class TestGradients:
    def test_they_are_the_users_and_the_model_is_unchanged(self, backend):
        model = (NET >> mx.BatchNorm(1)).build(backend=backend)
        state = model.state_dict()
        loss, grads = model.loss_and_grads(X, Y, mx.MSE())
        kept = grads.copy()
        model.loss_and_grads(X[:3], Y[:3], mx.MSE())[1].scale(0)
        assert grads == kept
        assert type(loss) is float
        np.testing.assert_equal(model.state_dict(), state)

    def test_a_weight_of_two_is_a_repeated_row(self, model):
        weighted = model.loss_and_grads(X[:3], Y[:3], mx.MSE(), sample_weight=[2, 0, 1])
        repeated = model.loss_and_grads(X[[0, 0, 2]], Y[[0, 0, 2]], mx.MSE())
        assert weighted[0] == pytest.approx(repeated[0])
        assert (weighted[1] - repeated[1]).norm() < 1e-6

    @pytest.mark.parametrize("rows", [0, slice(None)])
    def test_backprop_of_a_losss_slope_gives_that_losss_gradients(self, model, rows):
        x, y = X[rows], Y[rows]
        for_x, grads = model.backprop(x, 2 * (model(x) - y) / y.size)
        assert for_x.shape == x.shape
        assert (grads - model.loss_and_grads(x, y, mx.MSE())[1]).norm() < 1e-6

    def test_the_seed_fixes_the_same_masks_in_both_methods(self):
        model = (mx.Diag(3) >> mx.Dropout()).build(dtype="float64", backend="numpy")
        mask, _ = model.backprop(X, np.ones_like(X), training=True, seed=4)
        loss, _ = model.loss_and_grads(X, 0 * X, mx.MSE(), seed=4)
        assert loss == pytest.approx(np.mean((X * mask) ** 2))
        assert (model.backprop(X, np.ones_like(X))[0] == 1).all()

    def test_output_grads_must_be_shaped_like_the_output(self, model):
        with pytest.raises(mx.ShapeError, match=r"output_grads has shape \(1, 1\).*\(6, 1\)"):
            model.backprop(X, Y[:1])


class TestPart:
    @pytest.fixture
    def whole(self, backend):
        encoder = mx.Standardize(3) >> mx.Linear(3, 2) >> mx.BatchNorm(2)
        return ready_model(mx.Sequential(encoder, mx.Linear(2, 3)), backend=backend)

    def test_parts_compose_to_the_whole(self, whole):
        np.testing.assert_allclose(whole.part(-1)(whole.part(0)(X)), whole(X), atol=1e-6)
        assert whole.part(0).part(1).net == mx.Linear(3, 2)
        assert list(whole.part(0).part(1).state_dict()) == ["weight", "bias"]

    def test_training_a_part_changes_that_part_of_the_whole_alone(self, whole):
        before, encoder = whole.state_dict(), whole.part(0)
        mx.Trainer(encoder, mx.MSE(), mx.AdamW(0.1)).step(X, X[:, :2])
        assert encoder.params == whole.params[0]
        changed = {name for name, a in whole.state_dict().items() if (a != before[name]).any()}
        assert {"0.1.weight", "0.2.running_mean"} <= changed
        assert not changed & {"0.0.mean", "1.weight", "1.bias"}

    @pytest.mark.parametrize("backend", ["numpy"])
    def test_a_part_saves_and_pickles_on_its_own(self, whole, tmp_path):
        encoder = whole.part(0)
        encoder.load_state_dict(encoder.state_dict())
        encoder.save(tmp_path / "part")
        loaded = mx.load(tmp_path / "part", backend="numpy")
        for other in (loaded, pickle.loads(pickle.dumps(encoder))):
            np.testing.assert_array_equal(other(X), encoder(X))

    @pytest.mark.parametrize("k", [3, -4, "0", 1.0])
    def test_a_part_that_is_not_there(self, model, k):
        with pytest.raises(mx.ConfigError, match="members 0 to 2"):
            model.part(k)


class TestStateDict:
    def test_it_holds_contiguous_copies(self, model):
        before, state = model.params.copy(), model.state_dict()
        assert state["0.weight"].shape == (4, 3)
        for array, leaf in zip(state.values(), model.params.leaves(), strict=True):
            assert array.flags.c_contiguous
            assert (array == leaf.array).all()
            array[...] = 0
        assert model.params == before

    def test_loading_keeps_views_alive_and_ignores_the_batch_count(self, model):
        params, other = model.params, NET.build(seed=1, backend="numpy")
        model.load_state_dict(other.state_dict() | {"1.num_batches_tracked": np.array(3)})
        assert params == other.params

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"2.bias": None}, mx.ShapeError, r"'2.bias' \(1,\) is missing"),
            ({"5.bias": [1]}, mx.ShapeError, "'5.bias'.* is not in the net"),
            ({"2.weight": np.ones((4, 1))}, mx.ShapeError, r"\(4, 1\), but the net needs \(1, 4\)"),
            ({"2.bias": [np.nan]}, mx.DataError, "'2.bias' holds NaN"),
            ({"2.bias": [1e300]}, mx.DataError, "too large for float32"),
            ({"2.bias": ["a"]}, mx.DataError, "text"),
            ({"3.mean": [0]}, mx.DataError, "'3.std' holds NaN"),
            ({"3.mean": [0], "3.std": [0]}, mx.DataError, "'3.std' must be above 0"),
        ],
    )
    def test_a_bad_one_changes_nothing(self, change, error, message):
        model, other = ((NET >> mx.Unstandardize(1)).build(s, backend="numpy") for s in (0, 1))
        before, state = model.state_dict(), other.state_dict() | change
        with pytest.raises(error, match=message):
            model.load_state_dict({name: a for name, a in state.items() if a is not None})
        np.testing.assert_equal(model.state_dict(), before)


class TestFile:
    def test_it_is_plain_safetensors_with_the_net_and_a_version(self, model, tmp_path):
        model.save(tmp_path / "model")
        with safetensors.safe_open(tmp_path / "model", "numpy") as file:
            assert mx.from_json(file.metadata()["net"]) == NET
            assert file.metadata()["format_version"] == "1"
            assert (file.get_tensor("0.weight") == model.params[0][0].array).all()
        assert [path.name for path in tmp_path.iterdir()] == ["model"]

    def test_like_checks_the_net(self, model, tmp_path):
        model.save(tmp_path / "model")
        with pytest.raises(mx.ShapeError, match=r"Tanh\(\) where `like` has ReLU\(\)"):
            mx.load(tmp_path / "model", like=mx.Linear(3, 4) >> mx.ReLU() >> mx.Linear(4, 1))


def test_the_summary_lists_layers_shapes_and_counts(model):
    lines = [line.split() for line in model.summary().splitlines()]
    assert ["0", "Linear(3,", "4)", "(4,)", "16"] in lines
    assert lines[-1] == ["Total", "21"]


def test_equal_models_are_saved_as_equal_bytes(tmp_path):
    saved = set()
    for _ in range(8):
        mx.Linear(2, 3).build(backend="numpy").save(tmp_path / "model")
        saved.add((tmp_path / "model").read_bytes())
    assert len(saved) == 1


def test_a_long_call_comes_back_to_python_often_enough_to_be_interrupted(monkeypatch):
    model = (mx.Linear(1, 300) >> mx.Linear(300, 300) >> mx.Linear(300, 1)).build()
    x, sizes, run = np.ones((25_000, 1), np.float32), [], Executable.bind
    whole = model(x[:2])[0]
    monkeypatch.setattr(Executable, "bind", lambda *a: sizes.append(a[2]) or run(*a))
    assert (model(x) == whole).all()
    assert sum(sizes) == len(x)
    assert max(sizes) * 300 * 300 < 1e9
