"""Typed nested containers that hold both parameters and gradients, and mirror the net."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    Self,
    SupportsFloat,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
)

import numpy as np
from numpy.typing import ArrayLike

from minidx.config import cached_property
from minidx.errors import ConfigError, DataError, ShapeError
from minidx.shapes import Array, Shape, refuse_masked


class GradClass(enum.Enum):
    """The role of a parameter, which decides whether optimizers regularize it.

    Attributes:
        CONNECTIVE: Weight matrices and filters: arrays with two or more axes.
        BIAS: Biases.
        ACTIVATION: An activation's parameters, such as the `beta` of `Swish`.
        OTHER: Other arrays with fewer than two axes, such as normalization weights.
    """

    CONNECTIVE = "connective"
    BIAS = "bias"
    ACTIVATION = "activation"
    OTHER = "other"

    @property
    def should_regularize(self) -> bool:
        """Whether L1, L2 and weight decay apply by default. They do only for `CONNECTIVE`."""
        return self is GradClass.CONNECTIVE

    def __repr__(self) -> str:
        return f"GradClass.{self.name}"


class ClassMarker:
    """The base of the markers that a `ClassWrapper` takes."""

    grad_class: ClassVar[GradClass]


class ClassBias(ClassMarker):
    """The marker that gives the contents of a `ClassWrapper` the class `GradClass.BIAS`."""

    grad_class = GradClass.BIAS


class ClassActivation(ClassMarker):
    """The marker that gives the contents of a `ClassWrapper` the class `GradClass.ACTIVATION`."""

    grad_class = GradClass.ACTIVATION


MARKERS: dict[GradClass, type[ClassMarker]] = {
    marker.grad_class: marker for marker in (ClassBias, ClassActivation)
}
"""The classes that need a `ClassWrapper`. The others follow from an array's rank."""


_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)

Path: TypeAlias = tuple[int, ...]


class Leaf(NamedTuple):
    """One array of a container: the indices that lead to it, a writable view, and its class."""

    path: Path
    array: Array
    grad_class: GradClass


def class_by_rank(rank: int) -> GradClass:
    return GradClass.CONNECTIVE if rank > 1 else GradClass.OTHER


class Gradients:
    """The base class of the nested containers that hold a net's parameters or gradients.

    A container has the structure of its net. `+`, `-` and multiplication by a number return a new
    container, and `+=`, `-=` and `*=` work in place. Methods that work in place return `None`.
    Combining containers of different structures raises `ShapeError`.
    """

    # Without this, `np.float32(2) * grads` would try to turn the container into an array.
    __array_ufunc__ = None

    # A model's containers lie in one flat buffer, whose padding is zero. `_layout` makes another
    # container on such a buffer. Two with the same layout are combined in one pass.
    # Most are never indexed, so their views are made lazily, from `_source`.
    _flat: Array
    _layout: Callable[[Array], Self] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {name: v for name, v in vars(self).items() if name not in ("_flat", "_layout")}

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        raise NotImplementedError

    def _rebuilt(self, replace: Callable[[Array], Array]) -> Self:
        """The same structure around other arrays."""
        raise NotImplementedError

    def _describe(self) -> str:
        """Describe the top level. Two containers are compatible if this matches at every level."""
        raise NotImplementedError

    def _members(self, path: Path) -> list[tuple[Path, Gradients]]:
        return []

    @staticmethod
    def of(nested: object) -> Gradients:
        """Create a container from an array, or from nested tuples of arrays, which are copied."""
        return _wrap(nested).copy()

    def leaves(self) -> Iterator[Leaf]:
        """Yield `(path, array, grad_class)` for each array, depth first.

        `path` is the tuple of indices that leads to the array, which is a writable view.
        """
        return self._leaves(())

    def _arrays(self) -> list[Array]:
        return [leaf.array for leaf in self.leaves()]

    def iter(self) -> Iterator[float]:
        """Yield every scalar, depth first, with each array in row-major order."""
        return (value for value, _ in self.iter_with_class())

    def iter_with_class(self) -> Iterator[tuple[float, GradClass]]:
        """Yield `(value, grad_class)` for every scalar, in the order of `iter`."""
        for leaf in self.leaves():
            for value in leaf.array.ravel().tolist():
                yield value, leaf.grad_class

    @property
    def size(self) -> int:
        """The total number of scalars."""
        return sum(array.size for array in self._arrays())

    def to_vector(self) -> Array:
        """Return a copy of all values as one flat array, in the order of `iter`."""
        arrays = self._arrays()
        return np.concatenate(arrays, axis=None) if arrays else np.zeros(0, np.float32)

    def _around(self, vector: Array) -> Self:
        """The same structure as views onto `vector`."""
        start = 0

        def next_view(array: Array) -> Array:
            nonlocal start
            start += array.size
            return vector[start - array.size : start].reshape(array.shape)

        return self._rebuilt(next_view)

    def copy(self) -> Self:
        """Return a deep copy."""
        return self._layout(self._flat.copy()) if self._layout else self._around(self.to_vector())

    def zeros_like(self) -> Self:
        """Return a new container of zeros with the same structure."""
        if self._layout:
            return self._layout(np.zeros_like(self._flat))
        return self._around(np.zeros_like(self.to_vector()))

    def _difference(self, other: object, path: Path = ()) -> str | None:
        theirs = other._describe() if isinstance(other, Gradients) else type(other).__name__
        if not isinstance(other, Gradients) or self._describe() != theirs:
            where = "".join(f"[{index}]" for index in path) or "the top"
            return f"at {where}: {self._describe()} here, {theirs} in the other"
        for (below, mine), (_, its) in zip(self._members(path), other._members(path), strict=True):
            if found := mine._difference(its, below):
                return found
        return None

    def _pairs(self, other: Gradients) -> list[tuple[Array, Array]]:
        if self._layout and self._layout is getattr(other, "_layout", None):
            return [(self._flat, other._flat)]
        if found := self._difference(other):
            raise ShapeError(f"the structures differ {found}; both must come from the same net")
        mine, theirs = self._arrays(), other._arrays()
        # Overlapping slices of one container must not read what has just been written.
        if not set(map(id, mine)).isdisjoint(map(id, theirs)):
            theirs = [array.copy() for array in theirs]
        return list(zip(mine, theirs, strict=True))

    def assign(self, source: Self | Array | list[float]) -> None:
        """Overwrite the values, in place.

        Args:
            source: A container with the same structure, or a flat vector in the order of `iter`.
        """
        if not isinstance(source, Gradients):
            vector = _float_array(source)
            if vector.shape != (self.size,):
                raise ShapeError(
                    f"assign needs a vector of shape {(self.size,)}, not {vector.shape}"
                )
            source = self._around(vector.copy())
        for mine, theirs in self._pairs(source):
            mine[...] = theirs

    def merge(self, other: Self, weight: SupportsFloat) -> None:
        """Interpolate toward `other`, in place: `(1 - weight) * self + weight * other`.

        Args:
            other: A container with the same structure.
            weight: A number from 0 to 1.
        """
        share = float(weight)
        if not 0 <= share <= 1:
            raise ConfigError(f"merge needs a weight from 0 to 1, not {weight!r}")
        for mine, theirs in self._pairs(other):
            np.add((1 - share) * mine, share * theirs, out=mine)

    def add(self, other: Self) -> None:
        """Add `other`, in place."""
        for mine, theirs in self._pairs(other):
            mine += theirs

    def scale(self, s: SupportsFloat) -> None:
        """Multiply by the number `s`, in place."""
        factor = float(s)
        keeps_padding = self._layout and abs(factor) < _LARGEST_FLOAT32
        for array in [self._flat] if keeps_padding else self._arrays():
            array *= factor

    def dot(self, other: Self) -> float:
        """Return the dot product with `other` over all scalars, accumulated in float64."""
        pairs = self._pairs(other)
        return float(sum(np.multiply(a, b, dtype=np.float64).sum() for a, b in pairs))

    def norm(self) -> float:
        """Return the Euclidean (L2) norm of all scalars."""
        largest, vector = _normalised([self._flat] if self._layout else self._arrays())
        return largest * math.sqrt(vector @ vector)

    def cosine_similarity(self, other: Self) -> float | None:
        """Return the cosine similarity to `other`, or `None` if either container is all zeros."""
        pairs = self._pairs(other)
        (_, a), (_, b) = (_normalised([pair[side] for pair in pairs]) for side in (0, 1))
        lengths = math.sqrt((a @ a) * (b @ b))
        return float(np.clip(a @ b / lengths, -1, 1)) if lengths else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Gradients) or self._difference(other):
            return False
        return all(np.array_equal(mine, theirs) for mine, theirs in self._pairs(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __iadd__(self, other: Self) -> Self:
        self.add(other)
        return self

    def __isub__(self, other: Self) -> Self:
        for mine, theirs in self._pairs(other):
            mine -= theirs
        return self

    def __imul__(self, s: SupportsFloat) -> Self:
        if not isinstance(s, numbers.Real) and getattr(s, "shape", None) != ():
            raise TypeError(f"gradients are multiplied by a number, not by {type(s).__name__}")
        self.scale(s)
        return self

    def __add__(self, other: Self) -> Self:
        return self.copy().__iadd__(other)

    def __radd__(self, other: Self) -> Self:
        return self + other

    def __sub__(self, other: Self) -> Self:
        return self.copy().__isub__(other)

    def __mul__(self, s: SupportsFloat) -> Self:
        return self.copy().__imul__(s)

    def __rmul__(self, s: SupportsFloat) -> Self:
        return self * s

    def __neg__(self) -> Self:
        return self * -1


S = TypeVar("S", bound=Shape)
G = TypeVar("G", bound=Gradients)
M = TypeVar("M", bound=ClassMarker)
Gs = TypeVarTuple("Gs")


class ArrayGrads(Gradients, Generic[S]):
    """A container that holds one array. In `ArrayGrads[S]`, `S` is the array's shape.

    Its `GradClass` is `CONNECTIVE` if it has two or more axes, and otherwise `OTHER`.

    Args:
        array: The values. A NumPy array of floats is used without a copy.
    """

    _source: tuple[Callable[[Array], Array], Array]

    def __init__(self, array: ArrayLike) -> None:
        vars(self)["_array"] = _float_array(array)

    @cached_property
    def _array(self) -> Array:
        view, flat = self._source
        return view(flat)

    def __getstate__(self) -> dict[str, object]:
        return {"_array": self._array}

    @property
    def array(self) -> np.ndarray[S, np.dtype[np.floating[Any]]]:
        """The values, as a writable view. Assigning to this property copies into the view."""
        return self._array

    @array.setter
    def array(self, values: ArrayLike) -> None:
        self.assign(type(self)(values))

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        yield Leaf(path, self._array, class_by_rank(self._array.ndim))

    def _rebuilt(self, replace: Callable[[Array], Array]) -> Self:
        return type(self)(replace(self._array))

    def _describe(self) -> str:
        return f"an array of shape {self._array.shape}"

    def __repr__(self) -> str:
        return f"ArrayGrads({self._array!r})"


class ClassWrapper(Gradients, Generic[G, M]):
    """A container that sets the `GradClass` of its contents, such as to mark a bias.

    Args:
        inner: The wrapped container.
        marker: `ClassBias` or `ClassActivation`.
    """

    _source: tuple[Callable[[Array], G], Array]

    def __init__(self, inner: G, marker: type[M]) -> None:
        vars(self)["_inner"] = inner
        self.marker = marker

    @cached_property
    def _inner(self) -> G:
        make, flat = self._source
        return make(flat)

    def __getstate__(self) -> dict[str, object]:
        return {"_inner": self._inner, "marker": self.marker}

    @property
    def inner(self) -> G:
        """The wrapped container. Assigning to this property copies the values into it."""
        return self._inner

    @inner.setter
    def inner(self, values: G) -> None:
        self._inner.assign(values)

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        for leaf in self._inner._leaves(path):
            yield leaf._replace(grad_class=self.marker.grad_class)

    def _rebuilt(self, replace: Callable[[Array], Array]) -> Self:
        return type(self)(self._inner._rebuilt(replace), self.marker)

    def _describe(self) -> str:
        return f"a {self.marker.__name__} wrapper"

    def _members(self, path: Path) -> list[tuple[Path, Gradients]]:
        return [(path, self._inner)]

    def __repr__(self) -> str:
        return f"ClassWrapper({self._inner!r}, {self.marker.__name__})"


# A real tuple gets typed indexing and unpacking from every checker. Its + and * are replaced on
# purpose, which mypy reports as a clash of the bases.
class TupleGrads(Gradients, tuple[*Gs]):  # type: ignore[misc]
    """A tuple of containers. In the tuple of a `Sequential`, member `k` belongs to layer `k`.

    It can be indexed, sliced and unpacked. `+` and `*` do arithmetic on the values; they don't
    concatenate or repeat.
    """

    def _members(self, path: Path) -> list[tuple[Path, Gradients]]:
        members: tuple[object, ...] = self
        return [((*path, index), _wrap(member)) for index, member in enumerate(members)]

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        for below, member in self._members(path):
            yield from member._leaves(below)

    def _rebuilt(self, replace: Callable[[Array], Array]) -> Self:
        members: list[Any] = [member._rebuilt(replace) for _, member in self._members(())]
        return tuple.__new__(type(self), members)

    def _describe(self) -> str:
        return f"a tuple of {len(self)}"

    def __setitem__(self, index: int | slice, values: Gradients) -> None:
        """Copy values into a member, so that `grads[0] *= 2` works."""
        _wrap(self[index]).assign(values)

    def __repr__(self) -> str:
        return f"TupleGrads({tuple.__repr__(self)})"

    if TYPE_CHECKING:
        # mypy takes a slice of any tuple for a plain tuple; `TupleGrads(grads[:2])` types it again.
        def __new__(cls, members: tuple[*Gs] | Iterator[Gradients] = ..., /) -> Self: ...

    else:

        def __getitem__(self, index):
            found = tuple.__getitem__(self, index)
            return TupleGrads(found) if isinstance(index, slice) else found


# Older releases of mypy read a direct `TupleGrads[()]` as a tuple of anything.
_TupleOf: TypeAlias = TupleGrads[*Gs]

NoGrads: TypeAlias = _TupleOf[()]
"""The gradient type of a layer without parameters: an empty `TupleGrads`."""


def _normalised(arrays: list[Array]) -> tuple[float, Array]:
    """The largest magnitude, and all values divided by it so that their squares can't overflow."""
    vector = np.concatenate([(), *arrays], axis=None, dtype=np.float64)
    largest = float(np.abs(vector).max(initial=0))
    return largest, vector / largest if 0 < largest < math.inf else vector


def _wrap(nested: object) -> Gradients:
    if isinstance(nested, Gradients):
        return nested
    if isinstance(nested, tuple):
        return TupleGrads(map(_wrap, nested))
    return ArrayGrads(_float_array(nested))


def _float_array(values: object) -> Array:
    refuse_masked("the array", values)
    try:
        array = np.asarray(values)
        return array if array.dtype.kind == "f" else array.astype(np.float64, casting="safe")
    except (TypeError, ValueError) as error:
        raise DataError(f"gradients hold rectangular arrays of numbers: {error}") from error
