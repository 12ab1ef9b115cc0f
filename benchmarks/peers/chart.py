"""Draws the CPU time of a request as an SVG, with one panel of bars for each workload.

It has no background, and its colours are mid-tones, since an image cannot tell the colour of the page round it.
"""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.peers.results import LABELS, Comparison, WorkloadResult
from benchmarks.peers.table import number

_INK, _OURS, _THEIRS = "#747d88", "#2f81f7", "#9aa4af"
_METHOD = "gRPC, 16 in flight. Bars are medians and lines span the rounds. Each panel has its own scale."


def render(comparison: Comparison) -> str:
    workloads = [one for one in comparison.workloads if any(entry.median("cpu_us") for entry in one.entries)]
    if not workloads:
        raise ValueError("there is no CPU figure to draw")
    peers = [peer for peer in LABELS if any(entry.peer == peer for one in workloads for entry in one.entries)]
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "peers", "text.parse_math": False, "text.color": _INK}
    ):
        figure = Figure((9, 1.4 + 0.28 * len(peers)), layout="constrained")
        figure.suptitle("CPU time for each request, in microseconds (less is better)", weight="bold")
        figure.supxlabel(f"{_METHOD}\n{comparison.hardware}", size=8)
        panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False, subplot_kw={"frame_on": False})[0]
        for panel, workload in zip(panels, workloads, strict=True):
            _draw(panel, workload, peers)
        figure.savefig(svg := io.StringIO(), format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _draw(panel: Axes, workload: WorkloadResult, peers: list[str]) -> None:
    panel.set_title(
        f"{workload.workload}, {workload.candidates:,} candidate{'s' * (workload.candidates != 1)}", loc="left", size=10
    )
    for entry in workload.entries:
        row, rounds = peers.index(entry.peer), entry.rounds.get("cpu_us", [0])
        label = "failed" if entry.failure else "not measured"
        if median := entry.median("cpu_us"):
            label = number(median)
            panel.barh(row, median, 0.6, color=_OURS if entry.ours else _THEIRS, gid=f"bar-{workload.workload}-{row}")
            panel.hlines(row, min(rounds), max(rounds), "#57606a")
        panel.annotate(label, (max(rounds), row), (4, 0), textcoords="offset points", va="center")
    panel.set(xticks=[], xlim=(0, 1.25 * panel.get_xlim()[1]), ylim=(len(peers) - 0.5, -0.5))
    panel.set_yticks(range(len(peers)), [LABELS[peer] for peer in peers])
    panel.tick_params(length=0, labelcolor=_INK)
