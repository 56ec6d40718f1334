"""Errors, scores, configs and models as text for the terminal."""

from collections.abc import Iterable, Sequence

from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.tables import Evaluation, Result, RunConfig
from minidx.tables.encoding import Encoding, encoding_of
from minidx.tables.wording import counted, listed, to_stderr

_MOST_LABELS = 30
_LONGEST_LINE = 600


def complain(line: str) -> None:
    if len(line) > _LONGEST_LINE:
        line = f"{line[: _LONGEST_LINE // 2]} ... {line[-_LONGEST_LINE // 2 :]}"
    to_stderr(f"error: {line}")


def _aligned(rows: Iterable[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ([name.ljust(first), *map(str.rjust, rest, others)] for name, *rest in cells)
    return "\n".join("  " + "  ".join(line) for line in lines)


def scores(encoding: Encoding, rows: str, found: Result | Evaluation) -> str:
    def shown(name: str, value: float, digits: int = 4) -> str:
        rounded = float(f"{value:.{digits}g}")
        return f"{value:.1%}" if "accuracy" in name else f"{rounded:g}"

    def row(name: str) -> Sequence[str]:
        score, error, guess = found.scores[name], found.standard_errors[name], found.baseline[name]
        return name, shown(name, score), shown(name, error, 2), shown(name, round(guess, 12))

    header = ("", "model", "standard error", "constant guess")
    headline = ", ".join(f"{name} {shown(name, value)}" for name, value in found.scores.items())
    table = _aligned([header, *map(row, found.scores)])
    text = f"{encoding.target.name!r} on {rows}: {headline}\n{table}"
    if encoding.labels and "recall" in found.scores:
        positive = encoding.labels[encoding.positive]
        text += f"\nPrecision, recall and PR-AUC are those of {positive!r}."
    return text


def evaluation(encoding: Encoding, found: Evaluation, interval: float | None) -> str:
    parts = [scores(encoding, counted(found.rows, "row"), found)]
    if interval and found.coverage is not None:
        parts += [f"The {100 * interval:g}% intervals have a coverage of {found.coverage:.1%}."]
    if found.labels and found.confusion_matrix is not None and len(found.labels) <= _MOST_LABELS:
        rows = (
            (label, *counts)
            for label, counts in zip(found.labels, found.confusion_matrix, strict=True)
        )
        parts += ["Confusion matrix, with a row for each true label:"]
        parts += [_aligned([("", *found.labels), *rows])]
    if found.importance:
        measure = "log loss" if found.labels else "RMSE"
        parts += [f"Importance, as the growth of the {measure} when a column is shuffled:"]
        parts += [_aligned((name, f"{growth:.4g}") for name, growth in found.importance.items())]
    return "\n".join(parts)


def run_config(run: RunConfig) -> str:
    text = (
        f"Learns {run.target.name!r} from {counted(len(run.columns), 'column')}, with "
        f"{run.loss!r} and {run.optimizer!r}, in up to {counted(run.epochs, 'epoch')}."
    )
    if run.members > 1:
        text += f" The model is the average of {run.members} such nets."
    return text


def described(model: AnyModel) -> str:
    engine, lines = engine_of(model), [str(model.summary())]
    if encoding := encoding_of(engine.attachments, engine.signature):
        answer = (
            f"one of {listed(encoding.labels, _MOST_LABELS)}" if encoding.labels else "a number"
        )
        lines += [f"Predicts {encoding.target.name!r}, {answer}, from these inputs:"]
        lines += [f"  {k}: {line}" for k, line in enumerate(encoding.describe_inputs())]
    return "\n".join(lines)
