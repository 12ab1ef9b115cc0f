"""The child process that runs LoadGen. It takes one command at a time, and exits when its parent's link closes."""

import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import mlperf_loadgen as loadgen
import numpy as np

from freshrank.loadgen.driver.answers import Answer, Sender
from freshrank.loadgen.driver.messages import Failed, Run, Start, Tally, Warm
from freshrank.loadgen.driver.pool import PoolSender
from freshrank.loadgen.driver.senders import NetworkSender
from freshrank.loadgen.driver.tracker import RequestTracker, TrackingRules
from freshrank.loadgen.requests.payloads import Payloads
from freshrank.runtime.child import Link, link_to_parent, listen
from freshrank.runtime.interpreter import tune_for_serving
from session_group.errors import FreshrankError

_EXPIRE_S = 0.05
_TICK_S = 0.5
_SCENARIOS = {"single-stream": "SingleStream", "multi-stream": "MultiStream", "server": "Server", "offline": "Offline"}


class Driver:
    def __init__(self, link: Link, start: Start) -> None:
        self._link, self._timeout_s = link, start.route.timeout_s
        self._tracker: RequestTracker | None = None
        self.sender: Sender
        if start.route.protocol == "in-process":
            from freshrank.loadgen.driver.in_process import ProcessorSender

            self.sender = ProcessorSender(start.route, Payloads(start.payloads), self._finish)
        elif start.processes > 1:
            self.sender = PoolSender(start.route, start.payloads, self._finish, start.processes)
        else:
            self.sender = NetworkSender(start.route, Payloads(start.payloads), self._finish)

    def warm(self, warm: Warm) -> Tally:
        room = threading.Semaphore(warm.window)
        rules = TrackingRules(self._timeout_s, timed=False)
        tracker = RequestTracker(rules, self.sender.send, lambda ended: room.release(len(ended)))

        def send() -> None:
            started, tally = time.monotonic(), tracker.tally
            while not tally.issued or time.monotonic() - started < warm.seconds:
                room.acquire()
                if warm.qps:
                    time.sleep(max(0, started + tally.issued / warm.qps - time.monotonic()))
                tracker.issue([(0, warm.indices[tally.issued % len(warm.indices)])])
            for _ in range(warm.window):
                room.acquire()

        return self._watch(tracker, send)

    def run(self, run: Run) -> Tally:
        bound_s = run.settings.get("server_target_latency_ns", float("inf")) / 1e9
        finite = run.each_once or run.scenario == "offline"
        rules = TrackingRules(self._timeout_s, run.window, bound_s, not run.each_once, finite, run.keep)
        tracker, indices = RequestTracker(rules, self.sender.send, _complete), run.indices

        def issue(queries: list[int], samples: list[int]) -> None:
            try:
                tracker.issue(zip(queries, map(indices.__getitem__, samples), strict=True))
            except BaseException:  # it must not unwind through LoadGen
                _die(*sys.exc_info())

        settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
        settings.scenario = getattr(loadgen.TestScenario, _SCENARIOS[run.scenario])
        settings.mode = loadgen.TestMode.AccuracyOnly if run.each_once else loadgen.TestMode.PerformanceOnly
        for name, value in run.settings.items():
            setattr(settings, name, value)
        run.logs.mkdir(parents=True, exist_ok=True)
        logs.log_output.outdir, logs.enable_trace = str(run.logs), False
        system = loadgen.ConstructFastSUT(issue, lambda: None)
        library = loadgen.ConstructQSL(len(indices), len(indices), lambda _: None, lambda _: None)
        # The empty name keeps LoadGen from reading an audit.config that happens to be in the working folder.
        tally = self._watch(tracker, lambda: loadgen.StartTestWithLogSettings(system, library, settings, logs, ""))
        loadgen.DestroyQSL(library)
        loadgen.DestroyFastSUT(system)
        return tally

    def _watch(self, tracker: RequestTracker, work: Callable[[], None]) -> Tally:
        self._tracker, worker = tracker, threading.Thread(target=work, name="issue", daemon=True)
        before, started = self.sender.cpu_seconds(), time.monotonic()
        worker.start()
        ticked = started
        while worker.is_alive():
            worker.join(_EXPIRE_S)
            tracker.expire()
            if not worker.is_alive() or (time.monotonic() - ticked >= _TICK_S and tracker.tally.issued):
                ticked = time.monotonic()
                self._link.send(tracker.tick())
        self._tracker = None
        used = [end - start for start, end in zip(before, self.sender.cpu_seconds(), strict=True)]
        if cores := [seconds / (time.monotonic() - started) for seconds in used]:
            tracker.tally.busy, tracker.tally.cores = max(cores), sum(cores)
        return tracker.tally

    def _finish(self, answers: Sequence[Answer]) -> None:
        if tracker := self._tracker:
            tracker.finish(answers)


def _complete(ended: list[tuple[int, bytes]]) -> None:
    loadgen.QuerySamplesComplete(
        [
            loadgen.QuerySampleResponse(query, np.frombuffer(reply, np.uint8).ctypes.data if reply else 0, len(reply))
            for query, reply in ended
        ]
    )


def _die(*error: Any) -> NoReturn:
    traceback.print_exception(*error[:3])
    os._exit(1)


def _main() -> None:
    sys.excepthook, threading.excepthook = _die, lambda failure: _die(*failure)
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    commands = listen(link := link_to_parent())  # exiting is the only way to stop LoadGen
    try:
        driver = Driver(link, commands.get())
    except FreshrankError as error:
        link.send(Failed(str(error)))
        os._exit(1)
    tune_for_serving()
    link.send(None)
    while True:
        command = commands.get()
        if isinstance(command, Warm):
            link.send(driver.warm(command))
        elif isinstance(command, Run):
            link.send(driver.run(command))
        else:
            link.send(getattr(driver.sender, "reading", lambda: None)())


if __name__ == "__main__":
    _main()
