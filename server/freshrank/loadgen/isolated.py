"""A whole benchmark in a process of its own, which ends when its parent does. Sweeps and the endpoint use it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import IO, Any

from msgspec.structs import replace

from freshrank.checkpoints.storage.scratch import scratch_folder
from freshrank.loadgen.driver.child import Link, link_to_parent, spawn
from freshrank.loadgen.driver.messages import Failed, Read
from freshrank.loadgen.report.result import BenchmarkError, CancelledError, Progress, Result
from freshrank.loadgen.report.stages import Reading
from freshrank.loadgen.spec import Spec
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
    with tempfile.TemporaryFile() as log, scratch_folder() as scratch:
        process, link = spawn("freshrank.loadgen.isolated", log)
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
            status = _end(process, link)
            raise BenchmarkError(f"the benchmark's process ended with status {status}. {_tail(log)}".strip()) from None
        finally:
            _end(process, link)


def _end(process: subprocess.Popen[bytes], link: Link) -> int:
    link.close()
    with suppress(subprocess.TimeoutExpired):
        return process.wait(_UNWIND_S + 1)
    process.kill()
    return process.wait()


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, 2) - _SHOWN_LOG_BYTES))
    return log.read().decode(errors="replace")


def _listen(link: Link, replies: SimpleQueue[Any], scratch: str) -> None:
    """When the parent goes, the benchmark gets a moment to unwind. Its own children watch their links likewise."""
    with suppress(EOFError, OSError):
        while True:
            replies.put(link.recv())
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_UNWIND_S)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _with_reference(job: Job) -> Spec:
    from freshrank.checkpoints.reading.repository import find_models
    from freshrank.checkpoints.storage.location import open_store

    if job.served_path is None:
        return job.spec
    store, name = open_store(job.served_path), job.spec.model or ""
    if store.local_path and store.local_path.is_file():
        return replace(job.spec, reference=str(store.local_path))
    if name not in (models := find_models(store)):
        raise NotFoundError(f"the files of model {quote(name)} have gone, and requests are made from them")
    return replace(job.spec, reference=str(models[name]))


def _main() -> None:
    link, replies = link_to_parent(), SimpleQueue[Any]()
    job, scratch, has_counters = link.recv()
    os.environ.update({"ORT_DISABLE_TELEMETRY": "1", **job.environment})
    tempfile.tempdir = scratch
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def counters() -> Any:
        link.send(Read())
        return replies.get()

    try:
        threading.Thread(target=_listen, args=(link, replies, scratch), name="parent", daemon=True).start()
        from freshrank.loadgen.benchmark import run_benchmark

        link.send(run_benchmark(_with_reference(job), progress=link.send, counters=counters if has_counters else None))
    except FreshrankError as error:
        link.send(Failed(str(error)))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main()
