"""The benchmark's end of the driver: it sends commands, passes progress on, and stops the child when told to."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from freshrank.loadgen.driver.live import LiveStats
from freshrank.loadgen.driver.messages import Failed, Read, Run, Start, Tally, Tick, Warm
from freshrank.loadgen.report.result import BenchmarkError, CancelledError, Progress, Reading
from freshrank.loadgen.report.stages import read_admin
from freshrank.loadgen.requests.payloads import Route
from freshrank.runtime.child import Child

_POLL_S = 0.1
_EXIT_S = 2
_START_S = 660
_SILENCE_S = 120  # a live driver ticks twice a second, except while LoadGen lays out a run
_SHOWN_LOG_BYTES = 4000


class Observer:
    """Reports progress to the caller, and raises CancelledError once the caller has cancelled."""

    def __init__(self, progress: Callable[[Progress], None] | None, cancel: threading.Event | None) -> None:
        self._progress, self._cancel = progress, cancel

    def check(self) -> None:
        if self._cancel and self._cancel.is_set():
            raise CancelledError("the benchmark was cancelled")

    def tell(self, progress: Progress) -> None:
        self.check()
        if self._progress:
            self._progress(progress)


class DriverHandle:
    """Starts the driver process, and has it send requests. Each call blocks until the driver has finished."""

    def __init__(
        self,
        route: Route,
        payloads: Path,
        admin: str | None,
        observer: Observer,
        counters: Callable[[], Reading | None] | None = None,
    ) -> None:
        self.route, self.processes, self._counters = route, 0, counters
        self._payloads, self._admin, self._observer = payloads, admin, observer
        self._child: Child | None = None

    def close(self) -> None:
        if self._child:
            self._child.__exit__()

    def use(self, processes: int) -> None:
        """Starts the driver, or starts it again with another number of sending processes."""
        if processes != self.processes:
            self.close()
            self._child = Child("freshrank.loadgen.driver.process", keep_log=True, grace_s=_EXIT_S)
            self.processes = processes
            self._ask(Start(self.route, self._payloads, processes), silence_s=_START_S)

    def warm(self, warm: Warm) -> Tally:
        self._observer.tell(Progress("warming"))
        tally: Tally = self._ask(warm)
        return tally

    def run(self, run: Run, phase: Progress, live: LiveStats) -> Tally:
        def ticked(tick: Tick) -> None:
            current, average = live.add(tick)
            counts = {"answered": live.whole.count - tick.failed, "failed": tick.failed}
            self._observer.tell(replace(phase, elapsed_s=tick.elapsed_s, current=current, average=average, **counts))

        self._observer.tell(phase)
        tally: Tally = self._ask(run, ticked)
        return tally

    def reading(self) -> Reading | None:
        if self._counters:
            return self._counters()
        return read_admin(self._admin, self.route.model, self.route.tls) if self._admin else self._ask(Read())

    def _ask(self, command: object, ticked: Callable[[Tick], None] | None = None, silence_s: float = _SILENCE_S) -> Any:
        assert self._child
        link, waited_s = self._child.link, 0.0
        try:
            link.send(command)
        except OSError:
            raise self._failure("has gone") from None
        while waited_s < silence_s:
            self._observer.check()
            try:
                if not link.poll(_POLL_S):
                    waited_s += _POLL_S
                    continue
                message, waited_s = link.recv(), 0
            except (EOFError, OSError):
                raise self._failure("has gone") from None
            if isinstance(message, Failed):
                raise BenchmarkError(message.reason)
            if not isinstance(message, Tick):
                return message
            if ticked:
                ticked(message)
        raise self._failure(f"said nothing for {silence_s:g} s")

    def _failure(self, what: str) -> BenchmarkError:
        assert self._child
        self._child.stop()
        return BenchmarkError(f"the load generator {what}. Its log:\n{self._child.log(_SHOWN_LOG_BYTES)}")
