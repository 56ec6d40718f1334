"""`Resize`, one axis at a time."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from minidx import ops
from minidx.compiler.graph.tensor import Tensor
from minidx.errors import ConfigError
from minidx.importing.table import Context, Ints, check_size, operator
from minidx.importing.unit_axes import reshaped
from minidx.ops.products import linear_along
from minidx.shapes import Array

_Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(
    how: _Coordinates, old: int, new: int, scale: float, span: tuple[float, float]
) -> Array:
    """The position in the input of each output."""
    places = np.arange(new, dtype=float)
    match how:
        case "asymmetric":
            return places / scale
        case "tf_half_pixel_for_nn":
            return (places + 0.5) / scale
        case "align_corners":
            return places * (old - 1) / max(new - 1, 1)
        case "tf_crop_and_resize":
            share = places / (new - 1) if new > 1 else places + 0.5
            return (span[0] + share * (span[1] - span[0])) * (old - 1)
        case "pytorch_half_pixel" if new == 1:
            return places
    offset = old / 2 * (1 - new / (scale * old)) if how == "half_pixel_symmetric" else 0
    return offset + (places + 0.5) / scale - 0.5


def _weights(
    sources: Array, old: int, a: float | None, stretch: float, drops_outside: int
) -> Array:
    """A row for each output: cubic with the coefficient `a`, or else linear."""
    reach = math.ceil((1 if a is None else 2) * stretch)
    check_size(len(sources) * max(old, 2 * reach))
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(taps - sources[:, None]) / stretch
    weights = np.maximum(1 - d, 0)
    if a is not None:
        far = np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0)
        weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, far)
    inside = np.clip(taps, 0, old - 1).astype(int)
    weights = weights * (inside == taps) if drops_outside else weights
    matrix, totals = np.zeros((len(sources), old)), weights.sum(1, keepdims=True)
    rows = np.arange(len(sources))[:, None]
    np.add.at(matrix, (rows, inside), weights / np.where(totals, totals, 1))
    return matrix


def _taken(x: Tensor, places: Array, axis: int) -> Tensor:
    repeats = len(places) // x.shape[axis]
    if not np.array_equal(places, np.arange(x.shape[axis]).repeat(repeats)):
        return ops.take(x, places, axis)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = ops.broadcast_to(reshaped(x, (*before, 1, *after)), (*before, repeats, *after))
    return reshaped(spread, (*before[:-1], len(places), *after))


@operator("Resize", "Upsample")
def _resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: _Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: _Rounding = "round_prefer_floor",
    at: Context,
) -> Tensor:
    how = coordinate_transformation_mode
    axes = [axis % len(x.shape) for axis in axes or range(len(x.shape))]
    if at.opset < 11:
        scales, how = roi if scales is None else scales, "asymmetric"
    old = np.array(x.shape)[axes]
    spans = np.reshape(roi, (2, -1)).T if how == "tf_crop_and_resize" and roi is not None else None
    if sizes:
        new, factors = np.array(sizes), np.array(sizes) / old
        if keep_aspect_ratio_policy != "stretch":
            pick = np.min if keep_aspect_ratio_policy == "not_larger" else np.max
            factors[:] = pick(factors)
            new = np.floor(factors * old + 0.5)
    elif scales is None:
        raise ConfigError("it needs scales or sizes")
    else:
        factors = scales.astype(np.float32)
        new = np.floor(factors * old.astype(np.float32))
    is_inside: Array = np.array(True)
    for k, axis in enumerate(axes):
        size, scale = x.shape[axis], float(factors[k])
        check_size(count := int(new[k]))
        if scale == 1 and spans is None:
            continue
        sources = _sources(how, size, count, scale, (0, 1) if spans is None else spans[k])
        if spans is not None:
            fits = (sources >= 0) & (sources <= size - 1)
            is_inside = is_inside & fits.reshape(-1, *[1] * (len(x.shape) - axis - 1))
        if mode == "nearest":
            rounding = nearest_mode if at.opset >= 11 else "floor" if scale > 1 else "ceil"
            # Rounding errors must not decide a tie.
            places = _ROUNDINGS[rounding](sources.round(5)).clip(0, size - 1)
            x = _taken(x, places.astype(int), axis)
        else:
            a, stretch = cubic_coeff_a if mode == "cubic" else None, max(1, antialias / scale)
            matrix = _weights(sources, size, a, stretch, exclude_outside)
            x = linear_along(x, ops.constant(matrix), axis)
    return x if is_inside.all() else ops.where(is_inside, x, extrapolation_value)
