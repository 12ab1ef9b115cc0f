"""What every server under test has in common, and Freshrank as one of them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import freshrank
from benchmarks import harness
from freshrank.runtime.launch import launch

Settings = Mapping[str, int | str]
HOSTED = Path(__file__).parent / "hosted"


@dataclass(frozen=True)
class Running:
    address: str  # of gRPC
    pid: int | None
    ready_s: float | None  # None for a server that somebody else started
    about: str  # versions, and the backend that ran


@dataclass(frozen=True)
class Server:
    start: Callable[[Path, Settings], AbstractContextManager[Running]]  # given the model's folder
    choices: Callable[[str], Sequence[Settings]]  # for a workload, the likeliest first


def export(folder: Path) -> Path:
    return folder / "1" / "model.onnx"


@contextmanager
def _start(folder: Path, settings: Settings) -> Iterator[Running]:
    """The plan cache begins empty, so the first start of each precision is a cold one."""
    flags = "--device=cpu", "--drain-delay-s=0", f"--cache-dir={folder.parent / 'cache'}"
    started = time.monotonic()
    with launch(folder, *flags, overrides=[f"{name}={value}" for name, value in settings.items()]) as server:
        ready_s = time.monotonic() - started
        harness.await_loader_exit(server.pid)
        yield Running(server.grpc, server.pid, ready_s, f"Freshrank {freshrank.__version__}, at its defaults")


FRESHRANK = Server(_start, lambda _: [{"precision": "fp32"}])
FRESHRANK_INT8 = Server(_start, lambda _: [{"precision": "int8"}])
