"""When to look at a repository: at file events, at an interval for stores that have none, and later after a failure."""

import logging
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path

import watchfiles

from freshrank.checkpoints.errors import StoreError
from freshrank.checkpoints.storage.local import TEMPORARY_PREFIX
from session_group.errors import RemoteError, UnavailableError

_log = logging.getLogger(__name__)
_MAX_BACKOFF_S = 30
# watchfiles looks for events this often, and reports them a step later. Halving it doubles an idle server's wake-ups.
_EVENT_STEP_MS = 2


class Poller:
    """A thread that calls `poll` at once, whenever it is woken, and at an interval."""

    def __init__(
        self,
        name: str,
        poll: Callable[[], None],
        ended: Callable[[str], None],
        interval_s: float,
        stop: threading.Event | None = None,
        closed: Callable[[], None] = lambda: None,
        woken: Callable[[], None] = lambda: None,
    ) -> None:
        """`ended` is told how each poll went: with the problem, or with an empty text. `closed` is called last.

        `woken` is called by whoever calls `wake`.
        """
        self._pass_on = woken
        self._woken, self._stop = threading.Event(), stop or threading.Event()
        self._interval_s, self._failures = interval_s, 0
        self._hurried: tuple[int | None, float] = None, 0.0  # the progress then, and when the same may hurry again
        # The thread alone holds these, so that what they refer to is freed there.
        self._thread = threading.Thread(target=self._main, args=(poll, ended, closed), name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._pass_on()
        self._woken.set()

    def hurry(self, progress: int | None) -> None:
        """`wake` for callers' wishes: once an interval, once more whenever `progress` moves, and never in a backoff."""
        (before, again_at), now = self._hurried, time.monotonic()
        if not self._failures and (progress != before or now >= again_at):
            self._hurried = progress, now + self._interval_s
            self.wake()

    def stop(self) -> None:
        self._stop.set()
        self._woken.set()

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def _main(self, poll: Callable[[], None], ended: Callable[[str], None], closed: Callable[[], None]) -> None:
        while not self._stop.is_set():
            problem = ""
            try:
                poll()
            except RemoteError as error:
                problem, self._failures = str(error), min(self._failures, 1)  # a store that is down fails at once
            except UnavailableError:
                break  # it is shutting down
            except StoreError as error:
                problem = f"the repository cannot be read: {error}"
            except Exception as error:
                _log.exception("following the repository failed")
                problem = f"following the repository failed: {error!r}"
            self._failures = self._failures + 1 if problem else 0
            ended(problem)
            self._woken.wait(pause_s(self._interval_s, self._failures))
            self._woken.clear()
        closed()


def pause_s(interval_s: float, failures: int) -> float:
    """After failures it doubles, with a random part so that replicas do not come back all at once."""
    doubled = interval_s * 2.0 ** min(failures, 32)
    return max(interval_s, min(doubled, _MAX_BACKOFF_S) * random.uniform(0.75, 1)) if failures else interval_s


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
        root = f"{self._root}/"
        try:
            for changes in watchfiles.watch(
                self._root,
                watch_filter=None,
                step=_EVENT_STEP_MS,
                debounce=_EVENT_STEP_MS,  # a commit must not wait for other files to fall quiet
                stop_event=self._stopping,
                force_polling=False,
                ignore_permission_denied=True,
                raise_interrupt=False,
            ):
                # A publisher's files count once they have their names.
                paths = [path.removeprefix(root) for _, path in changes if f"/{TEMPORARY_PREFIX}" not in path]
                if paths:
                    self._changed({path.partition("/")[0] for path in paths})
        except (OSError, RuntimeError, UnicodeError) as error:
            _log.warning("there are no file events for %s, so it is only polled: %s", self._root, error)
