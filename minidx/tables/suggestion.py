"""A first run config for a table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from minidx.config.rules import FLAG, instance_of
from minidx.errors import ConfigError, DataError
from minidx.tables.column_kinds import Decision, decide
from minidx.tables.config import Column, RunConfig
from minidx.tables.profiles import Profile
from minidx.tables.reader import DEFAULT_FORMAT, WORDS, Source, Table, TableFormat
from minidx.tables.recipe import recipe
from minidx.tables.wording import Alert, Report, counted, option, to_stderr

_Kind = Literal["number", "category", "ignore"]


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
    group: str | None = None,
    time: str | None = None,
    random_split: bool = False,
    weight: str | None = None,
) -> RunConfig:
    """Inspect a table, and propose a run config that predicts `target` from the other columns.

    Each column's kind is inferred from its cells. Identifiers, free text and constant columns are
    left out. Every decision is reported with its reason.

    Args:
        table: The path of a CSV, TSV, Parquet or spreadsheet file, a data frame that narwhals
            reads, a dict of columns, or a list of dicts with one for each row.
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
        group: A column that names each row's patient, customer or the like. The scores are then of
            new groups, and the column is not an input.
        time: A column of dates or numbers that orders the rows. The scores are then of the future.
        random_split: Whether to split the rows at random, even if they have copies, groups or an
            order in time. Without one of these three arguments, the split is chosen from the table.
        weight: A column of sample weights. It is not an input.

    Raises:
        DataError: If the table can't be read, a column mixes numbers with text, or no usable target
            or input column is left.
    """
    instance_of(TableFormat).check("format", format)
    instance_of(str).check("target", target)
    source = Table(table, [target], format, report)
    target = _named(source, target)
    FLAG.check("random_split", random_split)
    if (group is not None) + (time is not None) + random_split > 1:
        raise ConfigError("the split is by group, by time or at random; give only one of these")
    group, time, weight = (
        None if name is None else _named(source, name) for name in (group, time, weight)
    )
    if target in (group, time, weight):
        raise ConfigError(f"{target!r} is the target, so it can't be a group, a time or a weight")
    chosen = _chosen_kinds(
        source, target, {"number": numbers, "category": categories, "ignore": ignore}
    )
    roles = {group: "it names the groups", weight: "it holds the sample weights"}
    chosen |= {name: "ignore" for name in roles if name}
    infers_split = not (group or time or random_split)
    profiles = _profiles(source, target, chosen, with_ignored=infers_split)

    decisions: list[tuple[str, Decision]] = []
    for index, name in enumerate(source.header):
        kind = chosen.get(name)
        if not name:
            decisions.append((f"column {index + 1}", Decision(None, "it has no name")))
        elif kind == "ignore":
            decisions.append((repr(name), Decision(None, roles.get(name, "you asked for that"))))
        elif name == target:
            goal = decide(profiles[name], kind, is_target=True)
        else:
            decisions.append((repr(name), decide(profiles[name], kind, is_target=False)))
    rows, counts = profiles[target].rows, profiles[target].counts
    if goal.column is None:
        advice = f"; {option('category')} overrides this" if len(counts) > 1 else ""
        raise DataError(f"{source.path}: {target!r} can't be the target: {goal.reason}{advice}")
    if not (columns := tuple(d.column for _, d in decisions if d.column)):
        reasons = "".join(f"; {name}: {d.reason}" for name, d in decisions[:3])
        raise DataError(f"{source.path} has no column to learn {target!r} from{reasons}")

    report(f"{counted(rows, 'row')}; {_task(goal.column, profiles[target])}: {goal.reason}")
    with_role = [repr(name) for name in roles if name]
    for name, decision in decisions:
        line = f"  {name}: {'' if decision.column else 'left out: '}{decision.reason}"
        report(Alert(line) if decision.loses_data and name not in with_role else line)
    if infers_split:
        others = [profile for name, profile in profiles.items() if name not in (target, weight)]
        group, time = _inferred_split(others, {column.name for column in columns}, report)
    rarest = min(counts.values()) / counts.total()
    config = recipe(columns, goal.column, rows, format, small=small, rarest=rarest)
    if group or time:
        config = replace(config, split="group" if group else "time", split_by=group or time)
    elif random_split:
        config = replace(config, split="random")
    return replace(config, weight=weight)


def _profiles(
    source: Table, target: str, chosen: Mapping[str, _Kind], *, with_ignored: bool
) -> dict[str, Profile]:
    """A column that is left out may still show groups, or an order in time."""
    ignored = {name for name, kind in chosen.items() if kind == "ignore"}
    profiles = {
        name: Profile(name, may_be_names=name == target or chosen.get(name) == "category")
        for name in filter(None, source.header)
        if name not in ignored or (with_ignored and source.header.count(name) == 1)
    }
    for piece in source.pieces(list(profiles), optional=ignored):
        for profile in profiles.values():
            profile.add(piece)
    if not profiles[target].rows:
        raise DataError(f"{source.path} has a header but no rows")
    return profiles


def _inferred_split(
    profiles: list[Profile], inputs: set[str], report: Report
) -> tuple[str | None, str | None]:
    """The column of groups, or else that of times."""
    advice = f"(use {option('random_split')} for those of rows like these)"
    if groups := [p for p in profiles if p.name not in inputs and p.names_individuals]:
        group = min(groups, key=lambda profile: len(profile.counts)).name
        report(f"each {group!r} has several rows, so the scores will be of new groups {advice}")
        return group, None
    if time := next((p.name for p in profiles if p.is_in_time_order), None):
        report(
            f"the rows are in the order of {time!r}, so the scores will be of the future {advice}"
        )
    return None, time


def _named(source: Table, given: str) -> str:
    instance_of(str).check("a column's name", given)
    # `find` raises on a duplicated name, but such columns can still be ignored.
    return given if given in source.header else source.header[source.find([given])[given]]


def _chosen_kinds(
    source: Table, target: str, lists: Mapping[_Kind, Sequence[str]]
) -> dict[str, _Kind]:
    """The kinds that the user chose, by column name. Categorical dtypes count as chosen."""
    chosen: dict[str, _Kind] = {}
    for kind, names in lists.items():
        WORDS.check(f"the columns for {kind!r}", names)
        for given in names:
            if chosen.setdefault(name := _named(source, given), kind) != kind:
                raise ConfigError(f"{given!r} is named for {chosen[name]} and for {kind}")
    if chosen.get(target) == "ignore":
        raise ConfigError(f"{target!r} is the target, so it can't be ignored")
    for index in source.categorical:
        chosen.setdefault(source.header[index], "category")
    return chosen


def _task(target: Column, profile: Profile) -> str:
    if target.kind == "number":
        may_be_labels = all(name.isdecimal() for name in profile.counts)
        other = f" (use {option('classification')} for classification)" if may_be_labels else ""
        return f"regression of {target.name!r}{other}"
    other = "" if profile.words else f" (use {option('regression')} for regression)"
    return f"classification of {target.name!r}{other}"
