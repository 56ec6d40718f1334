import numpy as np
import pytest
from sklearn import metrics as oracle

import minidx as mx
from minidx.metrics import accuracy, confusion_matrix, r2

RNG = np.random.default_rng(0)
SCORES, LABELS = RNG.normal(size=(50, 4)), RNG.integers(0, 4, 50)


@pytest.mark.parametrize("outputs", [SCORES, SCORES.tolist(), SCORES.argmax(1)])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], LABELS.astype(float)])
def test_class_metrics_match_scikit_learn(outputs, labels):
    predicted = SCORES.argmax(1)
    assert accuracy(outputs, labels) == oracle.accuracy_score(LABELS, predicted)
    expected = oracle.confusion_matrix(LABELS, predicted)
    np.testing.assert_array_equal(confusion_matrix(outputs, labels), expected)


def test_distributions_count_as_their_likeliest_class():
    assert accuracy(SCORES, np.eye(4)[LABELS] * 0.6 + 0.1) == accuracy(SCORES, LABELS)


def test_one_output_is_the_probability_of_class_one():
    outputs, labels = np.array([[0.1], [0.7], [0.6], [0.4]]), [0, 1, 0, 0]
    assert accuracy(outputs, labels) == 0.75
    assert confusion_matrix(outputs, labels).tolist() == [[2, 1], [0, 1]]
    assert accuracy(outputs - 0.5 > 0, labels) == 0.75


def test_an_absent_class_keeps_its_row_and_column():
    assert confusion_matrix([[1.0, 0, 0]], [0]).tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("shape", [(30,), (30, 1), (30, 3)])
def test_r2_matches_scikit_learn(shape):
    targets = np.random.default_rng(1).normal(size=shape)
    outputs = targets + np.random.default_rng(2).normal(0, 0.5, shape)
    assert r2(outputs, targets.squeeze()) == pytest.approx(oracle.r2_score(targets, outputs))


def test_r2_of_a_constant_column():
    assert r2([0.1] * 3, [0.1] * 3) == 1
    assert r2([0.1, 0.2, 0.1], [0.1] * 3) == 0


@pytest.mark.parametrize(
    ("metric", "outputs", "truth", "error", "message"),
    [
        (accuracy, SCORES, LABELS[1:], mx.DataError, "50 rows, but labels has 49"),
        (accuracy, SCORES[:2], [0, 4], mx.DataError, "4 in row 1.*from 0 to 3"),
        (accuracy, SCORES[:2], [0.5, 1], mx.DataError, "0.5 in row 0"),
        (accuracy, SCORES[:2], ["a", "b"], mx.DataError, "text"),
        (accuracy, [[-2.0], [3.0]], [0, 1], mx.DataError, "outputs > 0"),
        (accuracy, [[0, np.nan]], [0], mx.DataError, "nan in row 0"),
        (accuracy, [], [], mx.DataError, "one or more rows"),
        (confusion_matrix, SCORES, SCORES[:, :3], mx.ShapeError, r"\(50, 3\)"),
        (confusion_matrix, [10**6], [0], mx.DataError, "1,000,001 classes"),
        (r2, (SCORES, SCORES), SCORES, mx.DataError, "several outputs, pass only one"),
        (r2, SCORES, LABELS, mx.ShapeError, r"\(50, 4\).*\(50,\)"),
    ],
)
def test_bad_input_is_refused(metric, outputs, truth, error, message):
    with pytest.raises(error, match=message):
        metric(outputs, truth)
