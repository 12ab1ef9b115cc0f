"""What the benchmarks share: arguments, the report, models to serve, and what a server's processes use."""

import argparse
import json
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from freshrank.loadgen import workloads
from freshrank.loadgen.spec import DEFAULT_ROWS
from session_group.backends import runtime
from session_group.machine import usable_cores
from session_group.tensors import Array

Arrays = dict[str, Array]


_LOADER = "freshrank.processor.loading.loader_process"


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("--json", action="store_true", help="print the results as JSON")
    return arguments


def hardware() -> str:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    name = names[0].partition(":")[2].strip() if names else platform.machine()
    return f"{name}, {usable_cores()} cores, Python {platform.python_version()}, ONNX Runtime {runtime.VERSION}"


def report(rows: Sequence[Mapping[str, Any]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"hardware": hardware(), "results": rows}, indent=1))
        return
    print(hardware(), _table(rows), sep="\n")


def report_tables(tables: Mapping[str, Sequence[Mapping[str, Any]]], as_json: bool) -> None:
    """For results of several kinds, each with its own columns."""
    if as_json:
        print(json.dumps({"hardware": hardware(), "results": tables}, indent=1))
        return
    print(hardware(), *(f"{name}\n{_table(rows)}" for name, rows in tables.items()), sep="\n\n")


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([_shown(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _shown(value: Any) -> str:
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{_shown(float(min(values)))} to {_shown(float(max(values)))}"


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="freshrank-benchmark-") as name:
        yield Path(name)


def write_workload(name: str, root: Path, rows: int = DEFAULT_ROWS) -> Path:
    """A model's folder with the workload as version 1."""
    workloads.write_model(name, root / name / "1" / "model.onnx", rows)
    (root / name / "config.yaml").write_text("shared_inputs: user_*\n")
    return root / name


def make_requests(name: str, count: int, seed: int = 0, **options: Any) -> list[Arrays]:
    random = np.random.default_rng(seed)
    return [workloads.make_request(name, random, **options) for _ in range(count)]


def write_warmup(folder: Path, requests: Sequence[Arrays]) -> None:
    arrays: dict[str, Any] = {f"{n}/{name}": a for n, request in enumerate(requests) for name, a in request.items()}
    np.savez(folder / "warmup.npz", **arrays)


def bare_session(path: Path) -> Any:
    """ONNX Runtime on the original graph, with one thread and everything else at its defaults."""
    import onnxruntime  # after the engine, which turns its telemetry off

    return onnxruntime.InferenceSession(path, runtime.session_options(), providers=[runtime.CPU])


def cpu_per_call(work: Callable[[int], object], seconds: float) -> float:
    """The CPU time of this process for each call. `work` is told the call's number."""
    count, started, ends = 0, time.process_time(), time.monotonic() + seconds
    while time.monotonic() < ends:
        work(count)
        count += 1
    return (time.process_time() - started) / count


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Of a process and all below it, user and system."""
    total = 0.0
    for process in _family(pid):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def memory_bytes(pid: int, field: str = "Pss") -> int:
    """Of a process and all below it. `Pss` counts a shared page once; `Pss_Anon` leaves out mapped files."""
    total = 0
    for process in _family(pid):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))
    return total


def await_loader_exit(pid: int, timeout_s: float = 30) -> None:
    """The loader outlives the last load by a moment, and would be counted with the server."""
    deadline = time.monotonic() + timeout_s
    with suppress(psutil.Error):
        while any(_LOADER in one.cmdline() for one in _family(pid)) and time.monotonic() < deadline:
            time.sleep(0.1)


def median(values: Sequence[float]) -> float:
    return float(statistics.median(values))
