"""`freshrank bench`."""

import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from freshrank.cli import options
from freshrank.cli.options import REQUESTS, RUN, SERVER, URL, option
from session_group.errors import SettingsError

if TYPE_CHECKING:
    from freshrank.loadgen.report.result import Progress
    from freshrank.loadgen.spec import Spec

_CHECKS = "Checks"
_OWN = ("as_json", "state_dir", "token_file", "tls", "tls_ca", "tls_cert", "tls_key")
_LOGGED_EVERY_S = 2


def bench(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(
            help="An .onnx file, a model's folder, grpc://HOST:PORT/MODEL, http://HOST:PORT/MODEL, or a workload: "
            "small, rank or dcn, the last two also with -dlrmv2 or -dlrmv3."
        ),
    ],
    scenario: options.Scenario = None,
    qps: Annotated[float | None, option(RUN, "Requests a second. Without it, the peak is searched for.")] = None,
    latency_ms: options.LatencyMs = None,
    duration_s: options.DurationS = None,
    warmup_s: options.WarmupS = None,
    timeout_s: Annotated[float | None, option(RUN, "Seconds until an answer is lost.", "--timeout")] = None,
    reset_s: Annotated[float | None, option(RUN, "Seconds between resets of the live average.", "--reset")] = None,
    protocol: options.Protocol = None,
    model: options.Model = None,
    concurrency: options.Concurrency = None,
    processes: options.Processes = None,
    seed: Annotated[int | None, option(RUN, "For the requests and the schedule. Default: 0.")] = None,
    logs: Annotated[str | None, option(RUN, "Where LoadGen's logs and result.json go.", metavar="FOLDER")] = None,
    as_json: Annotated[bool, option(RUN, "Print the result as JSON.", "--json")] = False,
    requests: options.Requests = None,
    label: Annotated[str | None, option(REQUESTS, "The file's labels, 0 or 1.", metavar="COLUMN")] = None,
    group_by: options.GroupBy = None,
    samples: options.Samples = None,
    candidates: Annotated[str | None, option(REQUESTS, "For each request: 128, 100-700 or 100-700:270.")] = None,
    ids: options.Ids = None,
    zipf_exponent: Annotated[float | None, option(REQUESTS, "Default: 1.05.")] = None,
    id_ranges: Annotated[
        list[str] | None, option(REQUESTS, "Ids are below N. May be repeated.", "--id-range", metavar="GLOB=N")
    ] = None,
    shared_inputs: Annotated[str | None, option(REQUESTS, "The user's inputs.", metavar="GLOB,...")] = None,
    length: options.Length = None,
    tile: Annotated[bool, option(REQUESTS, "Repeat one-row inputs for each candidate.", "--tile")] = False,
    table_rows: options.TableRows = None,
    accuracy: Annotated[bool, option(_CHECKS, "Judge the answers, not the speed.", "--accuracy")] = False,
    accuracy_target: Annotated[float | None, option(_CHECKS, "The share of FP32's AUC. Default: 0.99.")] = None,
    score: Annotated[str | None, option(_CHECKS, "What labels are compared with.", metavar="OUTPUT")] = None,
    audit: Annotated[bool, option(_CHECKS, "Look for caching and for other answers under load.", "--audit")] = False,
    tolerance: Annotated[float | None, option(_CHECKS, "How far answers may differ. Default: 0.001.")] = None,
    overrides: options.Overrides = None,
    gateways: options.Gateways = None,
    device: options.Device = None,
    state_dir: options.StateDir = None,
    updates_per_second: Annotated[float | None, option(SERVER, "Deltas applied to a copy of the model.")] = None,
    update_rows: Annotated[int | None, option(SERVER, "Rows in each delta. Default: 1,000.")] = None,
    reference: Annotated[str | None, option(URL, "The export that it serves.", metavar="PATH")] = None,
    admin: Annotated[str | None, option(URL, "A Freshrank's admin port.", metavar="HOST:PORT")] = None,
    parameters: Annotated[
        list[str] | None, option(URL, "Of every request. May be repeated.", "--parameter", metavar="KEY=VALUE")
    ] = None,
    headers: Annotated[
        list[str] | None, option(URL, "Of every request. May be repeated.", "--header", metavar="KEY=VALUE")
    ] = None,
    token_file: options.TokenFile = None,
    tls: options.Tls = False,
    tls_ca: options.TlsCa = None,
    tls_cert: options.TlsCert = None,
    tls_key: options.TlsKey = None,
) -> None:
    """Measure a model or a running server with MLPerf's LoadGen. An invalid run exits with status 1."""
    import msgspec

    from freshrank.loadgen.benchmark import run_benchmark
    from freshrank.loadgen.report.summary import summary
    from freshrank.loadgen.security import Security

    spec = spec_from_flags({name: value for name, value in context.params.items() if name not in _OWN})
    use_state_dir(state_dir)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch files are removed
    try:
        result = run_benchmark(spec, progress=_printer(), security=Security(token_file, tls, tls_ca, tls_cert, tls_key))
    finally:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
    sys.stdout.buffer.write(
        (msgspec.json.encode(result) if as_json else summary(result).encode(errors="replace")) + b"\n"
    )
    sys.stdout.flush()
    if not result.valid:
        print(f"invalid run: {'; '.join(result.reasons)}", file=sys.stderr)
        raise typer.Exit(1)


def use_state_dir(folder: Path | None) -> None:
    """The planner, and each process that holds the model, read it from the environment."""
    if folder:
        os.environ["FRESHRANK_STATE_DIR"] = str(folder)


def spec_from_flags(flags: dict[str, Any]) -> "Spec":
    """Flags that were not given are None or empty."""
    from freshrank.config import notation
    from freshrank.loadgen.endpoint import spelled
    from freshrank.loadgen.spec import Spec
    from session_group.tensors import quote

    values = {name: value for name, value in flags.items() if value not in (None, (), [])}
    for name in values.keys() & {"scenario", "protocol", "ids"}:
        values[name] = spelled(values[name])
    ranges = {}
    for text in values.get("id_ranges", ()):
        pattern, _, count = text.rpartition("=")
        if not re.fullmatch(r"[0-9]{1,19}", digits := re.sub(r"[_,\s]", "", count)):
            raise SettingsError(f"--id-range takes GLOB=N or N, where N is a whole number, not {quote(text)}")
        ranges[pattern.strip() or "*"] = int(digits)
    parameters = {name: _parameter(text) for name, text in _pairs("--parameter", values.get("parameters", ())).items()}
    values |= {
        "id_ranges": ranges,
        "shared_inputs": tuple(notation.names(values.get("shared_inputs", ""))),
        "overrides": tuple(values.get("overrides", ())),
        "parameters": parameters,
        "headers": _pairs("--header", values.get("headers", ())),
    }
    return Spec(**values)


def _pairs(flag: str, texts: list[str]) -> dict[str, str]:
    parts = [re.split(r"[=:]", text, maxsplit=1) for text in texts]
    if any(len(part) != 2 for part in parts):
        raise SettingsError(f"{flag} takes KEY=VALUE")
    return {name.strip(): value.strip() for name, value in parts}


def _parameter(text: str) -> bool | int | str:
    return int(text) if re.fullmatch(r"-?[0-9]{1,30}", text) else {"true": True, "false": False}.get(text.lower(), text)


def _printer() -> Callable[["Progress"], None]:
    """One line that is rewritten on a terminal, and a line now and then in a log."""
    import shutil

    from freshrank.loadgen.report.summary import progress_line

    shown: object = None

    def show(progress: "Progress") -> None:
        nonlocal shown
        line = progress_line(progress)
        if sys.stderr.isatty():
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\033[K", end="", file=sys.stderr, flush=True)
        elif (moment := (progress.phase, progress.target_qps, progress.elapsed_s // _LOGGED_EVERY_S)) != shown:
            shown = moment
            print(line, file=sys.stderr, flush=True)

    return show
