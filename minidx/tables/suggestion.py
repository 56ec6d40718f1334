"""A first run config for a table."""

from collections.abc import Sequence
from typing import Literal

from minidx.config.rules import instance_of
from minidx.errors import ConfigError, DataError
from minidx.tables.column_kinds import Decision, Profile
from minidx.tables.config import Column, RunConfig
from minidx.tables.reader import DEFAULT_FORMAT, WORDS, Source, Table, TableFormat
from minidx.tables.recipe import recipe
from minidx.tables.wording import Alert, Report, counted, option, to_stderr


def suggest(
    table: Source,
    target: str,
    *,
    numbers: Sequence[str] = (),
    categories: Sequence[str] = (),
    ignore: Sequence[str] = (),
    format: TableFormat = DEFAULT_FORMAT,
    report: Report = to_stderr,
    small: bool = False,
) -> RunConfig:
    """Inspect a table, and propose a run config that predicts `target` from the other columns.

    Each column's kind is inferred from its cells. Identifiers, free text and constant columns are
    left out. Every decision is reported with its reason.

    Args:
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a pandas or Polars DataFrame, a
            dict of columns, or a list of dicts with one for each row.
        target: The name of the column to predict.
        numbers: Names of columns to read as numbers, whatever they look like. List the target here
            to force regression.
        categories: Names of columns to read as categories. List the target here to force
            classification. A DataFrame's categorical columns are categories by default.
        ignore: Names of columns to leave out.
        format: How the table is written, where that can't be detected. It is stored in the config.
        report: A function that receives each decision as one line of text. The default prints to
            standard error.
        small: Whether to propose one small net, for an embedded device, instead of an ensemble of
            five larger ones.

    Raises:
        DataError: If the table can't be read, a column mixes numbers with text, or no usable target
            or input column is left.
    """
    instance_of(TableFormat).check("format", format)
    instance_of(str).check("target", target)
    source = Table(table, [target], format, report)
    target = source.header[source.indices[target]]
    chosen = _chosen_kinds(source, target, number=numbers, category=categories, ignore=ignore)
    used = [name for name in source.header if name and chosen.get(name) != "ignore"]
    profiles, rows = {name: Profile(name) for name in used}, 0
    for piece in source.pieces(source.find(used)):
        rows += len(piece)
        for profile in profiles.values():
            profile.add(piece)
    if not rows:
        raise DataError(f"{source.path} has a header but no rows")

    decisions: list[tuple[str, Decision]] = []
    for index, name in enumerate(source.header):
        kind = chosen.get(name)
        if not name:
            decisions.append((f"column {index + 1}", Decision(None, "it has no name")))
        elif kind == "ignore":
            decisions.append((repr(name), Decision(None, "you asked for that")))
        elif name == target:
            goal = profiles[name].decide(kind, is_target=True)
        else:
            decisions.append((repr(name), profiles[name].decide(kind, is_target=False)))
    if goal.column is None:
        advice = (
            f"; {option('category')} overrides this" if len(profiles[target].counts) > 1 else ""
        )
        raise DataError(f"{source.path}: {target!r} can't be the target: {goal.reason}{advice}")
    if not (columns := tuple(d.column for _, d in decisions if d.column)):
        reasons = "".join(f"; {name}: {d.reason}" for name, d in decisions[:3])
        raise DataError(f"{source.path} has no column to learn {target!r} from{reasons}")

    report(f"{counted(rows, 'row')}; {_task(goal.column, profiles[target])}: {goal.reason}")
    for name, decision in decisions:
        line = f"  {name}: {'' if decision.column else 'left out: '}{decision.reason}"
        report(Alert(line) if decision.loses_data else line)
    return recipe(columns, goal.column, rows, format, small=small)


_Kind = Literal["number", "category", "ignore"]


def _chosen_kinds(
    source: Table,
    target: str,
    *,
    number: Sequence[str],
    category: Sequence[str],
    ignore: Sequence[str],
) -> dict[str, _Kind]:
    """The kinds that the user chose, by column name. Categorical dtypes count as chosen."""
    chosen: dict[str, _Kind] = {}
    groups: dict[_Kind, Sequence[str]] = {"number": number, "category": category, "ignore": ignore}
    for kind, names in groups.items():
        WORDS.check(f"the columns for {kind!r}", names)
        for given in names:
            # `find` raises on a duplicated name, but such columns can still be ignored.
            name = given if given in source.header else source.header[source.find([given])[given]]
            if chosen.setdefault(name, kind) != kind:
                raise ConfigError(f"{given!r} is named for {chosen[name]} and for {kind}")
    if chosen.get(target) == "ignore":
        raise ConfigError(f"{target!r} is the target, so it can't be ignored")
    for index in source.categorical:
        chosen.setdefault(source.header[index], "category")
    return chosen


def _task(target: Column, profile: Profile) -> str:
    if target.kind == "number":
        may_be_labels = all(name.isdecimal() for name in profile.counts)
        other = f" (use {option('classification')} for classification)" * may_be_labels
        return f"regression of {target.name!r}{other}"
    other = "" if profile.words else f" (use {option('regression')} for regression)"
    return f"classification of {target.name!r}{other}"
