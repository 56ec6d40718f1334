"""The `minidx` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from minidx.cli.commands import app
from minidx.cli.printing import complain
from minidx.errors import CheckpointError, MinidxError
from minidx.tables.wording import Caller, called_from

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. An error is a line or two on standard error, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings(), called_from(Caller.COMMAND):
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"warning: {message}", err=True)
        sys.exit(_run(list(sys.argv[1:] if arguments is None else arguments)))


def _run(arguments: list[str]) -> int:
    try:
        return app(arguments or ["--help"], prog_name="minidx", standalone_mode=False) or 0
    except typer.TyperException as error:
        complain(f"{' '.join(error.format_message().split())} (see --help)")
        return error.exit_code
    except MinidxError as error:
        first, *others = str(error).splitlines()
        complain(first)
        if len(others) > 1:
            advice = "" if isinstance(error, CheckpointError) else ", which `minidx check` lists"
            complain(f"{others[0]} (and {len(others) - 1} more{advice})")
        elif others:
            complain(others[0])
    except OSError as error:
        complain(": ".join(str(part) for part in (error.filename, error.strerror or error) if part))
    except MemoryError:
        complain("out of memory; use a smaller net or fewer rows")
    except Exception as error:
        complain(f"internal error in minidx: {error!r}; run it from Python for a traceback")
    return 1
