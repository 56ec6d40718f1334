"""From a file to rows of text, through one DuckDB query."""

import glob
from collections.abc import Generator
from pathlib import Path

from minidx.errors import DataError, needs_extra

# DuckDB's dialect sniffer takes a title for a one-column table, and its lenient mode drops the
# surplus cells of a row. So it is asked for whole lines, by a separator that no text holds.
# Left to guess the line end, it loses the character after a lone CR.
_LINES = r"""
    FROM read_csv(
        $path, compression = $compression, encoding = $encoding, hive_partitioning = false,
        auto_detect = false, header = false, columns = {'line': 'VARCHAR'}, delim = $never,
        quote = '', escape = '', new_line = '\n', strict_mode = false
    )
"""
_PARQUET = """
    SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM read_parquet($path, hive_partitioning = false)
"""
_ROWS_A_FETCH = 2048

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ADVICE = {
    "Invalid unicode": "it is not UTF-8 text; pass --encoding latin-1 or --encoding utf-16, or "
    "save it as CSV UTF-8",
    "encoded": "it is not in the encoding given; save it as CSV UTF-8",
    "line size": "a line is longer than the limit of 2 MB",
    "full read": "a line is longer than the limit of 2 MB",
}


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def parquet_rows(path: Path) -> Generator[tuple[str, ...]]:
    """The column names, and then each row."""
    yield from _query(path, _PARQUET, {})


def text_lines(path: Path, encoding: str) -> Generator[str]:
    """The lines that are not blank, with their line ends."""
    if path.suffix.lower() in _SPREADSHEETS:
        raise DataError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    compression = "gzip" if path.suffix.lower() == ".gz" else "none"
    options = {"compression": compression, "encoding": encoding, "never": "\x1f\x1e\x1d"}
    rows = _query(path, _LINES, options)
    next(rows)
    yield from (f"{line}\n" for (line,) in rows if line and not line.isspace())


def _query(path: Path, sql: str, parameters: dict[str, str]) -> Generator[tuple[str, ...]]:
    with needs_extra("tables"):
        import duckdb
    if not path.exists() or path.is_dir():
        raise DataError(f"{path} is a folder, not a table" if path.is_dir() else f"no file {path}")
    # Absolute and escaped, since DuckDB would take a name for a URL or a pattern.
    parameters = {**parameters, "path": glob.escape(str(path.absolute()))}
    try:
        with duckdb.connect(
            config={"autoinstall_known_extensions": False, "threads": 1}
        ) as connection:
            connection.execute("SET enable_progress_bar = false")
            result = connection.execute(sql, parameters)
            yield tuple(column[0] for column in result.description)
            while rows := result.fetchmany(_ROWS_A_FETCH):
                yield from rows
    except duckdb.Error as error:
        known = (advice for sign, advice in _ADVICE.items() if sign in str(error))
        cause = next(known, str(error).partition("\n")[0])
        raise DataError(f"can't read {path}: {cause}") from error
