"""Several sending processes behind one LoadGen, for rates that one Python process cannot reach."""

import os
import selectors
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from freshrank.loadgen.driver.answers import Answer, Done, Outgoing
from freshrank.loadgen.driver.senders import NetworkSender
from freshrank.loadgen.requests.payloads import Payloads, Route
from freshrank.runtime.child import Child, link_to_parent
from freshrank.runtime.interpreter import tune_for_serving

_LEAST_SHARE = 8  # a message to another process costs as much as sending several requests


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
        shares = min(len(self._links), -(-len(outgoing) // _LEAST_SHARE))
        with self._lock:
            for first in range(shares):
                self._turn += 1
                self._links[self._turn % len(self._links)].send(outgoing[first::shares])

    def cpu_seconds(self) -> list[float]:
        return [_cpu_seconds(pid) for pid in (os.getpid(), *(worker.pid for worker in self._workers))]

    def _receive(self) -> None:
        selector = selectors.DefaultSelector()
        for link in self._links:
            selector.register(link, selectors.EVENT_READ, link)
        while True:
            self._done([Answer._make(answer) for key, _ in selector.select() for answer in key.data.recv()])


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
