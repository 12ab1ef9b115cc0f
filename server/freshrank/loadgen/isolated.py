"""A whole benchmark in a process of its own, which ends when its parent does. Sweeps and the endpoint use it."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.loadgen.driver.messages import Failed, Read
from freshrank.loadgen.report.result import BenchmarkError, CancelledError, Progress, Reading, Result
from freshrank.loadgen.spec import Spec
from freshrank.runtime.child import Child, link_to_parent, listen
from session_group.errors import FreshrankError, NotFoundError
from session_group.tensors import quote

_POLL_S = 0.1
_UNWIND_S = 5
_SHOWN_LOG_BYTES = 2000


class OutOfTimeError(BenchmarkError):
    """The benchmark was stopped at its limit."""


@dataclass(frozen=True)
class Job:
    spec: Spec
    served_path: str | None = None  # what the running server was started on, where `spec.model` is to be found
    environment: Mapping[str, str] = field(default_factory=dict)


def run_isolated(
    job: Job,
    limit_s: float,
    progress: Callable[[Progress], None],
    cancel: threading.Event | None = None,
    counters: Callable[[], Reading | None] | None = None,
) -> Result:
    """Blocks as `run_benchmark` does, and returns only once the child has ended."""
    deadline = time.monotonic() + limit_s
    with scratch_folder() as scratch, Child(__name__, keep_log=True, grace_s=_UNWIND_S + 1) as child:
        link = child.link
        try:
            link.send((job, str(scratch), counters is not None))
            while not (cancel and cancel.is_set()):
                if time.monotonic() > deadline:
                    raise OutOfTimeError(f"the benchmark was stopped at its limit of {limit_s:.0f} s")
                message = link.recv() if link.poll(_POLL_S) else None
                if isinstance(message, Result):
                    return message
                if isinstance(message, Failed):
                    raise BenchmarkError(message.reason)
                if isinstance(message, Progress):
                    progress(message)
                elif isinstance(message, Read) and counters:
                    link.send(counters())
            raise CancelledError("the benchmark was cancelled")
        except (EOFError, ConnectionError):
            ending = f"ended with status {child.stop()}. {child.log(_SHOWN_LOG_BYTES)}"
            raise BenchmarkError(f"the benchmark's process {ending}".strip()) from None


def _exit_with_parent(scratch: str) -> None:
    """Gives the benchmark a moment to clean up. Its own children watch their links in the same way."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_UNWIND_S)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _with_reference(job: Job) -> Spec:
    from freshrank.checkpoints.reading.repository import find_models
    from freshrank.checkpoints.storage.location import open_store
    from freshrank.processor.routing.opening import open_route

    if job.served_path is None:
        return job.spec
    store, name = open_store(job.served_path), job.spec.model or ""
    if store.local_path and store.local_path.is_file():
        return replace(job.spec, reference=str(store.local_path))
    if name not in (models := find_models(store)) and open_route(job.served_path, name):
        return replace(job.spec, reference=str(store.child(name)))
    if name not in models:
        raise NotFoundError(f"the files of model {quote(name)} have gone, and requests are made from them")
    return replace(job.spec, reference=str(models[name]))


def _main() -> None:
    link = link_to_parent()
    job, scratch, has_counters = link.recv()
    os.environ.update({"ORT_DISABLE_TELEMETRY": "1", **job.environment})
    tempfile.tempdir = scratch
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def counters() -> Any:
        link.send(Read())
        return replies.get()

    try:
        replies = listen(link, lambda: _exit_with_parent(scratch))
        from freshrank.loadgen.benchmark import run_benchmark

        link.send(run_benchmark(_with_reference(job), progress=link.send, counters=counters if has_counters else None))
    except FreshrankError as error:
        link.send(Failed(str(error)))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main()
