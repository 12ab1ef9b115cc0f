"""The `freshrank` command. Each module holds a few commands and imports what they need only when they run."""

import sys
from typing import Annotated

import typer

from freshrank import __version__
from freshrank.api.grpc.choice import describe_transport
from freshrank.cli import bench, deeprec, demo, doctor, features, ingest, inspect, predict, serve, sweep, sync, versions
from session_group.errors import FreshrankError

app = typer.Typer(
    help="An online model server for recommendation rankers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(serve.serve)
app.command()(predict.predict)
app.command()(inspect.inspect)
app.command()(doctor.doctor)
app.command()(bench.bench)
app.command()(sweep.sweep)
app.command()(features.features)
app.command()(sync.sync)
app.command()(ingest.ingest)
app.command()(deeprec.follow_deeprec)
for _command in (versions.publish, versions.rollback, versions.release, versions.compact, versions.history):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"freshrank {__version__}")
        print(describe_transport())
        raise typer.Exit


@app.callback()
def _group(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print Freshrank's version.")
    ] = False,
) -> None:
    """An online model server for recommendation rankers."""


def main() -> None:
    try:
        app()
    except FreshrankError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
