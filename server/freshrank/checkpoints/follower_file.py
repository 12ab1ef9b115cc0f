"""Serves a lone `.onnx` file as version 1."""

import time
from collections.abc import Hashable
from pathlib import Path

from freshrank.builder import Builder
from freshrank.checkpoints.refusals import cause_of
from freshrank.checkpoints.repository import Base, export_id
from freshrank.model import Model
from session_group.errors import FreshrankError, UnavailableError
from session_group.machine import pin_thread


def lone_base(path: Path) -> Base:
    return Base(path, export_id(path), time.time(), {})


class FileFollower:
    """Until the file has loaded, it is tried again whenever it or a neighbour changes."""

    def __init__(self, model: Model, path: Path, builder: Builder) -> None:
        self._model, self._path, self._builder = model, path, builder
        self._tried: Hashable = ()

    def poll(self) -> None:
        if self._model.serving or (stamp := self._stamp()) == self._tried:
            return
        self._tried = stamp
        try:
            setup = self._builder.read_setup(None, None)
            pin_thread(setup.settings.update_cpus)
            base = lone_base(self._path)
            group = self._builder.build(self._model.name, 1, base, setup)
            group.start()
        except UnavailableError:
            raise
        except FreshrankError as error:
            self._model.refuse(1, cause_of(error), str(error))
        else:
            self._model.serve({1: group}, base.time)

    def _stamp(self) -> Hashable:
        try:
            stats = [path.stat() for path in self._path.parent.iterdir() if path.name.startswith(self._path.stem)]
        except OSError:
            return None
        return frozenset((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)
