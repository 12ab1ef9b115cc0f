"""Gives each of a plan's tables its number, format and home."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping

from session_group.delta import TensorType, Vocabulary
from session_group.options import FEATURE_TABLES, GroupOptions, check_patterns, choice_for
from session_group.plan import Plan
from session_group.tables.formats import CODES, RowFormat
from session_group.tables.keys import key_map_bytes
from session_group.tables.store import Table
from session_group.tables.tiers import Demand, Home, place_tables
from session_group.tensors import quote

_log = logging.getLogger(__name__)
_GPU_SHARE = 0.8  # of a card's free memory, unless a budget says otherwise; the rest is for sessions
# Rough sizes, which only rank the tables by how much they are read.
_CANDIDATES_PER_USER, _IDS_PER_LIST = 100, 10


def lay_out_tables(
    plan: Plan,
    types: Mapping[str, TensorType],
    vocabularies: Mapping[str, Vocabulary],
    options: GroupOptions,
    ram_bytes: int,
    free_gpu_bytes: int | None,
    in_remote_store: Collection[str] = (),
) -> dict[str, Table]:
    """A table that is meant to be remote, and is not among those in the store, is placed like any other."""
    patterns = [pattern for pattern in options.table_tiers if not pattern.startswith(FEATURE_TABLES)]
    # A position table stays a dense weight, so a pattern may name it to no effect.
    check_patterns("table_tiers", patterns, "lifted table", (*plan.tables, *plan.position_tables))
    precisions = plan.lowering.tables if plan.lowering else {}
    formats = {
        name: RowFormat(CODES[precisions.get(name, "fp32")], TensorType(types[name].dtype, types[name].shape[1:]))
        for name in plan.tables
    }
    reads: Counter[str] = Counter()
    for block in plan.blocks:
        for lookup in block.lookups:
            ids = lookup.per_row if block.fused else _IDS_PER_LIST
            reads[lookup.table] += ids * (1 if block.side == "users" else _CANDIDATES_PER_USER)
    host_only = {bag.table for bag in plan.bags} - set(reads)
    for bag in plan.bags:
        reads[bag.table] += _IDS_PER_LIST * (1 if bag.name in plan.shared else _CANDIDATES_PER_USER)
    tiers = {name: choice_for(options.table_tiers, name, "auto") for name in formats}
    remote = {name: Home(remote=True) for name, tier in tiers.items() if tier == "remote" and name in in_remote_store}
    demands = {
        name: Demand(
            types[name].shape[0],
            row.row_bytes,
            reads[name],
            "auto" if tiers[name] == "remote" else tiers[name],
            name in host_only,
        )
        for name, row in formats.items()
        if name not in remote
    }
    gpu_bytes = None
    if free_gpu_bytes is not None:
        gpu_bytes = min(free_gpu_bytes, options.gpu_memory_budget_bytes or int(free_gpu_bytes * _GPU_SHARE))
    key_bytes = sum(key_map_bytes(len(vocabulary.keys)) for vocabulary in vocabularies.values())
    homes = place_tables(demands, ram_bytes, gpu_bytes, has_disk=options.state_dir is not None, key_bytes=key_bytes)
    off_gpu = [name for name, home in homes.items() if not (gpu_bytes is None or home.on_gpu or name in host_only)]
    if crowded_out := [name for name in off_gpu if demands[name].tier == "auto"]:
        _log.warning(
            "tables that stay on the host: %d, such as %s. The GPU has %d bytes for tables; a model that this one "
            "replaces still holds its own, so to make room unload that first",
            len(crowded_out),
            quote(crowded_out[0]),
            gpu_bytes,
        )
    if options.hot_rows_bytes:
        homes.update((name, homes[name]._replace(cached=True)) for name in off_gpu)
    homes |= remote
    return {name: Table(number, formats[name], homes[name]) for number, name in enumerate(plan.tables)}
