// The chosen route: its arms and shadows side by side.

import { badge, byId, element, link, show, showFigures, showNotes } from "./dom.js";
import { NONE, breakdown, moment, number, percent, span, sum } from "./format.js";
import { plot, plotOverTime } from "./plot.js";
import { armCounters, gain, percentile, rates, recent, series } from "./traffic.js";

const TONES = 6;

// By route: its counters when the page first saw its present settings.
const baselines = new Map();

export function noteBaselines({ routes, started_at }) {
  for (const route of routes) {
    const edition = `${started_at} ${route.changed_at}`;
    if (baselines.get(route.name)?.edition !== edition) baselines.set(route.name, { edition, arms: armCounters(route) });
  }
}

export function routeWarning(route) {
  if (route.edit_refused && route.state === "ready") return "edit refused";
  return route.state === "ready" && route.arms.some((arm) => arm.version === null) ? "model not ready" : "";
}

export function showRoute(route, now, stale) {
  const baseline = byId("period").value === "recent" ? baselines.get(route.name).arms : {};
  const arms = Object.entries(gain(baseline, armCounters(route))).map(([key, counts], index) => {
    const pick = (reading) => reading.routes.get(route.name)?.[key];
    const [now, whole] = [stale ? {} : recent(pick), rates(counts, 1)];
    return { ...route.arms[index], tone: `tone${index % TONES}`, counts, now, whole, samples: series(pick) };
  });
  const answering = arms.filter((arm) => arm.role === "arm");
  const total = (figure) => sum(answering.map((arm) => arm.now[figure]));
  showNotes(byId("route-problem"), [
    ["bad", route.reason],
    ...arms.map((arm) => ["warm", arm.version === null && `The ${arm.role} "${arm.model}" is not ready: ${arm.reason}`]),
  ]);
  showFigures(byId("route-figures"), [
    ["Requests a second", number(total("qps"))],
    ["Error rate", percent(total("failed") / total("qps")), total("failed") > 0 ? "bad" : ""],
    ["Split by", route.split_by ?? "chance"],
    ...(route.split_by ? [["Requests without it", number(route.unkeyed)]] : []),
    ["Found no arm ready", number(route.refused), route.refused ? "bad" : ""],
    ["Unchanged for", route.changed_at && !stale ? span(now - route.changed_at) : NONE],
  ]);
  show(byId("route-changed"), [route.changed_at ? `as set at ${moment(route.changed_at)} UTC` : ""]);
  showComparison(arms, sum(answering.map((arm) => arm.whole.qps)));
  showScores(arms);
  const lines = (value) =>
    arms.map((arm) => ({ ...legend(arm), dashed: arm.role === "shadow", points: arm.samples.map(([time, one]) => [time, value(one)]) }));
  plotOverTime(byId("route-throughput"), lines((figures) => figures.answered), now);
  plotOverTime(byId("route-latency"), lines((figures) => 1000 * figures.p99), now);
}

const legend = (arm) => ({ name: arm.role === "shadow" ? `${arm.model} (shadow)` : arm.model, tone: arm.tone });
const mean = (distribution) => distribution && distribution.sum / sum(distribution.counts);
const outputsOf = (arms) => [...new Set(arms.flatMap((arm) => Object.keys(arm.scores)))];

function showComparison(arms, requests) {
  const only = (role, figure) => (arm) => (arm.role === role ? figure(arm) : "");
  const failures = ({ whole, counts }) =>
    whole.failed > 0
      ? element("span", { class: "bad toned" }, [percent(whole.failing), element("small", {}, [breakdown(counts.causes)])])
      : percent(whole.failing);
  const worstDifference = ({ score_difference, counts }) => percentile(score_difference.bounds, counts.difference.counts, 0.99);
  const figures = [
    ["Version", (arm) => (arm.version === null ? badge("not ready", "bad") : `${arm.version}`)],
    ["Share, as set", (arm) => percent(arm.share)],
    ["Share, as sent", (arm) => percent(arm.whole.qps / requests)],
    ["Requests a second", (arm) => number(arm.now.qps)],
    ["Answered", (arm) => number(arm.counts.answered)],
    ["Error rate", failures],
    ["p50 latency", (arm) => span(arm.whole.p50)],
    ["p99 latency", (arm) => span(arm.whole.p99)],
    ...outputsOf(arms).map((output) => [`Mean of ${output}`, (arm) => number(mean(arm.counts.scores[output]))]),
    ["Given to other arms", only("arm", (arm) => number(arm.counts.diverted))],
    ["Copies dropped", only("shadow", (arm) => number(arm.counts.dropped))],
    ["Score difference, mean", only("shadow", (arm) => number(mean(arm.counts.difference)))],
    ["Score difference, p99", only("shadow", (arm) => number(worstDifference(arm)))],
    ["Top-ten overlap, mean", only("shadow", (arm) => percent(mean(arm.counts.overlap)))],
  ];
  const heading = (arm) =>
    element("th", { scope: "col" }, [link(arm.model, [arm.model], { class: `${arm.tone} toned` }), " ", badge(arm.role)]);
  const rows = figures.map(([name, figure]) => [name, arms.map(figure)]).filter(([, cells]) => cells.some(Boolean));
  const line = ([name, cells]) =>
    element("tr", {}, [element("th", { scope: "row" }, [name]), ...cells.map((cell) => element("td", {}, [cell]))]);
  show(byId("arms"), [
    element("thead", {}, [element("tr", {}, [element("td"), ...arms.map(heading)])]),
    element("tbody", {}, rows.map(line)),
  ]);
}

// A plot for each output. The buckets are of unequal widths, so each gets one step of the axis.
function showScores(arms) {
  const outputs = outputsOf(arms), node = byId("route-scores");
  if (node.dataset.outputs !== JSON.stringify(outputs)) {
    node.dataset.outputs = JSON.stringify(outputs);
    node.replaceChildren(...outputs.map((output) => element("section", { class: "card wide" }, [
      element("h2", {}, [`Distribution of ${output} `, element("small", {}, ["% of each model's values in a bucket"])]),
      element("div", { class: "plot" }),
    ])));
  }
  outputs.forEach((output, index) => {
    const scored = arms.filter((arm) => arm.scores[output]), { bounds } = scored[0].scores[output];
    const bars = scored.map((arm) => {
      const { counts } = arm.counts.scores[output];
      const points = counts.map((count, bucket) => [bucket, (100 * count) / sum(counts)]).filter(([, share]) => share > 0);
      return { ...legend(arm), points, bars: true };
    });
    const buckets = bars.flatMap((one) => one.points.map(([bucket]) => bucket));
    plot(node.children[index].lastChild, bars, {
      from: Math.min(...buckets),
      to: Math.max(...buckets) + 1,
      whole: true,
      label: (edge) => (edge === 0 ? "-∞" : `${bounds[edge - 1] ?? "∞"}`),
      otherwise: "No request has been answered in this period.",
    });
  });
}
