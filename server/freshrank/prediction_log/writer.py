"""One model's queue of rows, and the thread that makes files of them."""

import contextlib
import logging
import threading
import time
from collections import deque
from datetime import UTC, datetime
from typing import Any

from freshrank.checkpoints.storage.store import Store
from freshrank.prediction_log.open_file import OpenFile
from freshrank.prediction_log.rows import LogSetup, Row
from freshrank.prediction_log.tables import Table, tables_of
from freshrank.service.status import LogStatus
from session_group.tensors import quote

MAX_QUEUED_BYTES = 128 * 2**20
MAX_FILE_BYTES = 64 * 2**20  # before compression
_CHUNK_BYTES = 8 * 2**20  # converted at once, into one row group
_HOUR_S = 3600

_log = logging.getLogger(__name__)


class Writer:
    """One thread calls `add`, which never waits and never raises. Each counter is written by one thread alone."""

    def __init__(self, model: str, interval_s: float) -> None:
        self.interval_s = interval_s
        self._model = model
        self._queue: deque[Row] = deque()
        self._files: dict[tuple[str, datetime, Any], OpenFile] = {}  # by store, hour and schema
        self._added_rows = self._added_bytes = self._taken_bytes = 0
        self._written_rows = self._written_files = 0
        self._dropped = {"queue_full": 0, "store": 0, "encoding": 0}
        self._problem, self._reported_full = "", 0
        self._wake, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name=f"prediction-log-{model}", daemon=True)
        self._thread.start()

    def add(self, rows: list[Row]) -> None:
        self._added_rows += len(rows)
        for row in rows:
            if self._added_bytes - self._taken_bytes + row.size > MAX_QUEUED_BYTES:
                self._dropped["queue_full"] += 1
            else:
                self._added_bytes += row.size
                self._queue.append(row)
        if self._added_bytes - self._taken_bytes >= _CHUNK_BYTES and not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        """Begins to write what is left. The thread ends after that."""
        self._closing = True
        self._wake.set()

    def join(self, timeout_s: float) -> None:
        self._thread.join(max(0, timeout_s))
        if lost := self.status("").pending_rows:
            _log.error("model %s: %d rows of the prediction log were not written in time", quote(self._model), lost)

    def status(self, location: str) -> LogStatus:
        written, dropped = self._written_rows, dict(self._dropped)
        pending = self._added_rows - written - sum(dropped.values())
        return LogStatus(location, written, self._written_files, pending, dropped, self._problem)

    def _run(self) -> None:
        flushed, closing = time.monotonic(), False
        while not closing:
            self._wake.wait(flushed + self.interval_s - time.monotonic())
            self._wake.clear()
            closing, added = self._closing, self._added_bytes  # rows that come later cannot put the flush off
            due = closing or time.monotonic() >= flushed + self.interval_s
            while added - self._taken_bytes >= (1 if due else _CHUNK_BYTES):
                self._write_chunk()
                self._publish(MAX_FILE_BYTES)
            if due:
                flushed = time.monotonic()
                self._publish(0)
                self._report_full_queue()

    def _write_chunk(self) -> None:
        groups: dict[tuple[LogSetup, int], list[Row]] = {}
        size = 0
        while self._queue and size < _CHUNK_BYTES:
            row = self._queue.popleft()
            groups.setdefault((row.setup, int(row.time // _HOUR_S)), []).append(row)
            size += row.size
        for (setup, hour), rows in groups.items():
            try:
                tables = tables_of(self._model, setup, rows)
            except Exception as error:  # the thread must outlive any rows
                self._drop(len(rows), "encoding", error)
                continue
            for table in tables:
                self._append(setup.store, datetime.fromtimestamp(hour * _HOUR_S, UTC), table)
        self._taken_bytes += size

    def _append(self, store: Store, hour: datetime, table: Table) -> None:
        file = self._files.pop(key := (str(store), hour, table.schema), None)
        try:
            file = file or OpenFile(store, hour, table.schema)
            file.add(table)
        except Exception as error:
            if file:
                file.close()
            self._drop(table.num_rows + (file.rows if file else 0), "store", error)
        else:
            self._files[key] = file

    def _publish(self, least_bytes: int) -> None:
        for key in [key for key, file in self._files.items() if file.size >= least_bytes]:
            file = self._files.pop(key)
            try:
                with contextlib.closing(file):
                    file.publish()
            except Exception as error:
                self._drop(file.rows, "store", error)
            else:
                self._problem = ""
                self._written_rows, self._written_files = self._written_rows + file.rows, self._written_files + 1

    def _drop(self, rows: int, cause: str, error: Exception) -> None:
        self._problem = (str(error) or repr(error)).encode(errors="replace").decode()
        self._dropped[cause] += rows
        _log.error("model %s: %d rows of the prediction log are dropped: %s", quote(self._model), rows, self._problem)

    def _report_full_queue(self) -> None:
        if rows := self._dropped["queue_full"] - self._reported_full:
            self._reported_full += rows
            _log.error(
                "model %s: %d rows of the prediction log are dropped: over %d bytes were waiting to be written; "
                "check the store, or lower prediction_log_sample",
                quote(self._model),
                rows,
                MAX_QUEUED_BYTES,
            )
