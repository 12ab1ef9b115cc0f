"""Shows the demo's steps on standard error: as live bars on a terminal, and as plain lines elsewhere."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

_PLAIN_LINES = 4


class Step:
    """Counts a step's work."""

    def __init__(self, show: Callable[[float, Callable[[], str]], None]) -> None:
        self._show = show
        self.outcome = ""

    def advance(self, amount: float, note: Callable[[], str] = str) -> None:
        """`note` is called only when it will be seen."""
        self._show(amount, note)


class Steps:
    def __init__(self, console: Console) -> None:
        self._console = console

    def say(self, text: str, style: str = "") -> None:
        self._console.print(text, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextlib.contextmanager
    def step(self, title: str, total: float | None = None) -> Iterator[Step]:
        with (self._live if self._console.is_interactive else self._plain)(title, total) as step:
            yield step
        if step.outcome:
            self.say(f"  {step.outcome}", "dim")

    @contextlib.contextmanager
    def _live(self, title: str, total: float | None) -> Iterator[Step]:
        columns = SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self.say(title)
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=5) as progress:
            task = progress.add_task("", total=total)
            noted = -1.0

            def show(amount: float, note: Callable[[], str]) -> None:
                nonlocal noted
                progress.advance(task, amount)
                if (now := progress.get_time()) - noted > 0.5:
                    progress.update(task, description=note())
                    noted = now

            yield Step(show)

    @contextlib.contextmanager
    def _plain(self, title: str, total: float | None) -> Iterator[Step]:
        self.say(title)
        done, shown = 0.0, 0

        def show(amount: float, note: Callable[[], str]) -> None:
            nonlocal done, shown
            done += amount
            if total and shown < (part := int(_PLAIN_LINES * done / total)) < _PLAIN_LINES:
                shown = part
                if text := note():
                    self.say(f"  {done / total:4.0%}  {text}")

        yield Step(show)
