"""A comparison as text."""

from collections.abc import Iterator, Mapping

from benchmarks.peers.results import LABELS, METRICS, Comparison, Entry, WorkloadResult, beaten_by

_LEGEND = """\
Each figure is the median over rounds, then the least and the most if there are several.
! marks where Freshrank loses to a peer.
CPU is the server's, with 16 gRPC calls in flight. Memory is the PSS of all its processes after that load.
The peak is the highest rate, in requests a second, that LoadGen's Server scenario found valid; 0 if none was.
A short trial is strict: LoadGen needs 459 requests with none over the bound, and more for each that is.
Freshrank gets the user as one row. "User repeated" sends it what the peers need: that row for each candidate.
Freshrank's first start plans the model, and later ones read the cached plan."""


def render(comparison: Comparison) -> str:
    parts = ["\n".join(_workload(workload)) for workload in comparison.workloads]
    return "\n\n".join([f"{comparison.hardware}\n{comparison.command}", *parts, f"{_LEGEND}\n{comparison.disclaimer}"])


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _workload(workload: WorkloadResult) -> Iterator[str]:
    equal = f", equal load {workload.equal_qps:g} a second" if workload.equal_qps else ""
    yield (
        f"{workload.workload}: candidates {workload.candidates}, p99 bound {workload.bound_ms:g} ms{equal}, "
        f"rounds {workload.rounds}"
    )
    rows = [["", *(metric.title for metric in METRICS.values()), "score difference"]]
    for entry in workload.entries:
        difference = "-" if entry.score_difference is None else f"{entry.score_difference:.1g}"
        rows.append([LABELS[entry.peer], *(_cell(workload, entry, metric) for metric in METRICS), difference])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield ""
    for entry in workload.entries:
        yield from _remarks(workload, entry)


def _cell(workload: WorkloadResult, entry: Entry, metric: str) -> str:
    if (median := entry.median(metric)) is None:
        return "failed" if entry.failure else "-"
    values = entry.rounds[metric]
    spread = f" ({number(min(values))}-{number(max(values))})" if len(values) > 1 else ""
    return f"{number(median)}{spread}{' !' if beaten_by(workload, entry, metric) else ''}"


def _remarks(workload: WorkloadResult, entry: Entry) -> Iterator[str]:
    yield f"{entry.peer}: {'; '.join(filter(None, [entry.about, _settings(entry.settings)])) or 'not measured'}"
    for one in entry.tries if len(entry.tries) > 1 else ():
        yield f"  tried {_settings(one.settings)}: {number(one.qps)} a second, {number(one.cpu_us or 0)} µs"
    for name, metric in METRICS.items():
        if winners := beaten_by(workload, entry, name):
            yield f"  loses on {metric.title} to {', '.join(winners)}"
    yield from (f"  {note}" for note in entry.notes)
    if entry.failure:
        yield f"  failed: {entry.failure.splitlines()[0]}"


def _settings(settings: Mapping[str, int | str]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items())
