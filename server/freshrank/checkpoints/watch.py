"""When to look at a repository: at file events, at an interval for stores that have none, and later after a failure."""

import logging
import random
import threading
from collections.abc import Callable
from pathlib import Path

import watchfiles

from freshrank.checkpoints.errors import StoreError
from session_group.errors import UnavailableError

_log = logging.getLogger(__name__)
_MAX_BACKOFF_S = 30
_EVENT_STEP_MS = 4  # how long watchfiles waits for further events before it reports
_EVENT_DEBOUNCE_MS = 20


class Poller:
    """A thread that calls `poll` at once, whenever it is woken, and at an interval."""

    def __init__(self, name: str, poll: Callable[[], None], ended: Callable[[str], None], interval_s: float) -> None:
        """`ended` is told how each poll went: with the problem, or with an empty text."""
        self._poll, self._ended, self._interval_s = poll, ended, interval_s
        self._woken, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._main, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _main(self) -> None:
        backoff_s = 0.0
        while not self._stopping:
            self._woken.clear()
            problem = ""
            try:
                self._poll()
            except UnavailableError:
                return  # the server is shutting down
            except StoreError as error:
                problem = f"the repository cannot be read: {error}"
            except Exception as error:
                _log.exception("following the repository failed")
                problem = f"following the repository failed: {error!r}"
            self._ended(problem)
            backoff_s = (
                min(max(2 * backoff_s, self._interval_s), max(_MAX_BACKOFF_S, self._interval_s)) if problem else 0
            )
            if not self._stopping:
                self._woken.wait(backoff_s * random.uniform(0.75, 1) or self._interval_s)


class FileEvents:
    """Reports the top-level entries of a local folder under which something changed."""

    def __init__(self, root: Path, changed: Callable[[set[str]], None]) -> None:
        self._root, self._changed = root.resolve(), changed
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._main, name="file-events", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _main(self) -> None:
        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        try:
            for changes in watchfiles.watch(
                self._root,
                watch_filter=None,
                step=_EVENT_STEP_MS,
                debounce=_EVENT_DEBOUNCE_MS,
                stop_event=self._stopping,
                force_polling=False,
                ignore_permission_denied=True,
                raise_interrupt=False,
            ):
                paths = (Path(path) for _, path in changes)
                self._changed(
                    {"".join(p.relative_to(self._root).parts[:1]) for p in paths if p.is_relative_to(self._root)}
                )
        except (OSError, RuntimeError) as error:
            _log.warning("there are no file events for %s, so it is only polled: %s", self._root, error)
