"""Several sending processes behind one LoadGen, for rates that one Python process cannot reach."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from freshrank.loadgen.driver.senders import Answer, Done, NetworkSender, Outgoing
from freshrank.loadgen.requests.payloads import Payloads, Route
from freshrank.runtime.child import Child, link_to_parent
from freshrank.runtime.interpreter import tune_for_serving


class PoolSender:
    def __init__(self, route: Route, payloads: Path, done: Done, processes: int) -> None:
        self._done, self._lock, self._turn = done, threading.Lock(), 0
        self._workers = [Child(__name__) for _ in range(processes)]
        self._links = [worker.link for worker in self._workers]
        for link in self._links:
            link.send((route, payloads))
        for link in self._links:
            link.recv()
        threading.Thread(target=self._receive, name="answers", daemon=True).start()

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        count = len(self._workers)
        with self._lock:
            for first in range(min(count, len(outgoing))):
                self._turn += 1
                self._links[self._turn % count].send(outgoing[first::count])

    def cpu_seconds(self) -> list[float]:
        return [_cpu_seconds(pid) for pid in (os.getpid(), *(worker.pid for worker in self._workers))]

    def _receive(self) -> None:
        while True:
            ready: list[Any] = wait(self._links)
            self._done([Answer(*answer) for link in ready for answer in link.recv()])


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _work() -> None:
    link = link_to_parent()
    with suppress(EOFError, OSError):
        route, payloads = link.recv()
        sender = NetworkSender(route, Payloads(payloads), lambda answers: link.send([tuple(one) for one in answers]))
        tune_for_serving()
        link.send(None)
        while True:
            sender.send(link.recv())
    os._exit(0)


if __name__ == "__main__":
    _work()
