"""A sweep as one HTML file, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape

from freshrank.loadgen.sweep.chart import COLOURS, Mark, Series, chart
from freshrank.loadgen.sweep.grid import label_of, shown
from freshrank.loadgen.sweep.records import Record, Sweep
from freshrank.loadgen.sweep.table import HEADINGS, cause, cells, verdict

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #8883; --dim: light-dark(#5b6472, #9aa4b2); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; overflow-wrap: anywhere; } h2 { margin: 2rem 0 .25rem; font-size: 1.15rem; }
.dim, th { color: var(--dim); } .scroll { overflow-x: auto; }
.best { border-left: 4px solid #0d9488; background: #0d948818; padding: .75rem 1rem; }
svg { min-width: 640px; } text { font-size: 13px; fill: var(--dim); } .grid { stroke: var(--line); }
.bound { stroke: #dc2626; stroke-dasharray: 6 4; } circle { stroke-width: 1.5; } polyline { fill: none; opacity: .45; }
.legend { display: flex; flex-wrap: wrap; gap: .25rem 1.5rem; padding: 0; list-style: none; font-size: 13px; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { padding: .35rem .6rem; text-align: right; border-bottom: 1px solid var(--line); }
th { font-size: 13px; } .invalid td, .failed td { color: light-dark(#b91c1c, #f87171); }
</style>"""


def report_html(sweep: Sweep) -> bytes:
    result = next((record.result for record in sweep.records if record.result), None)
    title = escape(f"Sweep of {result.model.name if result else sweep.target}")
    parts = [_HEAD, f"<title>{title}</title><h1>{title}</h1>"]
    if result:
        machine = ", ".join([result.hardware.cpu, f"{result.hardware.cores} cores", *result.hardware.gpus])
        method = f"{result.scenario} scenario, {result.settings.protocol}, {result.settings.duration_s:g} s a run"
        parts.append(f'<p class="dim">{escape(f"{method} · {machine} · Freshrank {result.freshrank_version}")}</p>')
    if best := sweep.best:
        parts.append(f'<p class="best"><b>Best: {escape(label_of(best.point))}</b><br>{escape(verdict(best))}</p>')
    parts += [f"<p>Note: {escape(note)}.</p>" for note in sweep.notes]
    if result:
        series = _series(sweep.records)
        legend = "".join(f'<li><span style="color: {one.colour}">●</span> {escape(one.label)}</li>' for one in series)
        bound_ms = None if result.scenario == "single-stream" else result.latency_bound_ms  # that one is on p90
        parts += [
            '<h2>Latency against throughput</h2><p class="dim">A line is a study. Hollow trials were invalid.</p>',
            f'<div class="scroll">{chart(series, bound_ms)}</div><ul class="legend">{legend}</ul>',
        ]
    if any(len(standing.rates) > 1 for standing in sweep.standings):
        ranked = [
            ("", [*map(shown, one.point.values()), " · ".join(f"{r:,.1f}" for r in one.rates), f"{one.median:,.1f}"])
            for one in sweep.standings
        ]
        parts += ["<h2>Standings</h2>", _table([*sweep.axes, "Best trial of each study", "Median"], ranked)]
    runs = [(one.state, [*map(shown, one.point.values()), str(one.study), *cells(one)]) for one in sweep.records]
    parts += ["<h2>Runs</h2>", _table([*sweep.axes, "Study", *HEADINGS], runs)]
    if causes := dict.fromkeys((label_of(one.point), cause(one)) for one in sweep.records if one.state != "valid"):
        items = "".join(f"<li><b>{escape(label)}</b>: {escape(text)}</li>" for label, text in causes)
        parts.append(f"<h2>Invalid and failed runs</h2><ul>{items}</ul>")
    parts.append(f'<p class="dim">{escape(sweep.disclaimer)}</p></html>\n')
    return "\n".join(parts).encode(errors="replace")


def _series(records: Sequence[Record]) -> list[Series]:
    """Points that differ only in their rate lie on one curve."""
    curves: dict[str, dict[int, list[Mark]]] = {}
    for record in records:
        if result := record.result:
            marks = [Mark(trial.qps, trial.p99_ms, trial.valid) for trial in result.search]
            label = label_of({name: value for name, value in record.point.items() if name != "qps"})
            line = curves.setdefault(label, {}).setdefault(record.study, [])
            line.extend(marks or [Mark(result.qps, result.latency_ms.p99, result.valid)])
    return [
        Series(label, COLOURS[n % len(COLOURS)], [*lines.values()]) for n, (label, lines) in enumerate(curves.items())
    ]


def _table(headings: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(
        f'<tr class="{state}">{"".join(f"<td>{escape(cell)}</td>" for cell in row)}</tr>' for state, row in rows
    )
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
