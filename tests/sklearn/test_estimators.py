"""What the estimators add to scikit-learn's, and how they fail."""

import copy
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.utils import compute_sample_weight

import minidx as mx
from minidx.compiler.backends.numpy import NumpyBackend
from minidx.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 4))
LABELS = (X[:, 0] > 0).astype(int) + (X[:, 0] > 1)
NAMES = np.array(["ant", "bee", "cat"])[LABELS]
Y = X @ [1.0, -2, 0.5, 0]
QUICK = {
    "hidden_layer_sizes": (8,),
    "learning_rate_init": 0.05,
    "max_iter": 8,
    "random_state": 0,
    "backend": "numpy",
}


def classifier(**options):
    return MLPClassifier(**QUICK | options)


def regressor(**options):
    return MLPRegressor(**QUICK | options)


def test_float32_is_the_default(backend):
    single = classifier(backend=backend).fit(X, NAMES)
    double = classifier(backend=backend, dtype="float64").fit(X, NAMES)
    assert single.model_.backend == backend
    assert (single.coefs_[0].dtype, single.predict_proba(X).dtype) == (np.float32, np.float32)
    assert (double.coefs_[0].dtype, double.predict_proba(X).dtype) == (np.float64, np.float64)
    np.testing.assert_allclose(single.loss_curve_, double.loss_curve_, rtol=1e-4)


@pytest.mark.parametrize("duplicate", [lambda e: pickle.loads(pickle.dumps(e)), copy.deepcopy])
def test_a_copy_trains_on_as_the_original_does(duplicate, backend):
    original = classifier(dropout=0.2, backend=backend).fit(X, NAMES)
    copied, before = duplicate(original), original.coefs_[0].copy()
    copied.partial_fit(X, NAMES)
    assert not np.array_equal(copied.coefs_[0], before)
    np.testing.assert_array_equal(original.coefs_[0], before)
    original.partial_fit(X, NAMES)
    np.testing.assert_array_equal(copied.predict_proba(X), original.predict_proba(X))


def test_partial_fit_resumes_a_schedule_after_pickling():
    unbroken, resumed = (regressor(solver="sgd", learning_rate="invscaling") for _ in range(2))
    for _ in range(4):
        unbroken.partial_fit(X, Y)
        resumed = pickle.loads(pickle.dumps(resumed.partial_fit(X, Y)))
    assert resumed.loss_curve_ == unbroken.loss_curve_


def test_a_batch_may_lack_a_class():
    estimator = classifier(warm_start=True)
    for _ in range(15):
        for absent in ("ant", "bee", "cat"):
            rows = absent != NAMES
            estimator.partial_fit(X[rows], NAMES[rows], classes=["cat", "bee", "ant"])
    assert estimator.classes_.tolist() == ["ant", "bee", "cat"]
    assert estimator.score(X, NAMES) > 0.9


def test_early_stopping_at_the_limit_keeps_the_best_epoch():
    """A fit with net= draws two seeds and then the split, which is made again here."""
    net = mx.Linear(4, 8) >> mx.BatchNorm(8) >> mx.Linear(8, 1)
    options = {"learning_rate_init": 0.5, "max_iter": 6, "validation_fraction": 0.25}
    estimator = regressor(net=net, early_stopping=True, **options).fit(X, Y)
    scores, rng = estimator.validation_scores_, np.random.RandomState(0)
    assert len(scores) == 6 and max(scores) > scores[-1] + 1e-3
    rng.randint(2**31 - 1, size=2)
    _, x, _, y = train_test_split(X, Y, test_size=0.25, random_state=rng)
    assert estimator.score(x, y) == pytest.approx(max(scores), abs=1e-5)


def test_divergence_names_the_step_and_leaves_finite_weights(backend):
    estimator = regressor(solver="sgd", learning_rate_init=1e6, max_iter=50, backend=backend)
    with pytest.raises(mx.DivergenceError, match=r"(?s)step \d+.*learning_rate_init"):
        estimator.fit(X, Y)
    assert all(np.isfinite(array).all() for array in estimator.coefs_ + estimator.intercepts_)


def test_an_interrupt_keeps_the_work_so_far(monkeypatch):
    def interrupt(message):
        if message.startswith("epoch 3"):
            raise KeyboardInterrupt

    monkeypatch.setattr("builtins.print", interrupt)
    with pytest.warns(UserWarning, match="interrupted after 3"):
        estimator = regressor(verbose=True).fit(X, Y)
    np.testing.assert_array_equal(estimator.predict(X), regressor(max_iter=3).fit(X, Y).predict(X))


def test_only_an_unfinished_fit_warns(recwarn, capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter=8"):
        regressor().fit(X, Y)
    regressor().partial_fit(X, Y)
    assert not capsys.readouterr().out
    regressor(tol=100, n_iter_no_change=1, verbose=1).fit(X, Y)
    assert not recwarn.list
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 4 and lines[0].startswith("epoch 1: loss") and "stopping" in lines[-1]


def test_a_data_frame_with_text_labels(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    estimator = classifier(early_stopping=True).fit(frame, pd.Series(NAMES, dtype="category"))
    plain = classifier(early_stopping=True).fit(X, NAMES)
    assert estimator.predict(frame).tolist() == plain.predict(X).tolist()
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[list("dcba")])
    estimator.model_.save(tmp_path / "net.safetensors")
    loaded = mx.load(tmp_path / "net.safetensors", backend="numpy")
    np.testing.assert_allclose(softmax(loaded(frame), 1), estimator.predict_proba(frame), 1e-4)
    with pytest.raises(mx.DataError, match="order"):
        loaded(frame[list("dcba")])


def test_one_class_has_one_column():
    estimator = classifier().fit(X, ["ant"] * len(X))
    assert estimator.predict(X[:2]).tolist() == ["ant", "ant"]
    assert estimator.predict_proba(X[:2]).tolist() == [[1], [1]]


def test_the_weights_are_live():
    estimator = pickle.loads(pickle.dumps(regressor(hidden_layer_sizes=()).fit(X, Y)))
    estimator.coefs_, estimator.intercepts_[0] = [np.ones((4, 1))], [10]
    estimator.coefs_[0][3] = 0
    with pytest.raises(mx.ShapeError, match=r"\(1, 4\).*\(4, 1\)"):
        estimator.coefs_[:] = [np.zeros((1, 4))]
    np.testing.assert_allclose(estimator.predict(X), X[:, :3].sum(1) + 10, rtol=1e-5)
    assert not hasattr(clone(estimator), "coefs_")


def test_dropout_acts_in_training_only_and_differs_between_warm_starts():
    still = {"learning_rate_init": 1e-12, "max_iter": 1, "shuffle": False, "warm_start": True}
    estimator = regressor(dropout=0.5, **still).fit(X, Y).fit(X, Y).fit(X, Y)
    assert estimator.model_.net.layers[2] == mx.Dropout(0.5)
    assert np.ptp(estimator.loss_curve_[1:]) > 1e-3
    np.testing.assert_array_equal(estimator.predict(X), estimator.predict(X))


@pytest.mark.parametrize("class_weight", ["balanced", {"cat": 5, "ant": 0.5}], ids=str)
def test_class_weight_multiplies_sample_weight(class_weight):
    given = np.full(len(X), 2.0)
    weighted = classifier(class_weight=class_weight).fit(X, NAMES, given)
    expected = classifier().fit(X, NAMES, given * compute_sample_weight(class_weight, NAMES))
    np.testing.assert_allclose(weighted.loss_curve_, expected.loss_curve_, rtol=1e-5)


def test_a_batch_that_weighs_nothing_does_no_harm():
    estimator = regressor(batch_size=10, shuffle=False).fit(X, Y, np.arange(len(X)) >= 10)
    assert estimator.score(X, Y) > 0.95


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_binary_net_has_one_output_or_two(outputs):
    estimator = classifier(net=mx.Linear(4, outputs), max_iter=40).fit(X, LABELS > 0)
    assert estimator.predict_proba(X).shape == (len(X), 2)
    assert estimator.score(X, LABELS > 0) > 0.9


def test_a_convolution_takes_flat_rows_or_images():
    net = mx.Input(1, 2, 2) >> mx.Conv2d(1, 5, 2) >> mx.Tanh() >> mx.Flatten() >> mx.Linear(5, 3)
    images = X.reshape(-1, 1, 2, 2)
    flat, shaped = (classifier(net=net, max_iter=40).fit(x, NAMES) for x in (X, images))
    np.testing.assert_array_equal(flat.predict_proba(X), shaped.predict_proba(images))
    assert flat.score(X, NAMES) > 0.9


def test_a_net_may_standardize():
    net = mx.Standardize(4) >> mx.Linear(4, 1) >> mx.Unstandardize(1)
    x, y = 1e3 * X + 5e3, 1e4 * Y - 1e5
    assert regressor(net=net, batch_size=10).fit(sparse.csr_array(x), y).score(x, y) > 0.99


def test_a_net_may_take_indices():
    indices = RNG.integers(0, 6, (len(X), 2))
    estimator = regressor(net=mx.SparseLinear(6, 1, 2), batch_size=5).fit(indices, indices.sum(1))
    assert estimator.score(indices, indices.sum(1)) > 0.95
    with pytest.raises(mx.DataError, match="6 in row 1"):
        estimator.predict([[0, 1], [6, 1]])
    with pytest.raises(mx.DataError, match="sparse matrix"):
        estimator.predict(sparse.csr_array(indices))


def test_a_search_over_nets():
    nets = [mx.Frozen(mx.Linear(4, 1)) >> mx.Bias(1), mx.Linear(4, 1)]
    search = GridSearchCV(regressor(batch_size=10), {"net": nets}, cv=2).fit(X, Y)
    assert search.best_estimator_.model_.net == nets[1]


def test_a_sparse_matrix_is_never_dense_all_at_once():
    x = sparse.random_array((3000, 5000), density=0.001, format="csr", rng=0, dtype=np.float32)
    y, options = x.sum(1), {"max_iter": 1, "early_stopping": True}
    tracemalloc.start()
    try:
        estimator = regressor(**options).fit(x, y)
        predictions = estimator.predict(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    dense = x.toarray()
    assert peak < dense.nbytes / 3
    np.testing.assert_allclose(predictions, regressor(**options).fit(dense, y).predict(dense), 1e-4)


def test_hyper_parameters_stay_out_of_the_compiled_program(monkeypatch):
    programs, compile_program = [], NumpyBackend.compile

    def record(self, program, dtype):
        nodes = program.nodes()
        programs.append([(n.op, n.shape, [nodes.index(i) for i in n.inputs]) for n in nodes])
        return compile_program(self, program, dtype)

    monkeypatch.setattr(NumpyBackend, "compile", record)
    classifier(dropout=0.1).fit(X, NAMES)
    others = {"alpha": 0.2, "learning_rate_init": 0.003, "beta_1": 0.8, "batch_size": 7}
    classifier(dropout=0.3, max_iter=1, **others).fit(X[:50], NAMES[:50])
    first, second = programs
    assert first == second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "lbfgs", "dropout": 0.1}, "no dropout"),
        ({"activation": "gelu"}, "activation must be .*'relu', not 'gelu'"),
        ({"hidden_layer_sizes": (8, 0)}, "hidden_layer_sizes must"),
        ({"hidden_layer_sizes": "8"}, "hidden_layer_sizes must"),
        ({"batch_size": 0.5}, "batch_size must"),
        ({"alpha": -1}, "alpha must"),
        ({"random_state": np.random.default_rng(0)}, "random_state must"),
        ({"dropout": 1}, "dropout must"),
        ({"dtype": "int8"}, "dtype must"),
        ({"class_weight": {"ant": -1}}, "class_weight must"),
        ({"net": mx.Linear(4, 3).build(backend="numpy")}, "net must"),
        ({"net": mx.Linear(4, 3), "dropout": 0.1}, "put Dropout layers in it"),
        ({"net": mx.Linear(5, 3)}, r"\(120, 4\), but the net takes rows of shape \(5,\)"),
        ({"net": mx.Linear(4, 2)}, r"gives shape \(2,\), but y needs shape \(3,\)"),
        ({"net": mx.Linear(4, 3) >> mx.Softmax()}, r"ends in Softmax\(\)"),
        ({"early_stopping": True, "validation_fraction": 0}, "fewer than 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_refused_by_name(options, message):
    estimator = classifier(**options)
    with pytest.raises(mx.MinidxError, match=message):
        estimator.fit(X, NAMES)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.fit(X[:, :2], Y), "y is continuous"),
        (lambda e: e.fit(X[:, :2], LABELS, -np.ones(120)), "sample_weight has -1.0 in row 0"),
        (lambda e: e.fit(X * 1e40, LABELS), "row 0, column 0, but needs a finite float32"),
        (lambda e: e.partial_fit(X[:2], ["ant", "dog"]), "label 'dog'"),
        (lambda e: e.partial_fit(X, LABELS), "not one of the classes"),
        (lambda e: e.partial_fit(X, X[:, :3] > 0), "fitted on one label per row"),
        (lambda e: e.partial_fit(X, NAMES, classes=["ant", "bee"]), "fitted on .*'cat'"),
        (lambda e: e.set_params(early_stopping=True).partial_fit(X, NAMES), "early_stopping"),
        (lambda e: e.set_params(class_weight="balanced").partial_fit(X, NAMES), "all the rows"),
        (lambda e: e.set_params(class_weight="balanced").fit(X, X > 0), "one class per row"),
        (lambda e: e.set_params(warm_start=True).fit(X, LABELS), "start afresh"),
        (lambda e: e.set_params(activation="tanh").partial_fit(X, NAMES), "Tanh.*start afresh"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_call_changes_nothing(call, message):
    estimator = classifier().fit(X, NAMES)
    before = estimator.predict_proba(X)
    with pytest.raises(mx.MinidxError, match=message):
        call(estimator)
    np.testing.assert_array_equal(estimator.predict_proba(X), before)
    assert estimator.classes_.tolist() == ["ant", "bee", "cat"]
    assert len(estimator.loss_curve_) == 8


def test_other_refusals():
    with pytest.raises(mx.ConfigError, match="classes="):
        classifier().partial_fit(X, NAMES)
    with pytest.raises(mx.DataError, match=r'row 1, but loss="poisson"'):
        regressor(loss="poisson").fit(X[:2], [1, -1])
    with pytest.raises(mx.DataError, match="needs 4 identity outputs"):
        regressor().fit(X, Y).partial_fit(X, X)
    with pytest.raises(mx.DataError, match="all have a weight of zero"):
        regressor(early_stopping=True).fit(X, Y, np.arange(len(X)) == 0)


def test_without_scikit_learn_the_import_names_the_extra():
    code = "import sys; sys.modules['sklearn'] = None; import minidx.sklearn"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError" in result.stderr and ".[sklearn]" in result.stderr
