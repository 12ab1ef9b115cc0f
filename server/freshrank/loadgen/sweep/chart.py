"""Latency against throughput, as SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

COLOURS = ("#2563eb", "#ea580c", "#0d9488", "#9333ea", "#ca8a04", "#db2777", "#65a30d", "#0891b2", "#78716c", "#dc2626")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 440, 64, 930, 16, 388


class Mark(NamedTuple):
    qps: float
    p99_ms: float
    valid: bool


class Series(NamedTuple):
    label: str
    colour: str
    lines: Sequence[Sequence[Mark]]  # one for each study


def chart(series: Sequence[Series], bound_ms: float | None) -> str:
    """Latency is on a log scale, since an overloaded trial is a thousand times slower than a valid one."""
    marks = [mark for one in series for line in one.lines for mark in line]
    latencies = [max(mark.p99_ms, 0.001) for mark in marks] + ([bound_ms] if bound_ms else [])
    low, high = math.floor(math.log10(min(latencies))), math.floor(math.log10(max(latencies))) + 1
    fastest = max(1, *(mark.qps for mark in marks))
    step = _round_up(fastest / 8)
    steps = math.floor(fastest / step) + 1

    def x(qps: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * qps / (steps * step), 1)

    def y(ms: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(max(ms, 0.001)) - low) / (high - low), 1)

    parts = []
    for qps in (step * number for number in range(steps + 1)):
        parts += [f'<path class="grid" d="M{x(qps)} {_TOP}V{_BOTTOM}"/>', _text(x(qps), _BOTTOM + 20, f"{qps:,.7g}")]
    factors = (1, 2, 5) if high - low <= 3 else (1,)
    for ms in (*(factor * 10.0**power for power in range(low, high) for factor in factors), 10.0**high):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(ms)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(ms) + 4, f"{ms:,.7g}", "end"))
    if bound_ms:
        parts.append(f'<path class="bound" d="M{_LEFT} {y(bound_ms)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT + 8, y(bound_ms) - 6, f"bound, {bound_ms:g} ms", "start"))
    for label, colour, own in ((one.label, one.colour, line) for one in series for line in one.lines):
        line = " ".join(f"{x(mark.qps)},{y(mark.p99_ms)}" for mark in sorted(own))
        parts.append(f'<polyline points="{line}" stroke="{colour}"/>')
        parts += [
            f'<circle cx="{x(qps)}" cy="{y(ms)}" r="4.5" stroke="{colour}" fill="{colour if valid else "none"}">'
            f"<title>{escape(label)}: {qps:,.1f} requests/s, p99 {ms:.2f} ms</title></circle>"
            for qps, ms, valid in own
        ]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "Requests a second"))
    parts.append(f'<g transform="rotate(-90)">{_text(-(_TOP + _BOTTOM) / 2, 14, "p99 latency, ms")}</g>')
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Latency against throughput">'
    return "".join([opening, *parts, "</svg>"])


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


def _round_up(value: float) -> float:
    unit = 10.0 ** math.floor(math.log10(value))
    return next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= value)
