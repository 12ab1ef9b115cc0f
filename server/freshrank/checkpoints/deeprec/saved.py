"""What DeepRec saves: full checkpoints in a folder, and incremental ones in a hidden folder inside it.

An incremental checkpoint holds every row that was trained since the last full one, and all dense weights. So the model
at its step is that full checkpoint with only this one laid over it.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from session_group.delta import nearest
from session_group.errors import FreshrankError, ModelError, SettingsError
from session_group.tensors import Array, quote

INCREMENTAL_FOLDER = ".incremental_checkpoint"
_FILE = re.compile(r"(.+-([0-9]{1,18}))\.(?:index|data-[0-9]+-of-[0-9]+)")
_PART = re.compile(r"/part_[0-9]+(?=/|$)")
_COUNTER = re.compile(r"(.*/)?(global_step|beta[12]_power)(_[0-9]+)?")  # they change at every step, and no score does


class NotReadyError(FreshrankError):
    """A file is missing or half-written. The same call may succeed later."""


@dataclass(frozen=True)
class Checkpoint:
    prefix: Path  # the name of its files, without their endings
    step: int
    incremental: bool
    content_id: str  # a hash of its step and its index, which has each tensor's checksum; empty until that is there

    @property
    def export(self) -> Path:
        return Path(f"{self.prefix}.onnx")


class Tensors(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> Array: ...


Opener = Callable[[Path], Tensors]


def find_checkpoints(folder: Path) -> list[Checkpoint]:
    """The newest full checkpoint, and then the incremental ones that follow it, in order."""
    if not (fulls := _prefixes(folder)):
        raise NotReadyError(f"{folder} holds no full checkpoint, such as model.ckpt-100.index")
    step, prefix = fulls[-1]
    later = [each for each in _prefixes(folder / INCREMENTAL_FOLDER) if each[0] > step]
    return [_checkpoint(step, prefix, False), *(_checkpoint(*each, True) for each in later)]


class Variables:
    """The contents of one checkpoint."""

    def __init__(self, checkpoint: Checkpoint, opener: Opener) -> None:
        if not checkpoint.content_id:
            raise NotReadyError(f"{checkpoint.prefix}.index is not there yet")
        self._checkpoint, self._tensors = checkpoint, opener(checkpoint.prefix)
        self._infix = "-sparse_incr_" if checkpoint.incremental else "-"
        # An ordinary variable may be saved by rows too, but then it has no offsets.
        mark = "-incr_partition_offset" if checkpoint.incremental else "-keys"
        self._parts = sorted(name.removesuffix(mark) for name in self._tensors.names if name.endswith(mark))

    def keys(self, variable: str) -> Array:
        parts = [self._tensors.read(f"{part}{self._infix}keys") for part in self._parts_of(variable)]
        return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)

    def rows(self, variable: str, row_shape: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
        """The keys and values of each of its partitions."""
        for part in self._parts_of(variable):
            keys, values = (self._tensors.read(f"{part}{self._infix}{kind}") for kind in ("keys", "values"))
            if not len(keys):
                continue
            if values.dtype.kind != "f" or values.shape != (len(keys), *row_shape):
                raise ModelError(
                    f"{self._checkpoint.prefix}: {quote(part)} holds {values.dtype} {list(values.shape)}, and its "
                    f"table in the export needs floats of shape {[len(keys), *row_shape]}"
                )
            yield keys.astype(np.int64), values

    def dense_id(self) -> str:
        """A hash of everything that is not an embedding variable."""
        parts = set(self._parts)
        names = [name for name in self._tensors.names if name.rpartition("-")[0] not in parts]
        return hash_arrays((name, self._tensors.read(name)) for name in sorted(names) if not _COUNTER.fullmatch(name))

    def _parts_of(self, variable: str) -> list[str]:
        parts = [part for part in self._parts if _PART.sub("", part) == variable]
        if not parts and not self._checkpoint.incremental:  # which leaves out a variable that is not trained
            hint = nearest(variable, dict.fromkeys(_PART.sub("", part) for part in self._parts))
            raise SettingsError(f"{self._checkpoint.prefix} has no embedding variable {quote(variable)}; {hint}")
        for part in parts:
            if Path(f"{self._checkpoint.prefix}-{part.replace('/', '_')}-ssd_record.index").exists():
                raise ModelError(
                    f"{self._checkpoint.prefix} keeps some rows of {quote(variable)} in SSD files, which cannot be "
                    "read; save it from a trainer that holds the variable in memory"
                )
        return parts


def hash_arrays(arrays: Iterable[tuple[str, Array]]) -> str:
    digest = xxhash.xxh3_128()
    for name, array in arrays:
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.hexdigest()


class TensorFlowTensors:
    """TensorFlow verifies each tensor's checksum as it reads."""

    def __init__(self, prefix: Path) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        try:
            import tensorflow as tf
        except ImportError as error:
            raise SettingsError(
                f'DeepRec\'s checkpoints are read with TensorFlow ({error}); run pip install ".[deeprec]" in '
                "Freshrank's folder"
            ) from error
        self._prefix, self._errors = prefix, (tf.errors.OpError, IndexError, RuntimeError, ValueError)
        with self._reading():
            self._reader = tf.train.load_checkpoint(str(prefix))
            self.names: Collection[str] = list(self._reader.get_variable_to_shape_map())

    def read(self, name: str) -> Array:
        with self._reading():
            return np.asarray(self._reader.get_tensor(name))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise NotReadyError(f"{self._prefix} is half-written or damaged: {error}") from error


def _prefixes(folder: Path) -> list[tuple[int, Path]]:
    matches = (_FILE.fullmatch(path.name) for path in folder.glob("*"))
    return sorted({(int(match[2]), folder / match[1]) for match in matches if match})


def _checkpoint(step: int, prefix: Path, incremental: bool) -> Checkpoint:
    try:
        content_id = xxhash.xxh3_128_hexdigest(Path(f"{prefix}.index").read_bytes(), seed=step)
    except FileNotFoundError:
        content_id = ""
    return Checkpoint(prefix, step, incremental, content_id)
