"""CPU for each request as an SVG: one panel of bars for each workload.

It has no background, and its colours are mid-tones, since an image cannot tell the colour of the page round it.
"""

from collections.abc import Iterator
from html import escape

from benchmarks.peers.results import LABELS, Comparison, Contest
from benchmarks.peers.table import number

_INK, _OURS, _THEIRS = "#747d88", "#2f81f7", "#9aa4af"
_WIDTH, _LABELS_END, _VALUE_ROOM, _TOP, _ROW, _BAR = 800, 176, 58, 62, 24, 14
_TITLE = "CPU time for each request, in microseconds (less is better)"


def render(comparison: Comparison) -> str:
    contests = [one for one in comparison.contests if any(entry.median("cpu_us") for entry in one.entries)]
    if not contests:
        raise ValueError("there is no CPU figure to draw")
    peers = [peer for peer in LABELS if any(entry.peer == peer for one in contests for entry in one.entries)]
    ours = {entry.peer for one in contests for entry in one.entries if entry.ours}
    bottom, panel = _TOP + _ROW * len(peers), (_WIDTH - _LABELS_END - 12) / len(contests)
    parts = [_text(0, 16, _TITLE, 'font-size="15" font-weight="600"')]
    for row, peer in enumerate(peers):
        style = f'text-anchor="end" fill="{_OURS if peer in ours else _INK}"'
        parts.append(_text(_LABELS_END, _TOP + _ROW * row + _BAR - 2, LABELS[peer], style))
    for column, contest in enumerate(contests):
        parts += _panel(contest, peers, _LABELS_END + 12 + panel * column, panel - _VALUE_ROOM)
    method = "gRPC, 16 in flight. Bars are medians and lines span the rounds. Each panel has its own scale."
    parts += [_text(0, bottom + 14 + 15 * n, s, 'font-size="11"') for n, s in enumerate([method, comparison.hardware])]
    size = f'width="{_WIDTH}" height="{bottom + 36}" viewBox="0 0 {_WIDTH} {bottom + 36}"'
    font = f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{_INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([head, f"<title>{_TITLE}</title>", *parts, "</svg>\n"])


def _panel(contest: Contest, peers: list[str], left: float, width: float) -> Iterator[str]:
    counted = f"{contest.candidates:,} candidate{'s' * (contest.candidates != 1)}"
    yield _text(left, _TOP - 14, f"{contest.workload}, {counted}", 'font-weight="600"')
    scale = width / max(value for entry in contest.entries for value in entry.rounds.get("cpu_us", ()))
    for entry in contest.entries:
        top = _TOP + _ROW * peers.index(entry.peer)
        if (median := entry.median("cpu_us")) is None:
            yield _text(left, top + _BAR - 2, "failed" if entry.failure else "not measured", 'font-style="italic"')
            continue
        least, most = (left + scale * pick(entry.rounds["cpu_us"]) for pick in (min, max))
        colour = _OURS if entry.ours else _THEIRS
        yield f'<rect x="{left:.1f}" y="{top}" width="{scale * median:.1f}" height="{_BAR}" rx="2" fill="{colour}"/>'
        yield f'<path d="M{least:.1f} {top + _BAR // 2}H{most:.1f}" stroke="#57606a" stroke-width="2"/>'
        yield _text(most + 5, top + _BAR - 2, number(median), f'fill="{_OURS if entry.ours else _INK}"')


def _text(x: float, y: float, words: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(words)}</text>'
