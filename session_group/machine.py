"""What this process may use: cores by affinity mask and cgroup quota, and memory by cgroup limit."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_ROOT = Path("/")
_CLOSE_ON_EXEC = 1


def allowed_cpus() -> tuple[int, ...]:
    """Those of the main thread, which is never pinned."""
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(os.getpid())))
    return tuple(range(os.cpu_count() or 1))


def usable_cores(root: Path = _ROOT) -> int:
    """Whole cores that can be kept busy without being throttled; at least one."""
    quotas = [float(len(allowed_cpus()))]
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return max(1, math.floor(min(quotas)))


def free_memory_bytes(root: Path = _ROOT) -> int:
    """Memory that can be had without swapping or an out-of-memory kill. The page cache counts as free."""
    free = [_counters(root / "proc/meminfo").get("MemAvailable:", 2**52) * 1024]
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _counters(folder / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            free.append(int(limit[0]) - int(used[0]) + cache)
    return max(0, min(free))


def pin_thread(cpus: tuple[int, ...]) -> None:
    """Pins the calling thread, and the threads that it starts later. No CPUs undoes an inherited pinning."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus or allowed_cpus())


def return_free_memory() -> None:
    """glibc keeps what a large model's many small allocations have freed, unless it is asked."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and those above it, for cgroup v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words, words[1:], strict=False) if value.isdigit()}  # noqa: RUF007


def memory_file() -> BinaryIO:
    """A file that is never on a disk. Some builds of Python, such as conda's, lack `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"freshrank", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")
