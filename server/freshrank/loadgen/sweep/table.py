"""A sweep as rows: for the terminal, and as CSV."""

import csv
import io
import re
from typing import Any

from freshrank.loadgen.sweep.grid import label_of, shown
from freshrank.loadgen.sweep.records import Best, Record, Sweep

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_CAUSE_CHARACTERS = 400
_FIGURES = ("rate", "qps", "candidates_per_s", "unit", "qps_per_unit", "mean_ms", "p50_ms", "p90_ms", "p99_ms")
HEADINGS = ("Verdict", "Requests/s", "Candidates/s", "p50 ms", "p99 ms")


def csv_bytes(sweep: Sweep) -> bytes:
    """With a byte-order mark, without which Excel misreads anything but ASCII."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        [*(f"target_{name}" if name == "qps" else name for name in sweep.axes), "study", "state", *_FIGURES, "why"]
    )
    for record in sweep.records:
        settings = [value if isinstance(value, int | float) else shown(value) for value in record.point.values()]
        writer.writerow(map(_safe, [*settings, record.study, record.state, *_figures(record), cause(record)]))
    return text.getvalue().encode("utf-8-sig", errors="replace")


def cells(record: Record) -> list[str]:
    """Under `HEADINGS`."""
    if not (result := record.result):
        return [record.state, "", "", "", ""]
    rates = f"{record.rate or result.qps:,.1f}", f"{result.candidates_per_s:,.0f}"
    return [record.state, *rates, f"{result.latency_ms.p50:.2f}", f"{result.latency_ms.p99:.2f}"]


def cause(record: Record) -> str:
    """One printable line. A server's log is cut down to its last line, and is whole in the point's JSON."""
    head, _, log = record.why.partition(" Its log:\n")
    text = head if "could load no model" in head else " ".join([head, *log.splitlines()[-1:]])
    line = "".join(character if character.isprintable() else " " for character in text)
    return line[:_CAUSE_CHARACTERS] + "..." * (len(line) > _CAUSE_CHARACTERS)


def verdict(best: Best) -> str:
    rates = [f"{one.rate:,.1f} requests/s" if one.rate else "no valid rate" for one in (best.chosen, best.defaults)]
    ratio = f" ({best.speedup:.2f} times)" if best.speedup else ""
    compared = f"in a new run it reached {rates[0]}, and the defaults {rates[1]}{ratio}"
    return f"Confirmed: {compared}." if best.confirmed else f"Not confirmed: {compared}. Keep the defaults."


def summary(sweep: Sweep) -> str:
    rows = [[*sweep.axes, "Study", *HEADINGS]]
    rows += [[*map(shown, record.point.values()), str(record.study), *cells(record)] for record in sweep.records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    causes = [f"{label_of(one.point)}: {cause(one)}" for one in sweep.records if one.state != "valid"]
    lines += ["", *dict.fromkeys(causes)] if causes else []
    if best := sweep.best:
        lines += ["", f"Best: {label_of(best.point)}, a median of {best.median_qps:,.1f} requests/s.", verdict(best)]
        lines.append(f"Its settings are in {best.config}" + "; copy that into the model's folder." * best.confirmed)
    lines += ["", *(f"Note: {note}." for note in sweep.notes)]
    lines += [f"{sweep.resumed} of these runs were read from an earlier sweep."] * bool(sweep.resumed)
    return "\n".join([*lines, f"The report is {sweep.folder}/report.html", sweep.disclaimer])


def _figures(record: Record) -> list[Any]:
    if not (result := record.result):
        return [None] * len(_FIGURES)
    unit, latency = result.per_unit, result.latency_ms
    rates = record.rate or None, result.qps, result.candidates_per_s, unit and unit.unit, unit and unit.qps
    return [*rates, latency.mean, latency.p50, latency.p90, latency.p99]


def _safe(cell: Any) -> Any:
    """A spreadsheet runs text that looks like a formula, also the part after a `;` where that is its separator."""
    if not isinstance(cell, str):
        return cell
    return ";".join(f"'{part}" if _FORMULA.match(part) else part for part in cell.split(";"))
