"""The `freshrank` command. Each module holds a few commands and imports what they need only when they run."""

import sys

import typer

from freshrank.cli import bench, demo, inspect, predict, serve, sweep, versions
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
app.command()(bench.bench)
app.command()(sweep.sweep)
for _command in (versions.publish, versions.rollback, versions.compact, versions.history):
    app.command()(_command)


@app.callback()
def _group() -> None:
    """An online model server for recommendation rankers."""


def main() -> None:
    try:
        app()
    except FreshrankError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
