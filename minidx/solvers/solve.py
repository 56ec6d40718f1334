"""`solve` and its `Term`s."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from minidx.compiler import tracer
from minidx.config.rules import FLAG, NON_NEGATIVE, WHOLE, Rule, instance_of, optional
from minidx.errors import DataError, DivergenceError
from minidx.losses import MSE, InUnits, Loss, MultiLoss
from minidx.models.aliases import AnyModel
from minidx.models.dataset import dataset
from minidx.models.model import Data, engine_of
from minidx.models.objective import check_loss
from minidx.models.statistics import set_unset_moments
from minidx.optimizers.base import Optimizer
from minidx.shapes import NestedShape, is_tuple
from minidx.shapes.nested import array_shapes, leaves, nested_as
from minidx.solvers.descent import Descent, Finished, Solution
from minidx.solvers.methods import Solver, descend
from minidx.solvers.problem import Problem, Summand
from minidx.solvers.quasi_newton import LBFGS
from minidx.training.history import asks_to_stop
from minidx.training.progress_bar import progress_bar, shows_bar

_SOLVER = Rule(
    "LBFGS(), SSBroyden(), LevenbergMarquardt() or an optimizer",
    lambda v: isinstance(v, Solver | Optimizer) and type(v) is not Solver,
)

# Fractions of the initial loss. A float32 result is limited by rounding, and not by noise in the
# data, if the solver stalls below the first, or stops for any reason below the second.
_STALLS_ON_ROUNDING, _MOSTLY_ROUNDING = 1e-4, 1e-9


def _for_each_member(loss: Loss, shape: NestedShape) -> Loss:
    if not is_tuple(shape) or getattr(loss, "_takes_tuples", True):
        return loss
    return MultiLoss(*(_for_each_member(loss, member) for member in shape))


class Term:
    """One term of the objective of `solve`: a weighted mean loss of a model on its own data.

    The loss is computed in inference mode.

    Args:
        model: The model. For the residual of an equation, use `Model.derive`.
        x: One sample, or a batch of samples.
        y: The targets. The default is zeros, as for a residual.
        loss: The loss. If the model has several outputs and the loss is for one array, it is
            applied to each output and summed.
        weight: The non-negative factor of this term in the objective.
        sample_weight: A non-negative weight for each row. The loss is then the weighted mean.
        standardized: For a net that ends in `Unstandardize`. `True` gives any loss standardized
            values, and `False` computes it in the units of the targets, as `InUnits` does. By
            default the loss is the one that a `Trainer` reports.
    """

    def __init__(
        self,
        model: AnyModel,
        x: Data,
        y: Data | None = None,
        *,
        loss: Loss = MSE(),  # noqa: B008  # it is immutable
        weight: float = 1.0,
        sample_weight: ArrayLike | None = None,
        standardized: bool | None = None,
    ) -> None:
        engine = engine_of(model)
        NON_NEGATIVE.check("weight", weight)
        optional(FLAG).check("standardized", standardized)
        check_loss(loss := _for_each_member(loss, model.output_shape), engine.traced.inference)
        if y is None:
            if any(f.classes for forms in leaves(loss._targets(model.output_shape)) for f in forms):
                raise DataError(f"{type(loss).__name__} needs labels; pass them to Term as y")
            rows, shape = engine.inputs(x), loss.target_shape(model.output_shape)
            leading = () if rows.is_single else (len(rows),)
            zeros = (np.zeros(leading + sizes) for sizes in array_shapes("", shape).values())
            y = cast(Data, nested_as(shape, zeros))
        if standardized is not None:
            loss = InUnits(loss, "standardized" if standardized else "original")
        data = dataset(engine, loss, x, y, sample_weight)
        # Class weights give each member of a tuple a denominator of its own.
        targets = leaves(data.forms)
        is_whole = len(targets) > 1 and any(target.kind == "labels" for target in targets)
        self._summand = Summand(engine, data, float(weight), is_whole)


def _finish(descent: Descent, end: Finished) -> Solution:
    solution, share = descent.solution, descent.best[0] / (descent.first_loss or 1)
    solution.converged, solution.reason = end.converged, end.reason
    if end.converged and not solution.loss:
        solution.loss.append(descent.loss)
    precision = descent.problem.engine.traced.precision
    if precision != "float64" and 0 < share < (
        _STALLS_ON_ROUNDING if end.is_stalled else _MOSTLY_ROUNDING
    ):
        advice = f'{precision} limits the result: build with dtype="float64"'
        solution.reason += f"; {advice}"
        warnings.warn(advice, stacklevel=3)
    return solution


def solve(
    *terms: Term,
    solver: Solver | Optimizer = LBFGS(),  # noqa: B008  # it is immutable
    steps: int = 500,
    on_step: Callable[[Solution], object] | None = None,
    progress: bool | None = None,
) -> Solution:
    """Minimize a sum of loss terms with a full-batch solver, changing the model in place.

    Every step uses all rows of all terms. `Frozen` parameters are not changed. After Ctrl-C, or if
    the loss becomes NaN or infinite, the model has the best weights so far. Build the model with
    `dtype="float64"`; a warning tells you when a lower precision limits the result.

    Args:
        *terms: One or more `Term`s. Their models must share their parameters, so use one model and
            those that its `derive` and `part` return.
        solver: `LBFGS()`, `LevenbergMarquardt()` or `SSBroyden()`, which need the `solvers` extra
            (SciPy). An optimizer, such as `Adam`, takes full-batch gradient steps instead.
        steps: The maximum number of steps.
        on_step: A callback that gets the `Solution` after each step. It stops the solver by
            returning `True`.
        progress: Show a progress bar. By default, one is shown in a terminal or a notebook.

    Returns:
        The loss after each step, and why the solver stopped.

    Raises:
        DivergenceError: The loss is NaN or infinite before the first step.
    """
    tracer.refuse("solve")
    for k, term in enumerate(terms or [None]):
        instance_of(Term).check(f"term {k}", term)
    _SOLVER.check("solver", solver)
    WHOLE.check("steps", steps)
    optional(Rule("a function of the solution", callable)).check("on_step", on_step)
    optional(FLAG).check("progress", progress)
    problem = Problem([term._summand for term in terms])
    if isinstance(solver, Solver):
        solver._check_problem(problem)
    for summand in problem.summands:
        set_unset_moments(summand.engine, [summand.data].copy)
        summand.engine.columns = summand.engine.columns or summand.data.columns
    with progress_bar(steps) if shows_bar(progress) else nullcontext() as bar:

        def after_step(solution: Solution) -> bool:
            if bar is not None:
                bar.set_postfix_str(f"loss={solution.loss[-1]:.4g}", refresh=False)
                bar.update()
            return on_step is not None and asks_to_stop(on_step(solution))

        descent = Descent(problem, int(steps), after_step)
        if not math.isfinite(descent.loss):
            places = ((k, summand.locate()) for k, summand in enumerate(problem.summands))
            where = next((f" in term {k}. {place}" for k, place in places if place), "")
            raise DivergenceError(f"before the first step, the loss is {descent.loss}{where}")
        try:
            if steps and isinstance(solver, Solver):
                solver._solve(descent)
            elif steps and isinstance(solver, Optimizer):
                descend(solver, descent)
        except Finished as end:
            problem.assign(descent.best[1])
            return _finish(descent, end)
        except BaseException:
            problem.assign(descent.best[1])
            raise
    problem.assign(descent.vector)
    return _finish(descent, Finished(f"the limit of {steps:,} steps was reached"))
