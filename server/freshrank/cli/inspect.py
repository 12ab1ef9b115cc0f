"""`freshrank inspect`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

if TYPE_CHECKING:
    from freshrank.processor.inspection import Report
    from freshrank.processor.routing.opening import OpenedRoute


def inspect(
    path: Annotated[str, typer.Argument(help="An .onnx file, a model's folder, a repository, or an s3:// URL.")],
    model: Annotated[str | None, typer.Option(help="Which model or route of a repository.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A model setting, over config.yaml. May be repeated."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="As for `serve`.")] = None,
    state_dir: Annotated[str | None, typer.Option(metavar="FOLDER", help="As for `serve`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Show how a model would be served: its tables, what sharing saves, batching, precision and placement."""
    from freshrank.checkpoints.storage.scratch import scratch_folder, sweep_scratch
    from freshrank.config.model import parse_overrides
    from freshrank.config.server import ServerSettings
    from freshrank.processor.inspection import inspect_model
    from freshrank.processor.loading.builder import Builder
    from freshrank.processor.loading.loader import Loader
    from freshrank.processor.opening import open_newest
    from freshrank.processor.routing.opening import open_route

    if route := open_route(path, model):
        return _print_route(route, as_json)
    settings = ServerSettings.from_flags(device=device, state_dir=state_dir)
    sweep_scratch()
    with scratch_folder() as scratch, closing(Loader(settings.cache_dir)) as loader:
        builder = Builder(loader, parse_overrides(overrides or ()), settings)
        with open_newest(path, model, builder, scratch) as opened:
            report = inspect_model(opened, builder)
    print(msgspec.json.encode(report).decode() if as_json else "\n".join(_lines(report)))
    return None


def _print_route(route: "OpenedRoute", as_json: bool) -> None:
    settings = route.settings
    missing = [model for model in dict.fromkeys([*settings.split, *settings.shadow]) if model not in route.models]
    if as_json:
        print(msgspec.json.encode({"route": route.name, **settings.model_dump(), "missing": missing}).decode())
        return

    def row(model: str, percent: float) -> tuple[str, ...]:
        return model, f"{percent:.4g}%", "is not in the repository" * (model in missing)

    by = f"by {_plain(settings.split_by)}" if settings.split_by else "at random"
    lines = [*_section(f"Arms, chosen {by}", [row(model, 100 * settings.share(model)) for model in settings.split])]
    if settings.shadow:
        lines += _section("Shadows", [row(*shadow) for shadow in settings.shadow.items()])
    print(f"Route {_plain(route.name)}", *lines, sep="\n")


def _lines(report: "Report") -> Iterable[str]:
    from rich.filesize import decimal

    yield f"Model {_plain(report.model)}"
    for title, tensors in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        traits = [", ".join(["shared"] * tensor.shared + ["keyed"] * tensor.keyed) for tensor in tensors]
        shapes = ["any shape" if tensor.shape is None else str(list(tensor.shape)) for tensor in tensors]
        yield from _section(
            title, [(t.name, t.datatype, *rest) for t, *rest in zip(tensors, shapes, traits, strict=True)]
        )

    if report.filled:
        fills = [
            (one.input, f"no: {one.problem}" if one.problem else f"column {one.column} of {one.key}, by {one.by}")
            for one in report.filled
        ]
        yield from _section("Filled from features", fills)

    rows = []
    for table in report.tables:
        state = f"lifted: {table.tier}, {table.precision}" if table.lifted else "left in the graph"
        growth = f"cannot grow: {table.fixed_size}" if table.lifted and table.fixed_size else ""
        rows.append((table.name, str(list(table.shape)), decimal(table.bytes), state, table.reason or growth))
    lifted = sum(table.lifted for table in report.tables)
    yield from _section(f"Tables: {lifted} of {len(rows)} lifted", rows)

    sharing = report.sharing
    yield "\nBatchable: " + ("yes" if report.batchable else f"no, {_plain(report.unbatchable_reason or '')}")
    if not report.batchable:
        yield "  So each request runs alone and whole: short lists cost more, and the user is computed for each row."
    if sharing.note:
        yield f"Sharing: none, since {sharing.note}"
    else:
        saved = 1 - sharing.multiplies_per_candidate / sharing.multiplies_before if sharing.multiplies_before else 0
        yield f"Sharing: {_plain(', '.join(report.shared))}"
        yield f"  nodes run once for each user: {sharing.user_nodes}; matrix products split: {sharing.split_products}"
        yield (
            f"  multiplications for each candidate: {sharing.multiplies_before:,} -> "
            f"{sharing.multiplies_per_candidate:,} ({saved:.0%} saved), "
            f"and {sharing.multiplies_per_user:,} for each user"
        )
    if (items := report.items) and items.why_off:
        yield f"Kept for each item: nothing, since {_plain(items.why_off)}"
    elif items:
        kept, sources = ", ".join(str(list(shape)) for shape in items.kept.values()), ", ".join(items.inputs)
        yield f"Kept for each item, by {_plain(items.key)}: floats of shape {kept}, from {_plain(sources)}"
        yield f"  multiplications saved for each candidate: {items.multiplies:,}"
        yield f"  {items.bytes_each:,} bytes for each item, so item_store_bytes holds {items.capacity:,}"
        if items.one_product:
            yield "  the whole catalogue is ranked by one product with the user's vector"
    if report.fused:
        yield "Fused: " + ", ".join(f"{count} {name}" for name, count in report.fused.items())
    if precision := report.precision:
        fused = dict.fromkeys(precision.fused_layers, f"fused for {precision.instruction_set}")
        layers = [(name, level, fused.get(name, "")) for name, level in precision.layers.items()]
        yield from _section(f"Precision: {precision.summary}; requests judged: {precision.judging_requests}", layers)

    placement = report.placement
    most = placement.max_batch_rows
    title = f"Placement: {placement.backend}, {placement.selection}, up to {most} row{'s' * (most != 1)} a batch"
    alike = Counter((session.device, session.threads, session.cpuset) for session in placement.sessions)
    rows_of_seats = [
        (f"{count} x {device}", f"threads: {threads}", f"CPUs {','.join(map(str, cpus))}" if cpus else "not pinned")
        for (device, threads, cpus), count in alike.items()
    ]
    yield from _section(title, rows_of_seats)
    if split := report.tensorrt:
        counts_of = [Counter(node.operator for node in nodes) for nodes in split.partitions]
        rows_of_parts = [(f"nodes: {c.total()}", ", ".join(f"{n} {op}" for op, n in c.items())) for c in counts_of]
        title = f"TensorRT partitions: {len(counts_of) or 'none, so it would not load'}, according to {split.parser}"
        yield from _section(title, rows_of_parts)
        if split.left_out:
            yield from _section("Left on CUDA", [(node.name, node.operator, node.reason) for node in split.left_out])
    # On a machine with no driver, nobody wonders why the model is on the CPU.
    why_cpu = "" if placement.lacks_driver else placement.note
    if notes := [note for note in (why_cpu, *report.notes) if note]:
        yield from _section("Notes", [(note,) for note in notes])


def _section(title: str, rows: Sequence[Sequence[str]]) -> Iterable[str]:
    yield f"\n{title}"
    cells = [[_plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()


def _plain(text: str) -> str:
    """An export's names must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
