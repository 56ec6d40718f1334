"""Typed nested containers that hold both parameters and gradients, and mirror the net."""

from __future__ import annotations

import enum
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NamedTuple,
    NoReturn,
    Protocol,
    Self,
    SupportsFloat,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    cast,
)

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler import tracer
from minidx.compiler.graph import tensor as graph
from minidx.compiler.graph.opset import Elementwise, Stored
from minidx.compiler.graph.program import ARGUMENT
from minidx.compiler.graph.tensor import Tensor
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

_tracing = tracer.active.get

Path: TypeAlias = tuple[int, ...]
Factor: TypeAlias = SupportsFloat | Tensor


class Leaf(NamedTuple):
    """One array of a container: the indices that lead to it, a writable view, and its class."""

    path: Path
    array: Array
    grad_class: GradClass


class _Snapshot(Tensor):
    """An array from `leaves()` in a compiled function, where it is no view."""

    __slots__ = ()

    @classmethod
    def of(cls, x: Any) -> Any:
        return cls(Elementwise("copy"), (x,), x.shape, x.batched)

    def _refuse(self, _: object) -> NoReturn:
        raise ConfigError(
            "in a compiled function, leaves() can't change a container; write "
            "container.assign(container.map(f))"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse


def class_by_rank(rank: int) -> GradClass:
    return GradClass.CONNECTIVE if rank > 1 else GradClass.OTHER


class _Layout(Protocol):
    def wrap(self, flat: Array) -> Any: ...


class Gradients:
    """The base class of the nested containers that hold a net's parameters or gradients.

    A container has the structure of its net. `+`, `-`, `sum`, and `*` and `/` by a number return a
    new container, and `+=`, `-=`, `*=` and `/=` work in place. Methods that work in place return
    `None`. Combining containers of different structures raises `ShapeError`.

    Inside a compiled function, its arrays and the numbers that its methods take and give are
    tensors, which may differ by row.
    """

    # Without this, `np.float32(2) * grads` would try to turn the container into an array.
    __array_ufunc__ = None

    # A model's containers lie in one flat buffer, whose padding is zero. `_layout` makes another
    # container on such a buffer. Two with the same layout are combined in one pass.
    # Most are never indexed, so their views are made lazily, from `_source`.
    # A container of tensors has no buffer, and keeps the layout for its result in `_like`.
    _flat: Array
    _layout: _Layout | None = None
    _like: _Layout | None = None

    def __getstate__(self) -> dict[str, object]:
        return {name: v for name, v in vars(self).items() if name not in ("_flat", "_layout")}

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        raise NotImplementedError

    def _rebuilt(self, replace: Callable[[Any], Any]) -> Self:
        """The same structure around other arrays."""
        raise NotImplementedError

    def _describe(self) -> str:
        """Describe the top level. Two containers are compatible if this matches at every level."""
        raise NotImplementedError

    def _members(self, path: Path) -> list[tuple[Path, Gradients]]:
        return []

    def _store(self, tensors: Iterator[Tensor]) -> None:
        for _, member in self._members(()):
            member._store(tensors)

    @staticmethod
    def of(nested: object) -> Gradients:
        """Create a container from an array, or from nested tuples of arrays, which are copied."""
        return _wrap(nested).copy()

    def leaves(self) -> Iterator[Leaf]:
        """Yield `(path, array, grad_class)` for each array, depth first.

        `path` is the tuple of indices that leads to the array, which is a writable view.
        """
        if _tracing():
            return (leaf._replace(array=_Snapshot.of(leaf.array)) for leaf in self._leaves(()))
        return self._leaves(())

    def _arrays(self) -> list[Any]:
        return [leaf.array for leaf in self._leaves(())]

    def iter(self) -> Iterator[float]:
        """Yield every scalar, depth first, with each array in row-major order."""
        return (value for value, _ in self.iter_with_class())

    def iter_with_class(self) -> Iterator[tuple[float, GradClass]]:
        """Yield `(value, grad_class)` for every scalar, in the order of `iter`."""
        tracer.refuse("iterating over a container's scalars")
        for leaf in self.leaves():
            for value in leaf.array.ravel().tolist():
                yield value, leaf.grad_class

    @property
    def size(self) -> int:
        """The total number of scalars."""
        return sum(math.prod(array.shape) for array in self._arrays())

    def to_vector(self) -> Array:
        """Return a copy of all values as one flat array, in the order of `iter`."""
        if (arrays := self._arrays()) and _tracing():
            return cast(Array, graph.concat([graph.reshape(x, (_size(x),)) for x in arrays], 0))
        return np.concatenate(arrays, axis=None) if arrays else np.zeros(0, np.float32)

    def _around(self, vector: Any) -> Self:
        """The same structure as views onto `vector`."""
        start, reshape = 0, graph.reshape if isinstance(vector, Tensor) else np.reshape

        def next_view(array: Array) -> Any:
            nonlocal start
            start += _size(array)
            return reshape(vector[start - _size(array) : start], array.shape)

        return self._rebuilt(next_view)

    def copy(self) -> Self:
        """Return a deep copy."""
        if _tracing():
            return self.map(lambda x: x)
        if not self._layout:
            return self._around(self.to_vector())
        copy: Self = self._layout.wrap(self._flat.copy())
        return copy

    def zeros_like(self) -> Self:
        """Return a new container of zeros with the same structure."""
        if _tracing():
            return self.map(lambda x: graph.zeros(x.shape))
        if self._layout:
            return cast(Self, self._layout.wrap(np.zeros_like(self._flat)))
        return self._around(np.zeros_like(self.to_vector()))

    def map(self, f: Callable[..., Any], *others: Self) -> Self:
        """Return a container of the same type, with `f` applied to each array.

        Args:
            f: A function of one array of this container and the matching one of each of `others`.
                Its result must have their shape. In a compiled function it gets tensors.
            *others: Containers with the same structure.
        """
        results = []
        for arrays in zip(self._arrays(), *map(self._arrays_of, others), strict=True):
            result = f(*arrays)
            results.append(
                graph.copied(graph.as_float(result)) if _tracing() else _float_array(result)
            )
            if results[-1].shape != arrays[0].shape:
                raise ShapeError(
                    f"map must keep each array's shape, but its function turns {arrays[0].shape} "
                    f"into {results[-1].shape}; for other results, loop over leaves()"
                )
        if _tracing():
            return rebuilt(self, results)
        (mapped := self.zeros_like()).assign(rebuilt(self, results))
        return mapped

    def _difference(self, other: object, path: Path = ()) -> str | None:
        theirs = other._describe() if isinstance(other, Gradients) else type(other).__name__
        if not isinstance(other, Gradients) or self._describe() != theirs:
            where = "".join(f"[{index}]" for index in path) or "the top"
            return f"at {where}: {self._describe()} here, {theirs} in the other"
        for (below, mine), (_, its) in zip(self._members(path), other._members(path), strict=True):
            if found := mine._difference(its, below):
                return found
        return None

    def _arrays_of(self, other: object) -> list[Any]:
        if (found := self._difference(other)) or not isinstance(other, Gradients):
            raise ShapeError(f"the structures differ {found}; both must come from the same net")
        return other._arrays()

    def _pairs(self, other: Gradients) -> list[tuple[Any, Any]]:
        if self._layout and self._layout is getattr(other, "_layout", None) and not _tracing():
            return [(self._flat, other._flat)]
        mine, theirs = self._arrays(), self._arrays_of(other)
        # Overlapping slices of one container must not read what has just been written.
        if not _tracing() and not set(map(id, mine)).isdisjoint(map(id, theirs)):
            theirs = [array.copy() for array in theirs]
        return list(zip(mine, theirs, strict=True))

    def _update(self, formula: Callable[[Any, Any], Any], other: Gradients) -> None:
        """`formula` changes an array in place, and gives a tensor's new value."""
        if _tracing():
            self._store(iter([formula(mine, theirs) for mine, theirs in self._pairs(other)]))
        elif self._layout and self._layout is getattr(other, "_layout", None):
            formula(self._flat, other._flat)
        else:
            for mine, theirs in self._pairs(other):
                formula(mine, theirs)

    def assign(self, source: Self | Array | list[float]) -> None:
        """Overwrite the values, in place.

        Args:
            source: A container with the same structure, or a flat vector in the order of `iter`.
        """
        if not isinstance(source, Gradients):
            vector = source if isinstance(source, Tensor) else _float_array(source).copy()
            if vector.shape != (self.size,):
                raise ShapeError(
                    f"assign needs a vector of shape {(self.size,)}, not {vector.shape}"
                )
            source = self._around(vector)
        self._update(_replaced if _tracing() else np.copyto, source)

    def merge(self, other: Self, weight: Factor) -> None:
        """Interpolate toward `other`, in place: `(1 - weight) * self + weight * other`.

        Args:
            other: A container with the same structure.
            weight: A number from 0 to 1.
        """
        share = _number(weight)
        if not isinstance(share, Tensor):
            if not 0 <= share <= 1:
                raise cast(ConfigError, _weight_error(share))
        elif not share.batched:
            tracer.required("a tensor").watches.append(tracer.Watch(share, 0, 1, _weight_error))

        def blend(mine: Any, theirs: Any) -> Any:
            part = share * theirs
            mine *= 1 - share
            mine += part
            return mine

        self._update(blend, other)

    def add(self, other: Self) -> None:
        """Add `other`, in place."""
        self._update(operator.iadd, other)

    def scale(self, s: Factor) -> None:
        """Multiply by the number `s`, in place."""
        self._scale(operator.imul, _number(s))

    def _scale(self, formula: Callable[[Any, Any], Any], factor: Any) -> None:
        if _tracing():
            self._store(formula(x, factor) for x in self._arrays())
        elif self._layout and 1 / _LARGEST_FLOAT32 < abs(factor) < _LARGEST_FLOAT32:
            formula(self._flat, factor)  # the padding stays zero
        else:
            for array in self._arrays():
                formula(array, factor)

    def dot(self, other: Self) -> float:
        """Return the dot product with `other` over all scalars, accumulated in float64."""
        pairs = self._pairs(other)
        if _tracing():
            parts = (graph.sum_axes(a * b, range(len(a.shape))) for a, b in pairs)
            return cast(float, sum(parts, graph.constant(0)))
        return float(sum(np.multiply(a, b, dtype=np.float64).sum() for a, b in pairs))

    def norm(self) -> float:
        """Return the Euclidean (L2) norm of all scalars."""
        if _tracing():
            return _unless_zero(lambda square: graph.apply("sqrt", square), self.dot(self))
        largest, vector = _normalised([self._flat] if self._layout else self._arrays())
        return largest * math.sqrt(vector @ vector)

    def cosine_similarity(self, other: Self) -> float | None:
        """Return the cosine similarity to `other`, or `None` if either container is all zeros.

        In a compiled function it is 0 in that case.
        """
        if _tracing():
            return _unless_zero(lambda norms: self.dot(other) / norms, self.norm() * other.norm())
        pairs = self._pairs(other)
        (_, a), (_, b) = (_normalised([pair[side] for pair in pairs]) for side in (0, 1))
        lengths = math.sqrt((a @ a) * (b @ b))
        return float(np.clip(a @ b / lengths, -1, 1)) if lengths else None

    def __eq__(self, other: object) -> bool:
        tracer.refuse("== on containers")
        if not isinstance(other, Gradients) or self._difference(other):
            return False
        return all(np.array_equal(mine, theirs) for mine, theirs in self._pairs(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __iadd__(self, other: Self) -> Self:
        self.add(other)
        return self

    def __isub__(self, other: Self) -> Self:
        self._update(operator.isub, other)
        return self

    def __imul__(self, s: Factor) -> Self:
        self._scale(operator.imul, _number(_operand(s)))
        return self

    def __itruediv__(self, s: Factor) -> Self:
        if not isinstance(divisor := _number(_operand(s)), Tensor) and not divisor:
            raise ZeroDivisionError("can't divide a container by zero")
        self._scale(operator.itruediv, divisor)
        return self

    def __add__(self, other: Self) -> Self:
        return self.copy().__iadd__(other)

    def __radd__(self, other: Self | int) -> Self:
        """`sum` starts from 0."""
        return self.copy() if type(other) is int and not other else self + cast(Self, other)

    def __sub__(self, other: Self) -> Self:
        return self.copy().__isub__(other)

    def __mul__(self, s: Factor) -> Self:
        return self.copy().__imul__(s)

    def __rmul__(self, s: Factor) -> Self:
        return self * s

    def __truediv__(self, s: Factor) -> Self:
        return self.copy().__itruediv__(s)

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
    _is_from_trace = False

    def __init__(self, array: ArrayLike) -> None:
        vars(self)["_array"] = array if isinstance(array, Tensor) else _float_array(array)
        if _tracing():
            self._is_from_trace = True

    @cached_property
    def _array(self) -> Array:
        view, flat = self._source
        return view(flat)

    def __getstate__(self) -> dict[str, object]:
        tracer.refuse("copy.deepcopy of a container, in place of its copy(),")
        return {"_array": self._array}

    @property
    def array(self) -> np.ndarray[S, np.dtype[np.floating[Any]]]:
        """The values, as a writable view. Assigning to this property copies into the view."""
        if (active := _tracing()) and not isinstance(self._array, Tensor):
            return cast(Array, active.read(active.place_of(self._array)))
        return self._array

    @array.setter
    def array(self, values: ArrayLike) -> None:
        self.assign(type(self)(values))

    def _leaves(self, path: Path) -> Iterator[Leaf]:
        yield Leaf(path, self.array, class_by_rank(len(self._array.shape)))

    def _rebuilt(self, replace: Callable[[Any], Any]) -> Self:
        return type(self)(replace(self._array))

    def _store(self, tensors: Iterator[Tensor]) -> None:
        active = tracer.required("a tensor")
        if not isinstance(x := self._array, Tensor):
            if self._is_from_trace:
                raise ConfigError(
                    "this container of a NumPy array was made inside the compiled function; "
                    "make it outside to keep its values, or with Gradients.of to start afresh"
                )
            active.write(active.place_of(x), next(tensors))
        elif isinstance(x.op, Stored) and x.op.arena.startswith(ARGUMENT):
            raise ConfigError(
                "a compiled function can't change a container that is passed as an argument; "
                "return a new one, or close over the container"
            )
        else:
            vars(self)["_array"] = next(tensors)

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

    def _rebuilt(self, replace: Callable[[Any], Any]) -> Self:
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

    def _rebuilt(self, replace: Callable[[Any], Any]) -> Self:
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


def tensors_of(container: object, like: Gradients | None = None) -> list[Tensor]:
    """The arrays of a container in a compiled function. It must have the structure of `like`."""
    return (cast(Gradients, container) if like is None else like)._arrays_of(container)


def rebuilt(like: G, arrays: Iterable[Array | Tensor]) -> G:
    """A container with the structure of `like`, around these arrays."""
    rest = iter(arrays)
    container = like._rebuilt(lambda _: next(rest))
    if _tracing():
        container._like = like._layout or like._like
    return container


def _size(x: Array | Tensor) -> int:
    return math.prod(x.shape)


def _replaced(_: Tensor, new: Tensor) -> Tensor:
    return graph.copied(new)


def _operand(s: Factor) -> Factor:
    if not isinstance(s, (float, Tensor, numbers.Real)) and getattr(s, "shape", None) != ():
        raise TypeError(f"gradients are multiplied by a number, not by {type(s).__name__}")
    return s


def _number(s: Factor) -> Any:
    if not isinstance(s, Tensor):
        return float(s)
    if _size(s) != 1:
        raise ShapeError(f"a container takes one number for its factor, not shape {s.shape}")
    return graph.reshape(graph.as_float(s), ())


def _weight_error(weight: float, _: object = None) -> ConfigError | None:
    if 0 <= weight <= 1:
        return None
    return ConfigError(f"merge needs a weight from 0 to 1, not {weight!r}")


def _unless_zero(f: Callable[[Tensor], Tensor], x: Any) -> float:
    """`f(x)`, but 0 with a gradient of 0 where `x` is 0."""
    return cast(float, graph.apply("where", x, f(graph.apply("where", x, x, 1)), 0))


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
    return ArrayGrads(cast(ArrayLike, nested))


def _float_array(values: object) -> Array:
    refuse_masked("the array", values)
    try:
        array = np.asarray(values)
        return array if array.dtype.kind == "f" else array.astype(np.float64, casting="safe")
    except (TypeError, ValueError) as error:
        raise DataError(f"gradients hold rectangular arrays of numbers: {error}") from error
