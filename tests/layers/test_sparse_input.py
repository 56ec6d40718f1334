import numpy as np
import pytest

import minidx as mx

SPARSE = mx.Input(2, 3) >> mx.SparseLinear(7, 18, 3)
INDICES = np.array([[[0, 6, -1], [-1, -1, -1]], [[2, 2, 5], [-1, 4, 0]]])


def test_it_equals_linear_on_the_dense_form(backend):
    dense = (mx.Input(2, 7) >> mx.Linear(7, 18)).build(backend="numpy")
    sparse = SPARSE.build(seed=1, backend=backend)
    sparse.load_state_dict(dense.state_dict())
    x, y = (INDICES[..., None] == np.arange(7)).sum(-2), np.ones((2, 2, 18))
    np.testing.assert_allclose(sparse(INDICES), dense(x), atol=1e-6)
    _, grads = sparse.loss_and_grads(INDICES, y, mx.MSE())
    _, expected = dense.loss_and_grads(x, y, mx.MSE())
    np.testing.assert_allclose(grads.to_vector(), expected.to_vector(), atol=1e-6)


@pytest.mark.parametrize("index", [7, -2, 2**32 + 1, 1.5, np.nan])
def test_a_bad_index_is_refused_with_its_row(index, backend):
    model, y = SPARSE.build(backend=backend), np.ones((2, 2, 18))
    x = INDICES.astype(type(index))
    x[1, 0, 2] = index
    trainer = mx.Trainer(model, mx.MSE(), mx.SGD(0.1))
    for call in (trainer.fit, trainer.step, model.backprop, lambda x, y: model(x)):
        with pytest.raises(mx.DataError, match=r"row 1, at \[0, 2\].*-1 \(padding\) to 6"):
            call(x, y)
    with pytest.raises(mx.DataError, match="row 0"):
        model(x[1])


def test_each_slice_of_the_input_has_its_own_limit():
    branches = (
        mx.Slice(0, 1) >> mx.SparseLinear(9, 2, 1),
        mx.Slice(1, 2) >> mx.SparseLinear(3, 2, 1),
    )
    model = (mx.Input(2) >> mx.Concat(*branches)).build(backend="numpy")
    assert model([8, 2]).shape == (4,)
    with pytest.raises(mx.DataError, match=r"column 1.* to 2"):
        model([2, 3])


@pytest.mark.parametrize(
    "table",
    [mx.SparseLinear(7, 2, 3), mx.Embedding(7, 2), mx.Embedding(7, 2, sparse=True)],
    ids=repr,
)
def test_indices_can_be_computed(table, backend):
    computing = (mx.Frozen(mx.Dense(3, 3)) >> table).build(backend=backend)
    computing.params[0].array[...] = 2 * np.eye(3)
    plain, x = (mx.Input(3) >> table).build(backend=backend), np.array([[0, 1, 3], [2, 2, 1]])
    plain.params[0].assign(computing.params[1])
    for model, inputs in ((computing, x), (plain, 2 * x)):
        trainer = mx.Trainer(model, mx.MSE(), mx.Adam(0.1))
        for rows in (inputs, inputs[:1]):
            trainer.step(rows, np.ones((len(rows), *model.output_shape)))
    np.testing.assert_allclose(computing(x), plain(2 * x), rtol=1e-5)
    found = computing([[0, 1, 3], [0, 1, 4], [0, 0.25, 1], [0, np.nan, 1], [-1, 0, 0]])
    assert [np.isnan(row).any() for row in found] == [False, True, True, True, True]
