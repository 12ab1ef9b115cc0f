// A small line plot in SVG, drawn at the width of its container.

import { element, shape, show } from "./dom.js";
import { number } from "./format.js";

const HEIGHT = 174, LEFT = 46, RIGHT = 18, TOP = 8, BOTTOM = 22;
const SHORTEST_S = 30, LONGEST_S = 120;

function step(least) {
  const unit = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * unit).find((size) => size >= least);
}

// Each series is {name, tone, points: [[x, y]], dots?, dashed?, bars?}. A y that is no number leaves a gap.
// The series' bars share the step from x to x + 1.
export function plot(node, series, { from, to, label, otherwise, whole = false }) {
  const width = Math.max(node.clientWidth, 200);
  const values = series.flatMap((one) => one.points.map(([, value]) => value)).filter(Number.isFinite);
  const highest = values.reduce((most, value) => Math.max(most, value), 0) || 1;
  const rise = step(highest / 4), top = Math.ceil(highest / rise) * rise;
  const reach = to - from || 1, run = Math.max(whole ? 1 : 0, step(reach / (width / 90)));
  const x = (value) => (LEFT + ((width - LEFT - RIGHT) * (value - from)) / reach).toFixed(1);
  const y = (value) => (HEIGHT - BOTTOM - ((HEIGHT - BOTTOM - TOP) * value) / top).toFixed(1);

  const parts = [];
  if (values.length) {
    for (let count = 0; count <= Math.round(top / rise); count++) {
      const at = y(count * rise);
      parts.push(shape("path", { class: "rule", d: `M${LEFT} ${at}H${width - RIGHT}` }));
      parts.push(shape("text", { x: LEFT - 6, y: at, dy: 4, "text-anchor": "end" }, [number(count * rise)]));
    }
    // The count is bounded too: version numbers can be too large for a step to change them.
    for (let count = 0, first = Math.ceil(from / run); count < 40 && (first + count) * run <= to; count++) {
      const value = (first + count) * run;
      parts.push(shape("text", { x: x(value), y: HEIGHT - 5, "text-anchor": "middle" }, [label(value)]));
    }
  } else {
    parts.push(shape("text", { x: width / 2, y: HEIGHT / 2, "text-anchor": "middle" }, [otherwise]));
  }
  for (const [place, { tone, points, dots, dashed, bars }] of series.entries()) {
    if (bars) {
      const share = 0.8 / series.length, width = Math.max(1, x(from + share) - x(from) - 1);
      for (const [across, up] of points) {
        const height = Math.max(1, y(0) - y(up));
        parts.push(shape("rect", { class: tone, x: x(across + 0.1 + place * share), y: y(0) - height, width, height }));
      }
      continue;
    }
    let path = "", joined = false;
    for (const [across, up] of points) {
      const present = Number.isFinite(up);
      if (present && dots) parts.push(shape("circle", { class: tone, cx: x(across), cy: y(up), r: 3.5 }));
      else if (present) path += joined ? `L${x(across)} ${y(up)}` : `M${x(across)} ${y(up)}h0`;
      joined = present;
    }
    if (path) parts.push(shape("path", { class: `line ${tone}${dashed ? " dashed" : ""}`, d: path }));
  }
  const names = series.filter((one) => one.name && values.length);
  const title = node.previousElementSibling.textContent;
  show(node, [
    shape("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": title }, parts),
    element("div", { class: "legend" }, names.map((one) => element("span", { class: one.tone }, [one.name]))),
  ]);
}

// As `plot`, for points whose x is a time by the server's clock.
export function plotOverTime(node, series, now) {
  const recent = (points) => points.map(([time, value]) => [time - now, value]).filter(([age]) => age >= -LONGEST_S);
  const lines = series.map((one) => ({ ...one, points: recent(one.points) }));
  plot(node, lines, {
    from: Math.min(-SHORTEST_S, ...lines.map((one) => one.points[0]?.[0] ?? 0)),
    to: 0,
    label: (seconds) => (seconds ? `${-seconds} s ago` : "now"),
    otherwise: "No request has been answered lately.",
  });
}
