"""The list of commands. Results go to standard output, and other messages to standard error."""

from typing import Annotated

import typer
from typer import Option

import minidx as mx
from minidx.cli.file_commands import check, export, plot, schema
from minidx.cli.table_commands import evaluate, init, predict, train

app = typer.Typer(
    help="Train a small neural net on a table. Start with init, then train, then predict.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"minidx {mx.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


for _command in (init, check, schema, train, predict, evaluate, plot, export):
    app.command()(_command)
