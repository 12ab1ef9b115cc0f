"""A sweep's output folder. Each file appears whole or not at all, so a sweep may be stopped at any moment."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from freshrank.loadgen.sweep.records import Record
from session_group.errors import SettingsError
from session_group.tensors import quote

CONFIG = "config.yaml"
REPORTS = ("sweep.json", "sweep.csv", "report.html")
_LOCK = ".sweep"
_CONFIG_COPY = ".config-as-written"  # tells our own file from one that the user wrote or edited


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self, key: str) -> Record | None:
        """None also if the file is damaged, so that the point is measured again."""
        try:
            return msgspec.json.decode((self.path / "points" / f"{key}.json").read_bytes(), type=Record)
        except (OSError, ValueError, SettingsError):
            return None

    def save(self, key: str, record: Record) -> None:
        self.write(f"points/{key}.json", msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def write(self, name: str, data: bytes) -> None:
        path = self.path / name
        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)
        except OSError as error:
            raise SettingsError(f"cannot write {quote(str(path))}: {error.strerror}") from None

    def check_config(self) -> None:
        config, copy = self.path / CONFIG, self.path / _CONFIG_COPY
        ours = config.is_file() and copy.is_file() and config.read_bytes() == copy.read_bytes()
        if (config.exists() or config.is_symlink()) and not ours:
            raise SettingsError(f"{quote(str(config))} is not as a sweep left it; move it, or choose another --out")

    def write_config(self, text: str) -> Path:
        self.check_config()
        self.write(CONFIG, text.encode())
        self.write(_CONFIG_COPY, text.encode())
        return self.path / CONFIG


@contextmanager
def claim_folder(path: Path, model_folder: Path | None) -> Iterator[SweepFolder]:
    if model_folder and path.resolve().is_relative_to(model_folder.resolve()):
        raise SettingsError(f"--out {quote(str(path))} is in the model's own folder; choose one outside it")
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not (path / _LOCK).exists() and (taken := [name for name in REPORTS if (path / name).exists()]):
                raise SettingsError(f"--out {quote(str(path))} holds a {taken[0]} that no sweep wrote; choose another")
            fcntl.flock(stack.enter_context((path / _LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"another sweep is writing to {quote(str(path))}; choose another --out") from None
        except OSError as error:
            raise SettingsError(f"--out {quote(str(path))} cannot be written: {error.strerror}") from None
        yield SweepFolder(path)
