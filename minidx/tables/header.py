"""Finding a table's header among its first lines, and columns in that header."""

import csv
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from minidx.errors import DataError
from minidx.serialization.reading import nearest
from minidx.tables.cells import loose_key, name_key, tidy
from minidx.tables.rows import split_lines
from minidx.tables.wording import listed, option


def find_header(
    path: str, head: list[str], wanted: Sequence[str], separators: str
) -> tuple[int, str]:
    """The line and the separator that give most wanted names, and look most like a header."""
    if not head:
        raise DataError(f"{path} is empty")
    if head[0].count("\0") > len(head[0]) // 3:
        ways = option("encoding", "utf-16-le", "utf-16-be")
        raise DataError(f"{path} is not UTF-8 text; try {ways}")
    keys = set(map(loose_key, wanted))

    def score(choice: tuple[int, str]) -> tuple[int, ...]:
        start, separator = choice
        rows = split_lines(head[start:], separator, strict=False)
        try:
            cells, below = next(rows), next(rows, None)
        except csv.Error:
            return ()
        # The first name may be blank, above the labels of the rows.
        words = sum(any(map(str.isalpha, cell)) for cell in cells[1:])
        found = len(keys.intersection(map(loose_key, cells)))
        fits = len(cells) > 1 and (len(below) == len(cells) if below else found > 0)
        # A row of data may hold a wanted name too, and more words than a header such as 0,1,2.
        if found and (words < len(cells) - 1 or cells[0].strip().isdecimal()):
            words = 0
        return found, fits, words, sum(map(bool, cells[1:]))

    return max(itertools.product(range(len(head)), separators), key=score)


def find_columns(
    path: str, header: list[str], names: Iterable[str], *, is_text: bool
) -> dict[str, int]:
    found = _matches(header, names)
    if absent := [name for name, indices in found.items() if not indices]:
        unclaimed = (name for name in header if name not in found)
        # If several are absent this is the wrong table, and a similar name is chance.
        advice = nearest(absent[0], unclaimed) if len(absent) == 1 else ""
        advice = advice or f"; it has {listed(header, 12)}"
        if len(header) == 1 and is_text:
            advice = f"; its one column is {listed(header)}, so try {option('separator')}"
        raise DataError(f"{path} has no column {listed(absent)}{advice}")
    for name, indices in found.items():
        if len(indices) > 1:
            raise DataError(f"{path} has {len(indices)} columns named {name!r}; rename one")
    return {name: indices[0] for name, indices in found.items()}


def _matches(header: list[str], names: Iterable[str]) -> dict[str, list[int]]:
    """An exact match wins; failing that, letter case doesn't count, and then neither do spaces,
    underscores, hyphens and points."""
    found: dict[str, list[int]] = {name: [] for name in names}
    for key in (tidy, name_key, loose_key):
        taken = set(itertools.chain(*found.values()))
        free: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(header):
            if index not in taken:
                free[key(name)].append(index)
        unmatched = [name for name, indices in found.items() if not indices]
        # Two names can't both be one column, unless they are spelt alike.
        rivals = Counter(map(key, set(map(tidy, unmatched))))
        found |= {name: free[key(name)] for name in unmatched if rivals[key(name)] == 1}
    return found
