"""Temporary folders for whole models. Each is locked while in use, so one that a killed process left can be told."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "freshrank-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as name, ExitStack() as stack:
        with suppress(OSError):  # where nothing can be locked, nothing is swept either
            stack.enter_context(_locked(Path(name), wait=True))
        yield Path(name)


def sweep_scratch() -> None:
    """An empty folder stays, since its maker may be about to lock it."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder, wait=False):
            if folder.lstat().st_uid == os.getuid() and any(folder.iterdir()):
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":
        raise OSError("folders cannot be locked")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
