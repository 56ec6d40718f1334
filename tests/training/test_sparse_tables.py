"""`Embedding(sparse=True)`: a step changes only the rows that its batch names."""

import pickle

import numpy as np
import pytest

import minidx as mx
from minidx import ops
from minidx.compiler.loops import ir
from minidx.compiler.loops.lowering import lower
from tools.stages import program_of

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 12, (20, 3)), RNG.normal(size=(20, 2))
OPTIMIZERS = [
    mx.SGD(0.1, weight_decay=0.1),
    mx.SGD(0.1, clip_norm=0.05, grad_clip=0.01),
    mx.Adagrad(0.1),
    mx.RMSProp(0.01, centered=True),
    mx.AdamW(0.01, eps=1e-14),
    mx.AdaBelief(0.01, eps_root=0),
    mx.TrainParams(0.1, l1=0.01, l2=0.01),
    mx.TrainParams(0.01).rmsprop(0.9),
]


def net_of(rows=30, *, sparse=True, padding=None):
    return (
        mx.Input(3)
        >> mx.Embedding(rows, 4, padding, sparse=sparse)
        >> mx.Flatten()
        >> mx.Linear(12, 2)
    )


def trainer_for(optimizer, backend="native", **options):
    return mx.Trainer(
        net_of(**options).build(backend=backend, dtype="float64"), mx.MSE(), optimizer
    )


def table(trainer):
    return trainer.model.state_dict()["0.weight"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_named_rows_move_as_a_dense_tables_and_the_others_stay(optimizer, backend):
    sparse, dense, applied = (
        trainer_for(optimizer, backend, sparse=s) for s in (True, False, True)
    )
    before = table(sparse)
    for _ in range(3):
        assert sparse.step(X, Y) == pytest.approx(dense.step(X, Y))
        loss, grads = applied.model.loss_and_grads(X, Y, mx.MSE())
        applied.apply(grads, loss)
    np.testing.assert_allclose(table(sparse)[:12], table(dense)[:12], atol=1e-9)
    np.testing.assert_array_equal(table(sparse)[12:], before[12:])
    np.testing.assert_allclose(table(applied), table(sparse), atol=1e-12)
    before = table(sparse)
    sparse.step(X + 12, Y)
    np.testing.assert_array_equal(table(sparse)[:12], before[:12])


def test_the_padding_row_never_moves(backend):
    trainer = trainer_for(mx.AdamW(0.1, weight_decay=0.5), backend, padding=5)
    assert not table(trainer)[5].any()
    trainer.model.params[0].array[5] = 7
    trainer.fit(X, Y, epochs=2, batch_size=7)
    assert table(trainer)[5].tolist() == [7] * 4
    assert trainer.model.part(0)([5, 5, 5]).tolist() == [[7] * 4] * 3


class TrustRatio(mx.Optimizer):
    def change(self, weight, step):
        return -weight.grad * ops.sqrt(ops.sum(weight.value**2))


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (mx.SGD(0.1, 0.9), "momentum must update every row"),
        (mx.RMSProp(momentum=0.5), "momentum must update every row"),
        (mx.TrainParams(0.1).momentum(0.5), "momentum must update every row"),
        (mx.TrainParams(0.1).momentum(0, similarity_penalty=1), "needs the whole table"),
        (TrustRatio(), "needs the whole table"),
    ],
    ids=str,
)
def test_rules_that_need_other_rows_are_refused(optimizer, message):
    with pytest.raises(mx.ConfigError, match=f"'0.weight' is sparse.*{message}"):
        trainer_for(optimizer)
    frozen = (
        mx.Input(3)
        >> mx.Frozen(mx.Embedding(30, 4, sparse=True))
        >> mx.Flatten()
        >> mx.Linear(12, 2)
    )
    assert mx.Trainer(frozen.build(backend="numpy"), mx.MSE(), optimizer).step(X, Y) > 0


def test_no_loop_of_a_step_grows_with_the_table():
    def loops(rows):
        nests = lower(program_of(net_of(rows, padding=0), mx.Adam(clip_norm=1.0)))
        assert not any(isinstance(nest, ir.Sparse) and nest.kind == "scatter" for nest in nests)
        return [nest.shape for nest in nests]

    assert loops(100) == loops(10_000)


@pytest.mark.parametrize("rows", [13, 1000])
def test_a_step_that_diverges_leaves_the_table_and_its_state(rows):
    fitted, stepped = (trainer_for(mx.Adagrad(1e150), rows=rows) for _ in "ab")
    with pytest.raises(mx.DivergenceError):
        fitted.fit(X, Y, epochs=9, batch_size=2, shuffle=False)
    for k in range(fitted.steps):
        stepped.step(X[2 * k : 2 * k + 2], Y[2 * k : 2 * k + 2])
    with pytest.raises(mx.DivergenceError):
        stepped.step(X[2 * k + 2 : 2 * k + 4], Y[2 * k + 2 : 2 * k + 4])
    assert fitted.model.params == stepped.model.params
    np.testing.assert_equal(fitted.__getstate__()[4], stepped.__getstate__()[4])
    assert np.isfinite(table(fitted)).all()


def test_a_run_resumes_bit_for_bit(tmp_path):
    whole = trainer_for(mx.Adam(0.05))
    whole.fit(X, Y, batch_size=6)
    whole.save(tmp_path / "run")
    copies = [mx.Trainer.load(tmp_path / "run"), pickle.loads(pickle.dumps(whole))]
    for trainer in (whole, *copies):
        trainer.fit(X, Y, batch_size=6)
    assert all(copy.model.params == whole.model.params for copy in copies)
