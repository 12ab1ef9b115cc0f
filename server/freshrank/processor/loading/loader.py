"""Plans exports in a process of its own, since parsing and rewriting hold the GIL, and caches the plans."""

import logging
import os
import sys
import threading
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from freshrank.processor.loading.plan_cache import PlanCache
from freshrank.runtime.child import ONE_BLAS_THREAD, Child
from session_group.errors import FreshrankError, ModelError, UnavailableError
from session_group.graph.export import Export
from session_group.plan import Brief, Plan
from session_group.stored import Fetched

_log = logging.getLogger(__name__)
_IDLE_S = 2
_JOB_TIMEOUT_S = 600


class Loader:
    """Any thread may call it; jobs take turns. The process starts with the first job and exits when idle."""

    def __init__(self, cache_dir: Path | None) -> None:
        self._cache = PlanCache(cache_dir)
        self._turn = threading.Lock()
        self._process: Child | None = None
        self._idle: threading.Timer | None = None
        self._closed = False

    def plan(self, export: Export, content_id: str, brief: Brief) -> Plan:
        if plan := self._cache.get(content_id, brief):
            return plan
        files, path = export.files, export.files[0] if export.files else "the model"
        stamps = list(map(file_stamp, files))
        # A loader may be killed from outside; if it dies twice, a generated request is the likely cause.
        for attempt in (brief, brief, msgspec.structs.replace(brief, generate=False)):
            if plan := self._ask(export, attempt):
                if attempt is brief and list(map(file_stamp, files)) == stamps:
                    self._cache.put(content_id, brief, plan)
                return plan
            if self._closed:
                raise UnavailableError("the server is shutting down")
            _log.warning("the loader died while planning %s", path)
        raise ModelError(f"the loader died three times while planning {path}; it may be out of memory")

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()
        self._stop()

    def _ask(self, export: Export, brief: Brief) -> Plan | None:
        """None if the process died or took too long."""
        with self._turn:
            if self._closed:
                return None
            if self._idle:
                self._idle.cancel()
            if self._process is None or self._process.poll() is not None:
                self._end_process()
                self._process = _start()
            try:
                self._process.link.send((_portable(export), msgspec.msgpack.encode(brief)))
                while isinstance(answer := self._process.receive(_JOB_TIMEOUT_S), tuple):
                    table = export.tensors[answer[0]]  # it asks for rows of a remote table
                    self._process.link.send(table.take(answer[1]))
            except OSError:
                self._end_process()
                return None
            except FreshrankError:
                self._end_process()
                raise
            self._idle = threading.Timer(_IDLE_S, self._stop)
            self._idle.daemon = True
            self._idle.start()
        if isinstance(answer, FreshrankError):
            raise answer
        return msgspec.msgpack.decode(answer, type=Plan)

    def _stop(self) -> None:
        with self._turn:
            if self._idle and (self._closed or self._idle is threading.current_thread()):
                self._idle.cancel()
                self._end_process()

    def _end_process(self) -> None:
        if process := self._process:
            self._process = None
            process.stop()


def _portable(export: Export) -> Path | Export:
    """Its file, or if it has none, itself without the means to read remote tables."""
    if export.files:
        return export.files[0].absolute()
    tensors = {
        name: replace(one, get=np.asarray) if isinstance(one, Fetched) else one for name, one in export.tensors.items()
    }
    return replace(export, tensors=tensors)


def file_stamp(path: Path) -> Hashable:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _start() -> Child:
    search_path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # an embedding program may have changed it
    return Child("freshrank.processor.loading.loader_process", env=os.environ | ONE_BLAS_THREAD | search_path)
