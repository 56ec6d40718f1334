"""`Loss`, the base of all losses: a formula for one row, and the targets that it accepts."""

import functools
import math
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias, cast, overload

from minidx import ops
from minidx.compiler.graph.origins import tame, within
from minidx.compiler.graph.tensor import Value, as_float
from minidx.config import Config, is_built_in
from minidx.config.rules import COUNT, VALUE_SHAPE, optional, plain
from minidx.errors import ConfigError, ShapeError
from minidx.ops import Tensor
from minidx.ops.lookups import bounded, checked_indices
from minidx.shapes import NestedShape, Shape, is_tuple
from minidx.shapes.nested import Nested, leaves, shape_of

# A batch's total weight up to this counts as zero, since its reciprocal could overflow float32.
_NEGLIGIBLE = 1e-30


class _Rows(int):
    """In a message, the number of rows while it is unknown."""

    def __repr__(self) -> str:
        return "rows"


_ROWS = _Rows()


@dataclass(frozen=True)
class Target:
    """A form that one row's target may have. Labels are integers from 0 to `classes - 1`, or
    the one that is `ignored`."""

    kind: Literal["numbers", "probabilities", "distribution", "labels"]
    shape: Shape
    classes: int = 0
    ignored: int | None = None

    @property
    def span(self) -> tuple[int, int]:
        """The lowest and the highest label."""
        return min(0, self.ignored or 0), max(self.classes - 1, self.ignored or 0)


Targets: TypeAlias = Nested[list[Target]]
"""For each array of a row's target, the forms that it may have."""


def _stated(shape: NestedShape, classes: Any) -> Targets:
    if not is_tuple(shape):
        optional(COUNT).check("target_classes", classes)
        return [Target("labels" if classes else "numbers", shape, classes or 0)]
    classes = [None] * len(shape) if classes is None else classes
    if not isinstance(classes, tuple | list) or len(classes) != len(shape):
        raise ConfigError(f"target_classes must be a tuple of {len(shape)}, one for each target")
    return tuple(map(_stated, shape, classes))


class Loss(Config, abstract=True):
    """The base class of losses.

    To write a loss with options, subclass this class, declare the options as annotated fields, and
    define `forward`. For a loss without options, `loss_function` is shorter.
    """

    # The warning for each kind of last layer (see `AnyLayer._output_kind`) that is a known mistake.
    _mistaken_endings: ClassVar[Mapping[str, str]] = {}
    # Whether `forward` accepts a tuple as the output. Built-in losses must opt in.
    _takes_tuples: ClassVar[bool] = True

    def __init_subclass__(cls, *, abstract: bool = False) -> None:
        super().__init_subclass__(abstract=abstract)
        if "forward" in vars(cls) and "_takes_tuples" not in vars(cls):
            cls._takes_tuples = not is_built_in(cls)

    def forward(self, output: Any, target: Any, /) -> Tensor:
        """Compute the loss of one row with `minidx.ops`. Every loss must define this method.

        Args:
            output: The net's output for one sample: a tensor, or a tuple of them.
            target: That sample's target: a tensor, or a tuple of them.

        Returns:
            A batched tensor. If it has axes, the row's loss is the mean over them.
        """
        raise ConfigError(f"{type(self).__name__} must define forward(self, output, target)")

    def target_shape(self, output_shape: NestedShape) -> NestedShape:
        """Return the shape of one row's target. By default it is `output_shape`."""
        return output_shape

    def target_classes(self, output_shape: NestedShape) -> int | tuple[Any, ...] | None:
        """Return the number of classes if the targets are integer labels, and otherwise `None`.

        Override it to have labels checked: they must run from 0 to one less than this number. For a
        tuple of targets, return a tuple with a number or `None` for each.
        """
        return None

    def _targets(self, output_shape: NestedShape) -> Targets:
        """Every form of target that the loss accepts. The shape of the user's array picks one."""
        if is_tuple(output_shape) and not self._takes_tuples:
            raise ShapeError(
                f"{self!r} takes one array, but the output is a tuple of shape {output_shape}; "
                "use MultiLoss, with a loss for each member"
            )
        # A subclass may state either as a constant.
        stated: tuple[Any, Any] = (self.target_shape, self.target_classes)
        shape, classes = (rule(output_shape) if callable(rule) else rule for rule in stated)
        VALUE_SHAPE.check(f"{self!r}: target_shape", shape)
        return _stated(cast(NestedShape, plain(shape)), classes)

    def __call__(self, output: Any, target: Any) -> Tensor:
        """Return each row's loss as a tensor, for use in a compiled function.

        Its mean over the rows is the loss that a `Trainer` reports, with class weights too.

        Args:
            output: A model's output: a tensor, or a tuple of them.
            target: The target, in a form that the loss accepts. A number is repeated to its shape.
        """
        if not all(isinstance(y, Tensor) for y in leaves(output)):
            raise ConfigError(
                f"{self!r} takes tensors, as inside a compiled function; for arrays, call "
                "model.loss_and_grads(x, y, loss)"
            )
        target, faults = self._checked(shape_of(output), target)
        return sum(faults, self._by_row(output, target, None)[0])

    def _form(self, name: str, y: Shape, forms: list[Target], output_shape: NestedShape) -> Target:
        """The form that matches the shape `y` of all rows, or else up to an axis of length 1."""
        fitting = [form for form in forms if form.shape == y[1:]]
        fitting += [form for form in forms if {form.shape, y[1:]} == {(), (1,)}]
        if not fitting:
            needs = (
                f"labels of shape {(y[0], *f.shape)}" if f.classes else str((y[0], *f.shape))
                for f in forms
            )
            raise ShapeError(
                f"{name} has shape {y}, but for outputs of shape {output_shape} {self!r} needs "
                + ", or ".join(needs)
            )
        return fitting[0]

    @tame()
    def _checked(self, output_shape: NestedShape, target: Any) -> tuple[Value, list[Tensor]]:
        """The target in its form, and terms that are NaN in the rows where it is invalid."""
        faults = []

        def checked(forms: Targets, y: Any) -> Value:
            if isinstance(forms, tuple):
                if not isinstance(y, tuple) or len(y) != len(forms):
                    raise ShapeError(f"{self!r} needs a tuple of {len(forms)} targets, not {y!r}")
                return tuple(map(checked, forms, y))
            if not isinstance(y, Tensor):
                y = ops.constant(y)
                y = y if y.shape else ops.broadcast_to(y, forms[-1].shape)
            form = self._form("the target", (_ROWS, *y.shape), forms, output_shape)
            y = ops.reshape(y, form.shape)
            if not form.classes:
                if form.kind != "numbers":  # from 0 to 1, up to rounding
                    faults.append(ops.sum(ops.where(abs(y - 0.5) <= 0.5001, 0, math.nan)))
                return as_float(y)
            low, high = form.span
            if high - low >= form.classes:
                is_valid = ((y >= 0) & (y < form.classes)) | ops.equal(y, form.ignored or 0)
                faults.append(ops.sum(ops.where(is_valid, 0, math.nan)))
            labels, invalid = bounded(y, low, high)
            if invalid is None:
                return checked_indices(labels, high + 1, low)
            faults.append(ops.sum(invalid))
            return labels

        with within(place="the check for valid labels or probabilities", owner=self):
            return checked(self._targets(output_shape), target), faults

    @tame()
    def _by_row(self, output: Value, target: Value, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """A term for each row whose mean is the batch's loss, and the batch's total weight."""
        with within(place="the loss", owner=self, is_tame=is_built_in(type(self))):
            row_loss = self._scored(output, target)
        if not isinstance(row_loss, Tensor) or (leaves(output)[0].batched and not row_loss.batched):
            raise ConfigError(f"{self!r} must give a tensor with a value for each row")
        _check_size(self, row_loss, output, target)
        row_loss, share = ops.mean(row_loss), self._row_weight(output, target)
        if weight is not None:
            row_loss, share = weight * row_loss, weight if share is None else weight * share
        if share is None:
            return row_loss, ops.batch_size()
        total = ops.batch_sum(share)
        # A batch with a total weight of zero has zero loss and zero gradients.
        return row_loss / ops.where(total > _NEGLIGIBLE, total / ops.batch_size(), 1), total

    def _scored(self, output: Any, target: Any) -> Tensor:
        """`forward`, in the units that the loss reports."""
        return self.forward(output, target)

    def _standardizes(self) -> bool:
        """Whether the loss settles its own scale, for a net that ends in `Unstandardize`."""
        return False

    def _row_weight(self, output: Any, target: Any) -> Tensor | None:
        """What a row adds to the mean's denominator, where that is not 1."""
        return None

    def _is_squares(self) -> bool:
        """Whether the loss is a sum of squares, whose roots `_residuals` gives."""
        return False

    def _residuals(self, output: Any, target: Any) -> list[Tensor]:
        raise NotImplementedError

    def _mistakes(self, output: Any, endings: Callable[[Value], list[str]]) -> list[str]:
        """Warnings about the net's last layers. `endings` gives their kinds for a value."""
        return [text for kind, text in self._mistaken_endings.items() if kind in endings(output)]


def _check_size(loss: Loss, row_loss: Tensor, output: Value, target: Value) -> None:
    if math.prod(row_loss.shape) > max(math.prod(x.shape) for x in leaves((output, target))):
        warnings.warn(
            f"{loss!r} gives shape {row_loss.shape} for an output of shape {shape_of(output)} and "
            f"a target of shape {shape_of(target)}, so it broadcasts one against the other. If "
            "that is meant, return its ops.mean",
            stacklevel=2,
        )


_Function: TypeAlias = Callable[[Any, Any], Tensor]


@overload
def loss_function(function: Callable[[Tensor, Tensor], Tensor], /) -> Loss: ...
@overload
def loss_function(function: _Function, /) -> Loss: ...
@overload
def loss_function(*, target_shape: NestedShape) -> Callable[[_Function], Loss]: ...
def loss_function(
    function: _Function | None = None, /, *, target_shape: NestedShape | None = None
) -> Loss | Callable[[_Function], Loss]:
    """Turn a function `(output, target) -> Tensor` into a `Loss`.

    Use it as `@loss_function` or as `@loss_function(target_shape=(2,))`. A saved file stores the
    function's name and a hash of the values that it captures, so define it again before loading.
    To store options in the file, subclass `Loss`.

    Args:
        function: Computes the loss of one row with `minidx.ops`, as `Loss.forward` does.
        target_shape: The shape of one row's target, if it differs from the output's.
    """
    optional(VALUE_SHAPE).check("target_shape", target_shape)
    make = functools.partial(_as_loss, cast(NestedShape | None, plain(target_shape)))
    return make if function is None else make(function)


@functools.cache  # so that unpickling gives the same loss again
def _as_loss(target_shape: NestedShape | None, function: _Function) -> Loss:
    module, name = function.__module__, function.__qualname__.removesuffix(".forward")

    def pickled(loss: Loss) -> tuple[object, ...]:
        if getattr(sys.modules.get(module), name, None) is loss:
            function.__qualname__ = f"{name}.forward"  # the decorator gave its name to the loss
        return functools.partial(loss_function, target_shape=target_shape), (function,)

    members: dict[str, object] = {
        "__module__": module,
        "__qualname__": name,
        "__doc__": function.__doc__,
        "__repr__": lambda self: function.__name__,
        "__reduce__": pickled,
        "forward": staticmethod(function),
    }
    if target_shape is not None:
        members["target_shape"] = lambda self, output_shape: target_shape
    loss: Loss = types.new_class(function.__name__, (Loss,), {}, lambda ns: ns.update(members))()
    return loss
