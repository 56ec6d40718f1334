"""From trained members to one model: calibration, averaging, and the target's range."""

from dataclasses import dataclass

import numpy as np

from minidx.layers.activations import Clamp, Exp
from minidx.layers.base import AnyLayer
from minidx.layers.branching import Average, Ensemble
from minidx.layers.dense import Bias, ScalarScale
from minidx.layers.sequential import Input, Sequential
from minidx.models.aliases import AnyModel
from minidx.shapes import Array
from minidx.shapes.strides import ceil_div
from minidx.tables.config import Column, RunConfig
from minidx.tables.encoding import Encoding
from minidx.tables.scores import log_loss, probabilities


def _temperature(logits: Array, y: Array) -> float:
    gains, step = np.geomspace(0.5, 2.5, 33), ceil_div(len(y), 100_000)
    return float(min(gains, key=lambda g: log_loss(probabilities(g * logits[::step]), y[::step])))


def _temperature_and_bias(logits: Array, y: Array, weights: Array) -> tuple[float, Array]:
    """Those with the least log loss, under priors that hold them back where rows are few."""
    step = ceil_div(logits.size, 100_000)
    logits, y, weights = logits[::step].astype(float), y[::step], weights[::step] / weights.mean()
    counts = np.bincount(y, weights, logits.shape[1])

    def fitted(gain: float) -> tuple[float, float, Array]:
        bias = np.zeros(len(counts))
        for _ in range(12):
            expected = weights @ probabilities(gain * logits + bias)
            bias += np.log((counts + 2) / (expected + 2 * np.exp(bias)))
        loss = log_loss(probabilities(gain * logits + bias), y, weights) * len(y)
        return loss + 2 * np.log(gain) ** 2 + 2 * (np.exp(bias) - bias).sum(), gain, bias

    fits = map(fitted, np.geomspace(0.25, 4, 33).tolist())
    _, gain, bias = min(fits, key=lambda fit: fit[0])
    return gain, bias


@dataclass(frozen=True)
class Head:
    """The layers that turn the members' outputs into the model's, with their weights by index."""

    layers: list[AnyLayer]
    weights: dict[int, dict[str, Array]]

    def _state(self, first: int) -> dict[str, Array]:
        return {f"{first + k}.{n}": a for k, own in self.weights.items() for n, a in own.items()}

    def __call__(self, outputs: Array) -> Array:
        """On the outputs of one member."""
        model = Sequential(Input(1, outputs.shape[1]), *self.layers).build(backend="numpy")
        model.load_state_dict(self._state(0))
        return model(outputs[:, None])

    def on(self, models: list[AnyModel], backend: str) -> AnyModel:
        if len(models) == len(self.layers) == 1:
            return models[0]
        ensemble = Ensemble(*(model.net for model in models))
        joined = Sequential(ensemble, *self.layers).build(backend=backend)
        state = {
            f"0.{k}.{name}": a for k, m in enumerate(models) for name, a in m.state_dict().items()
        }
        joined.load_state_dict(state | self._state(1))
        return joined


def fitted_head(
    config: RunConfig, encoding: Encoding, outputs: Array, y: Array, weights: Array | None
) -> Head:
    """To the outputs for the held-out rows, of which there may be none."""
    weights = np.ones(len(y)) if weights is None else weights
    if encoding.labels:
        return _head_for_labels(config, outputs[:, : len(encoding.labels)], y, weights)
    return _head_for_number(config.target, encoding.offset, outputs, y, weights)


def _head_for_labels(config: RunConfig, logits: Array, y: Array, weights: Array) -> Head:
    average, size = Average(logits=True), config.target.size
    if config.members == 1 or not len(y):
        return Head([average], {})
    if not config.calibrate_bias:
        return Head([ScalarScale(), average], {0: {"weight": np.array([_temperature(logits, y)])}})
    # Class weights are meant to shift the probabilities, so they count here too.
    if class_weights := getattr(config.loss, "weight", None):
        weights = weights * np.array(class_weights)[y]
    gain, bias = _temperature_and_bias(logits, y, weights)
    state = {0: {"weight": np.array([gain])}, 1: {"bias": np.pad(bias, (0, size - len(bias)))}}
    return Head([ScalarScale(), Bias(size), average], state)


def _head_for_number(
    target: Column, offset: float, outputs: Array, y: Array, weights: Array
) -> Head:
    bounds = [None if end is None else end - offset for end in (target.low, target.high)]
    clamp: list[AnyLayer] = [Clamp(*bounds)] if bounds != [None, None] else []
    if not target.log:
        return Head([Average(), *clamp], {})
    # The exponential of a mean logarithm is too low for the mean.
    ratio = weights @ np.exp(y) / (weights @ np.exp(outputs)) if len(y) else np.ones(1)
    return Head([Average(), Exp(), ScalarScale(), *clamp], {2: {"weight": ratio}})
