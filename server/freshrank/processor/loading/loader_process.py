"""The loader process: jobs on standard input, answers on standard output. It exits when its input closes."""

import os
import queue
import struct
import threading
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from session_group.errors import FreshrankError, SettingsError
from session_group.plan import Brief, Plan

_LENGTH = struct.Struct("<Q")
_NICENESS = 5  # requests come first
_T = TypeVar("_T")


class Job(msgspec.Struct):
    path: str
    brief: Brief


class Answer(msgspec.Struct):
    plan: Plan | None = None
    error: str = ""
    blames_settings: bool = False


def send(pipe: IO[bytes], message: Job | Answer) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.writelines((_LENGTH.pack(len(data)), data))
    pipe.flush()


def receive(pipe: IO[bytes], kind: type[_T]) -> _T | None:
    """None if the other end has gone."""
    if len(head := pipe.read(_LENGTH.size)) < _LENGTH.size:
        return None
    data = pipe.read(size := _LENGTH.unpack(head)[0])
    return msgspec.msgpack.decode(data, type=kind) if len(data) == size else None


def _read_jobs(jobs: "queue.SimpleQueue[Job]") -> None:
    with os.fdopen(0, "rb") as pipe:
        while job := receive(pipe, Job):
            jobs.put(job)
    os._exit(0)  # also in the middle of a job


def _main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the answers
    os.nice(_NICENESS)
    jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    from session_group.planning.planner import make_plan

    while True:
        job = jobs.get()
        try:
            answer = Answer(make_plan(Path(job.path), job.brief))
        except FreshrankError as error:
            answer = Answer(None, str(error), isinstance(error, SettingsError))
        except Exception as error:
            answer = Answer(None, f"{job.path} could not be planned: {error!r}")
        send(answers, answer)


if __name__ == "__main__":
    _main()
