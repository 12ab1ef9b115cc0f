"""What `freshrank inspect` reports: how a model would be served here, and why."""

import math

from msgspec import Struct

from freshrank.checkpoints.format.schema import graph_of
from freshrank.processor.item_status import why_no_store
from freshrank.processor.loading.builder import Builder
from freshrank.processor.opening import Opened
from freshrank.processor.processor import as_text
from session_group.accuracy.precision_gate import describe
from session_group.backends.cpu.instruction_sets import best_instruction_set
from session_group.backends.select import free_gpu_bytes, has_nvidia_driver, why_no_gpu
from session_group.backends.tensorrt.partitions import Parser, Partitions, find_partitions
from session_group.backends.tensorrt.provider import excluded_operators
from session_group.errors import DeviceError
from session_group.execution.binding import Signature
from session_group.execution.ids import IdRules
from session_group.execution.length_padding import LengthPadder
from session_group.features.fills import FillFinder
from session_group.graph.lookups import Lookups
from session_group.machine import allowed_cpus
from session_group.options import GroupOptions
from session_group.plan import Plan, Port, Sharing, Verdict
from session_group.scheduling.placement import place_sessions
from session_group.tables.budget import Budget
from session_group.tables.layout import lay_out_tables
from session_group.tensors import Shape


class TensorReport(Struct):
    name: str
    datatype: str
    shape: Shape | None
    shared: bool = False
    keyed: bool = False


class TableReport(Struct):
    name: str
    shape: Shape
    bytes: int
    lifted: bool
    reason: str  # why it is, or is also, in the dense graph
    tier: str | None = None
    precision: str | None = None
    fixed_size: str | None = None  # why it cannot grow


class PrecisionReport(Struct):
    layers: dict[str, str]
    calibration_requests: int  # 0 but for INT8 on TensorRT
    judging_requests: int
    verdict: Verdict
    summary: str
    fused_layers: list[str]  # those that the dense kernel runs on this machine
    instruction_set: str | None  # of that kernel


class FillReport(Struct):
    input: str
    key: str
    column: str
    by: str  # the input that holds the keys
    problem: str | None  # why that column cannot fill it


class ItemReport(Struct):
    why_off: str  # why nothing is kept; else empty
    key: str = ""
    inputs: tuple[str, ...] = ()  # that the kept values are computed from
    kept: dict[str, Shape] = {}  # for each item
    multiplies: int = 0  # that keeping them saves, for each candidate
    bytes_each: int = 0
    capacity: int = 0  # in items
    one_product: bool = False  # whether a whole catalogue is ranked by a product with the kept values


class SessionReport(Struct):
    device: str
    threads: int
    cpuset: tuple[int, ...]


class PlacementReport(Struct):
    backend: str
    note: str
    selection: str
    max_batch_rows: int
    sessions: list[SessionReport]
    lacks_driver: bool  # the machine has no NVIDIA driver


class Report(Struct):
    model: str
    inputs: list[TensorReport]
    outputs: list[TensorReport]
    tables: list[TableReport]
    lookup_blocks: int
    batchable: bool
    unbatchable_reason: str | None
    shared: list[str]
    sharing: Sharing
    fused: dict[str, int]
    precision: PrecisionReport | None
    placement: PlacementReport
    tensorrt: Partitions | None
    notes: list[str]
    items: ItemReport | None = None  # if it has features
    filled: list[FillReport] = []


def _fill_reports(opened: Opened, ports: tuple[Port, ...]) -> list[FillReport]:
    finder = FillFinder(ports, opened.setup.schemas, opened.setup.settings.feature_inputs)
    return [FillReport(name, *fill, finder.why_not(name)) for name, fill in finder.wanted.items()]


def _item_report(plan: Plan, options: GroupOptions) -> ItemReport:
    if not (side := plan.items):
        return ItemReport(why_no_store(plan, options))
    capacity = options.item_store_bytes // side.entry_bytes
    described = side.key, side.inputs, side.kept, side.multiplies, side.entry_bytes, capacity, bool(side.one_user)
    return ItemReport(why_no_store(plan, options), *described)


def inspect_model(opened: Opened, builder: Builder) -> Report:
    plan, settings, types = opened.plan, opened.setup.settings, opened.base.export.types()
    keyed = {name: vocabulary.kind for vocabulary in opened.base.vocabularies.values() for name in vocabulary.inputs}
    ports = Signature(plan.inputs, keyed, batchable=False).inputs
    try:
        options, note = builder.options(plan, settings)
        gpu_bytes = None if options.backend == "cpu" else free_gpu_bytes(options.gpus)
    except DeviceError as error:  # a model can be inspected away from the machine that will serve it
        options, note = builder.group_options(settings, settings.gpu_backend), f"it cannot run here: {error}"
        gpu_bytes = options.gpu_memory_budget_bytes or 2**62
    rules = IdRules(plan, opened.base.vocabularies, options)  # these refuse settings that name a wrong input or row
    rules.check_rows(plan, {name: shape for name, (_, shape) in types.items()})
    if options.pad_inputs:
        LengthPadder(plan, rules, options)
    ram_bytes = Budget(options.memory_budget_bytes).free_bytes()
    storable = Lookups(graph_of(opened.base.export)).only_looked_up() if settings.has_remote_tables else ()
    homes = lay_out_tables(plan, types, opened.base.vocabularies, options, ram_bytes, gpu_bytes, storable)
    lowering, tables = plan.lowering, []
    for name in dict.fromkeys((*plan.tables, *plan.tables_left)):
        dtype, shape = types[name]
        table = TableReport(
            name, shape, math.prod(shape) * dtype.itemsize, name in homes, plan.tables_left.get(name, "")
        )
        table.fixed_size = plan.fixed_sizes.get(name)
        if name in homes:
            table.bytes, table.tier = shape[0] * homes[name].format.row_bytes, homes[name].home.tier
            table.precision = (lowering.tables if lowering else {}).get(name, f"fp{dtype.itemsize * 8}")
        tables.append(table)

    precision = None
    if lowering:
        instructions = best_instruction_set() if lowering.fusion else None
        precision = PrecisionReport(
            layers=lowering.layers,
            calibration_requests=lowering.gate.requests if lowering.calibration else 0,
            judging_requests=lowering.gate.requests,
            verdict=lowering.verdict,
            summary=f"it {describe(lowering.verdict)}",
            fused_layers=list(lowering.fused_layers if instructions else ()),
            instruction_set=instructions.name if instructions else None,
        )
    placements = place_sessions(options, allowed_cpus())
    sessions = [SessionReport("cpu" if s.gpu is None else f"cuda:{s.gpu}", s.threads, s.cpus) for s in placements]
    shared, notes, partitions = plan.shared_inputs(), list(plan.notes), None
    if plan.engine:
        excluded = excluded_operators(plan.engine, options)
        try:
            parser = Parser(gpu=not why_no_gpu())
            partitions = find_partitions(parser, plan.engine.model, excluded, options.tensorrt_min_nodes)
        except DeviceError as error:
            notes.append(f"its partitions cannot be shown: {error}")
    return Report(
        model=as_text(opened.name),
        inputs=[TensorReport(p.name, p.datatype, p.shape, p.name in shared, p.name in keyed) for p in ports],
        outputs=[TensorReport(port.name, port.datatype, port.shape) for port in plan.outputs],
        tables=tables,
        lookup_blocks=len(plan.blocks),
        batchable=plan.unbatched is None,
        unbatchable_reason=plan.unbatched,
        shared=shared,
        sharing=plan.sharing,
        fused=plan.fused,
        precision=precision,
        placement=PlacementReport(
            options.backend, note, options.selection, options.max_batch_rows, sessions, not has_nvidia_driver()
        ),
        tensorrt=partitions,
        notes=notes,
        filled=_fill_reports(opened, ports),
        items=_item_report(plan, options) if opened.setup.schemas else None,
    )
