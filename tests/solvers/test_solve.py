import tracemalloc
import warnings

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.solvers.problem import Problem

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(2500, 3)), RNG.normal(size=(2500, 2)), RNG.uniform(size=2500)
SOLVERS = [mx.LBFGS(), mx.SSBroyden(), mx.LevenbergMarquardt()]
MLP = mx.Linear(3, 8) >> mx.Tanh() >> mx.Linear(8, 2)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_weighted_terms_give_the_least_squares_solution(solver, backend):
    model = mx.Dense(3, 2).build(dtype="float64", backend=backend)
    terms = mx.Term(model, X, Y, sample_weight=WEIGHTS), mx.Term(model, X[:9] + 1, weight=0.3)
    solution = mx.solve(*terms, solver=solver)
    roots = np.sqrt(np.r_[WEIGHTS / WEIGHTS.sum(), [0.3 / 9] * 9])[:, None]
    a, b = np.vstack([X, X[:9] + 1]) * roots, np.vstack([Y, np.zeros((9, 2))]) * roots
    expected, squares, *_ = np.linalg.lstsq(a, b)
    np.testing.assert_allclose(model.params.array, expected.T, atol=1e-6)
    assert solution.converged
    assert solution.loss[-1] == pytest.approx(squares.mean())
    assert mx.from_json(mx.to_json(solver)) == solver


def test_an_optimizer_takes_a_trainers_steps():
    solved, trained = MLP.build(dtype="float64"), MLP.build(dtype="float64")
    optimizer = mx.Adam(mx.CosineDecay(0.1, 0, 9), clip_norm=0.1)
    solution = mx.solve(mx.Term(solved, X, Y, loss=mx.L1()), solver=optimizer, steps=9)
    trainer = mx.Trainer(trained, mx.L1(), optimizer)
    losses = [trainer.step(X, Y) for _ in range(9)]
    np.testing.assert_allclose(solved.params.to_vector(), trained.params.to_vector())
    assert solution.loss[:-1] == pytest.approx(losses[1:])
    assert not solution.converged


@pytest.mark.parametrize("solver", [*SOLVERS, mx.Adam(0.05)], ids=repr)
def test_frozen_weights_stay_and_losses_can_be_in_the_users_units(solver):
    heads = mx.Fork(mx.Linear(3, 2) >> mx.Unstandardize(2), mx.Linear(3, 1))
    model = (mx.Standardize(3) >> mx.Frozen(mx.Linear(3, 3)) >> heads).build(dtype="float64")
    frozen, y = model.params[1].copy(), (100 * X[:, :2] + Y, X[:, 2:])
    solution = mx.solve(mx.Term(model, X, y, standardized=False), solver=solver, steps=5)
    errors = (np.mean((a - b) ** 2) for a, b in zip(model(X), y, strict=True))
    assert solution.loss[-1] == pytest.approx(sum(errors))
    assert solution.loss[-1] < solution.loss[0]
    assert model.params[1] == frozen


@pytest.mark.parametrize("solver", [*SOLVERS, mx.SGD(3.0)], ids=repr)
def test_ctrl_c_leaves_the_best_weights(solver):
    model = MLP.build(dtype="float64")
    losses = [np.mean((model(X) - Y) ** 2)]

    def watch(solution):
        losses.append(np.mean((model(X) - Y) ** 2))
        assert solution.loss == pytest.approx(losses[1:])
        if len(solution.loss) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mx.solve(mx.Term(model, X, Y), solver=solver, on_step=watch)
    assert np.mean((model(X) - Y) ** 2) == min(losses)


def test_a_loss_that_overflows_leaves_the_best_weights():
    model = MLP.build()
    before = model.params.copy()
    solution = mx.solve(mx.Term(model, X, Y), solver=mx.SGD(1e6))
    assert "the loss became" in solution.reason
    assert (solution.converged, model.params) == (False, before)


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_a_step_into_nan_is_taken_back(solver):
    model = mx.Bias(1).build(dtype="float64")
    logarithm = model.derive(lambda net, x: ops.log(net(x)))
    mx.solve(mx.Term(logarithm, [[0.5]], [[-4.0]]), solver=solver)
    assert model([0.5]) == pytest.approx(np.exp(-4), rel=1e-4)


def test_on_step_may_end_it_and_a_bar_shows_the_loss(capsys):
    term = mx.Term(MLP.build(), X, Y)
    solution = mx.solve(term, on_step=lambda so_far: len(so_far.loss) == 3, progress=True)
    assert (len(solution.loss), solution.reason) == (3, "on_step returned True")
    assert f"loss={solution.loss[-1]:.4g}" in capsys.readouterr().err


def test_on_step_may_return_a_numpy_bool():
    solution = mx.solve(mx.Term(MLP.build(), X, Y), on_step=lambda s: np.min(s.loss) < np.inf)
    assert len(solution.loss) == 1


@pytest.mark.parametrize("solver", SOLVERS[:2], ids=repr)
def test_no_gradient_is_computed_twice(solver, monkeypatch):
    vectors, compute = [], Problem.loss_and_gradient

    def noting(problem, vector):
        vectors.append(vector.tobytes())
        return compute(problem, vector)

    monkeypatch.setattr(Problem, "loss_and_gradient", noting)
    mx.solve(mx.Term(MLP.build(dtype="float64"), X, Y), solver=solver, steps=3)
    assert len(set(vectors)) == len(vectors) > 3


def test_the_base_class_is_not_a_solver():
    with pytest.raises(mx.ConfigError, match="solver must be LBFGS"):
        mx.solve(mx.Term(MLP.build(), X, Y), solver=mx.Solver())


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_float32_gets_advice_only_when_it_is_the_limit(solver):
    with pytest.warns(UserWarning, match="float64"):
        mx.solve(mx.Term(mx.Linear(3, 2).build(), X, X[:, :2] / 3), solver=solver)
    with warnings.catch_warnings(action="error"):
        mx.solve(mx.Term(mx.Linear(3, 2).build(), X, Y), solver=solver)


def test_memory_does_not_grow_with_the_rows():
    model, peaks = MLP.build(dtype="float64"), []
    for rows in (20_000, 20_000, 200_000):
        term = mx.Term(model, np.resize(X, (rows, 3)), np.resize(Y, (rows, 2)))
        tracemalloc.start()
        mx.solve(term, solver=mx.LevenbergMarquardt(), steps=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_mistakes_are_named():
    term, lm = mx.Term(MLP.build(), X, Y), mx.LevenbergMarquardt()
    for call, message in [
        (mx.solve, "term 0 must be"),
        (lambda: mx.solve(term, mx.Term(MLP.build(), X)), "share its parameters"),
        (lambda: mx.solve(term, solver="lbfgs"), "solver must be"),
        (lambda: mx.solve(mx.Term(mx.Frozen(MLP).build(), X)), "nothing to solve"),
        (lambda: mx.solve(mx.Term(MLP.build(), X, loss=mx.L1()), solver=lm), "use LBFGS"),
        (lambda: mx.solve(mx.Term(mx.Linear(3, 9999).build(), X[:1]), solver=lm), "use LBFGS"),
        (lambda: mx.solve(mx.Term(MLP.build(), X, Y * 1e30)), "before the first step"),
        (lambda: mx.Term(MLP.build(), X, Y[1:]), "equally long"),
    ]:
        with pytest.raises(mx.MinidxError, match=message):
            call()


def test_a_classification_term_needs_labels():
    with pytest.raises(mx.DataError, match="CrossEntropy needs labels"):
        mx.Term(MLP.build(), X, loss=mx.CrossEntropy())


def scaled_net(outputs):
    body = mx.Linear(1, 8) >> mx.Tanh() >> mx.Linear(8, outputs)
    return (body >> mx.Unstandardize(outputs)).build(dtype="float64")


LINE = np.linspace(-1, 1, 60)[:, None]


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
@pytest.mark.parametrize("scale", [1e-9, 1e-6, 1e7])
def test_targets_of_any_scale_are_fitted(solver, scale):
    model, y = scaled_net(1), scale * np.sin(3 * LINE)
    mx.solve(mx.Term(model, LINE, y), solver=solver, steps=100)
    assert mx.metrics.r2(model(LINE), y) > 0.999


@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_outputs_of_unequal_scales_count_equally(solver):
    y = np.hstack([1e-5 * np.sin(3 * LINE), 1e7 * LINE**2])
    solution = mx.solve(mx.Term(model := scaled_net(2), LINE, y), solver=solver, steps=100)
    assert solution.loss[-1] == pytest.approx(np.mean(((model(LINE) - y) / y.std(0)) ** 2))
    assert solution.loss[-1] < 1e-3


def test_a_model_that_is_already_a_solution_reports_its_loss():
    solution = mx.solve(mx.Term(mx.Linear(1, 1, init="zeros").build(dtype="float64"), LINE))
    assert solution.converged and solution.loss == [0]
