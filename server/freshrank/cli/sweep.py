"""`freshrank sweep`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from freshrank.cli import options
from freshrank.cli.bench import spec_from_flags, use_state_dir
from freshrank.cli.options import RUN, option
from session_group.errors import SettingsError

if TYPE_CHECKING:
    from freshrank.loadgen.report.result import Progress
    from freshrank.loadgen.sweep.grid import Axes
    from freshrank.loadgen.sweep.records import Record

_GRID, _SWEEP = "The grid: each flag takes values with commas between", "The sweep"
_AXES = ("gpus", "sessions", "max_batch_rows", "precision", "backend", "candidates", "qps")
_OWN = ("file", "vary", "out", "best", "studies", "budget_s", "retry_failed", "as_json", "state_dir")


def sweep(
    context: typer.Context,
    target: Annotated[str, typer.Argument(help="An .onnx file, a model's folder, or a workload's name.")],
    file: Annotated[Path | None, option(_GRID, "Axes and options in YAML or JSON. Flags win over it.")] = None,
    gpus: Annotated[list[str] | None, option(_GRID, "How many GPUs; 0 is the CPU.")] = None,
    sessions: Annotated[list[str] | None, option(_GRID, "Such as 1,2,4.")] = None,
    max_batch_rows: Annotated[
        list[str] | None, option(_GRID, "The most rows in a batch.", "--batch-size", "--max-batch-rows")
    ] = None,
    precision: Annotated[list[str] | None, option(_GRID, "Such as fp32,int8.")] = None,
    backend: Annotated[list[str] | None, option(_GRID, "Such as cpu,cuda.")] = None,
    candidates: Annotated[list[str] | None, option(_GRID, "For each request, such as 64,100-700.")] = None,
    qps: Annotated[list[str] | None, option(_GRID, "Fixed rates. Without them, each peak is searched for.")] = None,
    vary: Annotated[list[str] | None, option(_GRID, "Any other model setting.", metavar="KEY=A,B")] = None,
    out: Annotated[Path | None, option(_SWEEP, "Where results go. Default: sweep.", metavar="FOLDER")] = None,
    best: Annotated[bool, option(_SWEEP, "Choose settings, write config.yaml and confirm it.", "--best")] = False,
    studies: Annotated[int | None, option(_SWEEP, "Runs of each point. Default: 1, or 3 with --best.")] = None,
    budget_s: Annotated[
        float | None, option(_SWEEP, "Seconds for the grid. Default: none, or 1,800 with --best.", "--budget")
    ] = None,
    retry_failed: Annotated[bool, option(_SWEEP, "Run failed points again.", "--retry-failed")] = False,
    as_json: Annotated[bool, option(_SWEEP, "Print the result as JSON.", "--json")] = False,
    scenario: options.Scenario = None,
    latency_ms: options.LatencyMs = None,
    duration_s: options.DurationS = None,
    warmup_s: options.WarmupS = None,
    protocol: options.Protocol = None,
    model: options.Model = None,
    concurrency: options.Concurrency = None,
    processes: options.Processes = None,
    seed: Annotated[int | None, option(RUN, "Of the first study. Default: 0.")] = None,
    requests: options.Requests = None,
    group_by: options.GroupBy = None,
    samples: options.Samples = None,
    ids: options.Ids = None,
    length: options.Length = None,
    table_rows: options.TableRows = None,
    overrides: options.Overrides = None,
    gateways: options.Gateways = None,
    device: options.Device = None,
    state_dir: options.StateDir = None,
) -> None:
    """Benchmark a grid of settings, and find the best. Exits with status 1 if no point is valid."""
    if sys.platform != "linux":
        raise SettingsError("benchmarks run on Linux only")
    import msgspec

    from freshrank.loadgen.sweep.grid import read_sweep_file
    from freshrank.loadgen.sweep.run import Plan, run_sweep
    from freshrank.loadgen.sweep.table import summary

    axes, from_file = read_sweep_file(file.expanduser()) if file else ({}, {})
    axes |= _axes_from_flags(context.params)
    flags = {name: value for name, value in context.params.items() if name not in _AXES + _OWN and value is not None}
    plan = Plan(spec_from_flags(from_file | flags), axes, out or Path("sweep"), best, studies, budget_s, retry_failed)
    use_state_dir(state_dir)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the reports are written
    found = run_sweep(plan, _tell)
    sys.stdout.buffer.write(
        (msgspec.json.encode(found) if as_json else summary(found).encode(errors="replace")) + b"\n"
    )
    sys.stdout.flush()
    if not (found.best if best else any(record.state == "valid" for record in found.records)):
        print("error: no point has a valid rate" + " in most of its studies" * best, file=sys.stderr)
        raise typer.Exit(1)


def _axes_from_flags(flags: dict[str, Any]) -> "Axes":
    from freshrank.loadgen.sweep.grid import read_axes
    from session_group.tensors import quote

    texts = {name: list(flags[name]) for name in _AXES if flags[name]}
    for text in flags["vary"] or ():
        name, equals, values = text.partition("=")
        if not equals:
            raise SettingsError(f"--vary takes KEY=A,B, not {quote(text)}")
        texts.setdefault(name.strip(), []).append(values)
    return read_axes({name: ", ".join(values) for name, values in texts.items()})


def _tell(title: str, news: "Progress | Record") -> None:
    """A line for each run, and on a terminal its live figures until then."""
    import shutil

    from freshrank.loadgen.report.result import Progress
    from freshrank.loadgen.report.summary import progress_line
    from freshrank.loadgen.sweep.table import cause

    clear = "\r\033[K" * sys.stderr.isatty()
    if not isinstance(news, Progress):
        outcome = f"{news.rate:,.1f} requests/s" if news.rate else f"{news.state}: {cause(news)}"
        print(f"{clear}{title}: {outcome}", file=sys.stderr, flush=True)
    elif clear:
        line = f"{title}: {progress_line(news)}"[: shutil.get_terminal_size().columns - 1]
        print(clear + line, end="", file=sys.stderr, flush=True)
