"""Decides where each table lives. A table on a GPU also has a copy on the host, which guards and rollbacks read."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from session_group.errors import CapacityError, SettingsError
from session_group.options import Tier
from session_group.tables.pool import pool_bytes
from session_group.tensors import quote

_INDEX_BYTES = 8  # for each row its head, and as much again for its link
_FILL = 0.85  # of a budget; the rest is for changed rows, growth and keys


class Demand(NamedTuple):
    rows: int
    row_bytes: int
    reads: float  # rows read for a request
    tier: Tier = "auto"
    host_only: bool = False


class Home(NamedTuple):
    on_gpu: bool = False
    on_disk: bool = False  # the host's copy
    index_on_disk: bool = False
    remote: bool = False
    cached: bool = False  # it is in RAM or on disk, and a GPU keeps its most used rows

    @property
    def read_on_gpu(self) -> bool:
        return self.on_gpu or self.cached

    @property
    def tier(self) -> str:
        return "remote" if self.remote else "gpu" if self.on_gpu else "disk" if self.on_disk else "ram"


def place_tables(
    tables: Mapping[str, Demand], ram_bytes: int, gpu_bytes: int | None, *, has_disk: bool, key_bytes: int = 0
) -> dict[str, Home]:
    """Fills the GPU and then RAM with the most-read bytes first. `gpu_bytes` is None without a GPU.

    Keys are always in RAM.
    """
    for name, table in tables.items():
        if table.tier == "disk" and not has_disk:
            raise SettingsError(f"setting table_tiers: table {quote(name)} can be on disk only if --state-dir is given")
        if table.tier == "gpu" and (gpu_bytes is None or table.host_only):
            reason = "the model is on the CPU" if gpu_bytes is None else "its lookups are pooled on the host"
            raise SettingsError(f"setting table_tiers: table {quote(name)} cannot be on a GPU, since {reason}")
    order = sorted(
        tables, key=lambda name: (tables[name].tier == "auto", -tables[name].reads / max(tables[name].rows, 1))
    )

    on_gpu, room = set(), gpu_bytes or 0
    for name in order:
        table, size = tables[name], tables[name].rows * tables[name].row_bytes
        if table.tier == "gpu" and size > room:
            raise CapacityError(
                f"table {quote(name)}: {size} bytes of GPU memory are needed, and {room} are free; raise "
                "gpu_memory_budget_bytes, lower table_precision or choose another tier"
            )
        fits = gpu_bytes is not None and size <= room - (1 - _FILL) * gpu_bytes
        if table.tier == "gpu" or (table.tier == "auto" and fits and not table.host_only):
            on_gpu.add(name)
            room -= size

    def allocated(in_ram: Iterable[str], indexed: Iterable[str]) -> int:
        """Exactly what the store will take from the budget. Tables with rows of one size share a pool."""
        pools: Counter[tuple[int, bool]] = Counter()
        for name in in_ram:
            pools[tables[name].row_bytes, name in on_gpu] += tables[name].rows
        heads = sum(tables[name].rows for name in indexed) * _INDEX_BYTES
        return key_bytes + heads + sum(pool_bytes(row_bytes, rows) for (row_bytes, _), rows in pools.items())

    def whole(name: str) -> int:
        return tables[name].rows * (tables[name].row_bytes + 2 * _INDEX_BYTES)

    in_ram = [name for name in order if tables[name].tier == "ram" or not has_disk]
    if (needed := allocated(in_ram, in_ram)) > ram_bytes:
        other = "let more tables live on disk" if has_disk else "give --state-dir so that some tables can live on disk"
        raise CapacityError(
            f"the tables and keys: {needed} bytes are needed, and {ram_bytes} are free; they load with that much "
            f"memory and memory_budget_bytes of at least {needed}. Or lower table_precision, or {other}"
        )
    # An index is read for every lookup and is small, so indexes come before any table's rows.
    room, indexed = int(ram_bytes * _FILL) - key_bytes - sum(map(whole, in_ram)), set(in_ram)
    for name in order:
        size = tables[name].rows * _INDEX_BYTES
        if name not in indexed and size <= room and allocated(in_ram, {*indexed, name}) <= ram_bytes:
            indexed.add(name)
            room -= size
    for name in sorted(order, key=on_gpu.__contains__):
        size = whole(name) - tables[name].rows * _INDEX_BYTES
        wanted = name in indexed and name not in in_ram and tables[name].tier != "disk"
        if wanted and size <= room and allocated([*in_ram, name], indexed) <= ram_bytes:
            in_ram.append(name)
            room -= size
    return {name: Home(name in on_gpu, name not in in_ram, name not in indexed) for name in tables}
