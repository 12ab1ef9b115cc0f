"""Decides how many sessions a group has, where each one runs, and how large a batch suits them."""

from collections.abc import Collection
from typing import NamedTuple

from session_group.errors import SettingsError
from session_group.options import GroupOptions

_CACHE_BYTES = 2**23  # for each thread
_FEWEST_ROWS = 64  # below this, the fixed cost of each operator outweighs the gain


class Placement(NamedTuple):
    threads: int
    cpus: tuple[int, ...]  # empty if not pinned
    gpu: int | None


def place_sessions(options: GroupOptions, allowed_cpus: Collection[int]) -> tuple[Placement, ...]:
    """By default one session for each cpuset, else for each GPU, else for each core. Lists are dealt out in turn."""
    cpusets = options.cpusets
    for cpus in cpusets:
        check_cpus("cpusets", cpus, allowed_cpus)
    gpus = (options.gpus or (0,)) if options.backend != "cpu" else ()
    count = options.sessions or max(len(cpusets), len(gpus)) or max(1, options.cores // (options.threads or 1))
    if count < max(len(cpusets), len(gpus)):
        listed = f"{len(cpusets)} cpusets" if count < len(cpusets) else f"{len(gpus)} gpus"
        raise SettingsError(f"setting sessions: {count} is too few to use {listed}")
    placements = []
    for number in range(count):
        cpus = cpusets[number % len(cpusets)] if cpusets else ()
        neighbours = len(range(number % len(cpusets), count, len(cpusets))) if cpusets else 1
        threads = 1 if gpus else options.threads or max(1, min(len(cpus) // neighbours, options.cores))
        placements.append(Placement(threads, cpus, gpus[number % len(gpus)] if gpus else None))
    return tuple(placements)


def rows_in_cache(widest_row_bytes: int, options: GroupOptions) -> int:
    """On a CPU, a batch whose values outgrow the cache costs more for each row than several smaller ones."""
    room = _CACHE_BYTES * (options.threads or 1)
    return min(options.max_batch_rows, max(_FEWEST_ROWS, room // max(1, widest_row_bytes)))


def check_cpus(setting: str, cpus: Collection[int], allowed: Collection[int]) -> None:
    if outside := sorted(set(cpus) - set(allowed)):
        usable = ",".join(map(str, allowed))
        raise SettingsError(f"setting {setting}: CPU {outside[0]} is not among those this process may use ({usable})")
