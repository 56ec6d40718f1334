import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import minidx as mx
from minidx import plot
from tests.training.runs import X, Y, new_trainer

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.jsonl"
    trainer = new_trainer(net=mx.Linear(4, 5) >> mx.Tanh() >> mx.Dense(5, 3))
    options = {"validation": 0.2, "metric": mx.metrics.accuracy, "record": mx.Recording(path, 2, 4)}
    history = trainer.fit(X, Y, epochs=4, early_stopping=mx.EarlyStopping(), **options)
    return trainer.model, history, mx.read_record(path)


def drawn(figure):
    """The panels by the first word of their titles, once the figure has rendered."""
    figure.savefig(io.BytesIO(), dpi=20)
    return {axes.get_title().split("  ")[0]: axes for axes in figure.axes}


def test_the_curves_of_a_history(run):
    _, history, _ = run
    panels = drawn(plot.curves(history))
    training, validation, best = panels["Loss"].lines
    assert training.get_xydata().tolist() == [[k + 1, v] for k, v in enumerate(history.loss)]
    assert list(validation.get_ydata()) == history.validation_loss
    assert best.get_xdata()[0] == history.best_epoch + 1
    assert list(panels["Validation metric"].lines[0].get_ydata()) == history.metric
    assert list(drawn(plot.curves(mx.History([1.0])))) == ["Loss"]


def test_the_curves_of_a_record(run):
    record = run[2]
    panels = drawn(plot.curves(record))
    assert len(panels) == 6
    norms = {line.get_label(): list(line.get_ydata()) for line in panels["Gradient norm"].lines}
    assert norms == {f"layer {k}": [line.grad_norms[k] for line in record.steps] for k in "02"}


def test_a_confusion_matrix_shows_counts_and_labels_as_text():
    figure = plot.confusion_matrix([[3, 1], [0, 0]], ["$a^$", "b"])
    axes = drawn(figure)["75.0% correct"]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "3",
        (1, 0): "1",
    }
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$a^$", "b"]


def test_heat_maps_hold_each_array(run):
    model = run[0]
    grads = model.loss_and_grads(X, Y, mx.CrossEntropy())[1]
    for figure, values in [
        (plot.weights(model), model.params),
        (plot.gradients(model, grads), grads),
    ]:
        panels = drawn(figure)
        assert list(panels) == ["0.weight", "0.bias", "2.weight"]
        for axes, leaf in zip(panels.values(), values.leaves(), strict=True):
            assert (axes.images[0].get_array() == leaf.array).all()
            assert axes.images[0].get_clim() == (-abs(leaf.array).max(), abs(leaf.array).max())


def test_an_animation_has_a_frame_for_each_snapshot(run, tmp_path):
    record = run[2]
    plot.animation(record).save(tmp_path / "weights.gif", writer="pillow", dpi=30)
    with Image.open(tmp_path / "weights.gif") as gif:
        assert gif.n_frames == len(record.snapshots) == 3
    shown = plt.gcf().axes[0].images[0].get_array()
    assert (shown == record.snapshots[-1].weights["0.weight"]).all()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.curves(mx.History()), "nothing to draw"),
        (lambda: plot.curves("run.jsonl"), "read_record"),
        (lambda: plot.animation(mx.Record()), "weights_every"),
        (lambda: plot.confusion_matrix(np.ones((2, 3))), "square"),
        (lambda: plot.confusion_matrix(np.eye(2), ["a"]), "1 labels for 2 classes"),
        (lambda: plot.weights(mx.Linear(2, 2)), "draws a model"),
        (lambda: plot.weights((mx.Input(2) >> mx.ReLU()).build(backend="numpy")), "no parameters"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises(mx.MinidxError, match=message):
        draw()
    assert not plt.get_fignums()
