"""Serves a lone `.onnx` file as version 1."""

import time
from collections.abc import Hashable
from pathlib import Path

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.reading.repository import Base, export_id
from freshrank.processor.following.refusals import FIRST_RETRY_S, LAST_RETRY_S, Fault
from freshrank.processor.loading.builder import Builder
from freshrank.processor.loading.loader import file_stamp
from freshrank.processor.model import Model
from freshrank.processor.versions import Retained, Versions
from session_group.errors import FreshrankError, UnavailableError
from session_group.graph.export import read_export
from session_group.machine import pin_thread


def lone_base(path: Path) -> Base:
    export = read_export(path)
    return Base(export, export_id(export), time.time(), {})


class FileFollower:
    """Until the file has loaded, it is tried again when it or a file of like name changes, and at growing intervals."""

    def __init__(self, model: Model, path: Path, builder: Builder) -> None:
        self._model, self._path, self._builder = model, path, builder
        self._tried: Hashable = ()
        self._retry_at = 0.0
        self._delay_s: float = FIRST_RETRY_S

    def poll(self) -> None:
        if self._model.serving or ((stamp := self._stamp()) == self._tried and time.monotonic() < self._retry_at):
            return
        self._tried = stamp
        try:
            setup = self._builder.read_setup(None, None)
            pin_thread(setup.settings.update_cpus)
            before, base = file_stamp(self._path), lone_base(self._path)
            group = self._builder.build(self._model.name, 1, base, setup)
            if file_stamp(self._path) != before:
                raise CheckpointError(f"{self._path} changed while it was read")
            group.start()
        except UnavailableError:
            raise
        except FreshrankError as error:
            self._model.refuse(*Fault.of(1, error))
        else:
            self._model.switch(Versions([Retained(group.newest, group, base.content_id, base.time)]), setup.settings)
        finally:
            self._retry_at, self._delay_s = time.monotonic() + self._delay_s, min(2 * self._delay_s, LAST_RETRY_S)
        self._model.report("")

    def _stamp(self) -> Hashable:
        try:
            paths = [path for path in self._path.parent.iterdir() if path.name.startswith(self._path.stem)]
        except OSError:
            paths = [self._path]
        return frozenset(map(file_stamp, paths))
