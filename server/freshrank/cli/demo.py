"""`freshrank demo`."""

import contextlib
import json
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from session_group.errors import UnavailableError


def demo(
    ratings: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv",
            help="Ratings with the columns userId, movieId, rating and timestamp. By default MovieLens if the "
            "`demo` extra is installed, and otherwise a generated stream.",
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new or empty folder to keep the repository and the replayed requests in."),
    ] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Go on serving until Ctrl-C, and print a curl line.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Train a small ranker, serve it, and keep it fresh while later ratings are replayed."""
    from rich.console import Console

    from freshrank.demo.progress import Steps
    from freshrank.demo.report import show
    from freshrank.demo.run import run_demo

    _interrupt_once()
    ratings, folder = (path and path.expanduser() for path in (ratings, folder))
    running = run_demo(ratings, folder, keep, Steps(Console(stderr=True)))
    # Once the result is in, an interrupt is the ordinary way to end.
    with running as (report, server), contextlib.suppress(KeyboardInterrupt):
        if as_json:
            print(json.dumps(asdict(report)), flush=True)
        else:
            show(report, Console())
        if keep:
            raise UnavailableError(f"the server exited with status {server.process.wait()}")


def _interrupt_once() -> None:
    """Makes every request to stop unwind as Ctrl-C does, and lets no second one cut the cleaning short."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
