"""From trained members to one model: out-of-fold outputs, calibration and averaging."""

import numpy as np

from minidx.layers.branching import Average, Ensemble
from minidx.layers.dense import ScalarScale
from minidx.layers.sequential import Sequential
from minidx.models.aliases import AnyModel
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.tables.scores import log_loss, probabilities
from minidx.tables.training_data import Examples


def out_of_fold(models: list[AnyModel], examples: Examples) -> Array:
    """Each held-out row's output, from a member that didn't train on it."""
    outputs = np.zeros((len(examples.x), *models[0].output_shape), np.float32)
    for model, held in zip(models, examples.held, strict=True):
        outputs[held] = model(examples.x[held])
    return outputs


def calibrating_gain(logits: Array, y: Array) -> float:
    """Temperature scaling: the logits' factor with the least log loss. It undoes smoothing."""
    gains, step = np.geomspace(0.5, 2.5, 33), ceil_div(len(y), 100_000)
    return float(min(gains, key=lambda g: log_loss(probabilities(g * logits[::step]), y[::step])))


def averaged(models: list[AnyModel], has_labels: bool, gain: float, backend: str) -> AnyModel:
    members = Ensemble(*(model.net for model in models))
    net = Sequential(members, *([ScalarScale()] if has_labels else []), Average(logits=has_labels))
    state = {f"0.{k}.{name}": a for k, m in enumerate(models) for name, a in m.state_dict().items()}
    joined = net.build(backend=backend)
    joined.load_state_dict(state | ({"1.weight": np.array([gain])} if has_labels else {}))
    return joined
