// The list of models, and everything about the chosen one.

import { badge, byId, bytes, element, number, prose, say, show, showFigures, showTable, span } from "./dom.js";
import { plot } from "./plot.js";

const SHORTEST_PLOT_S = 30;
const MAX_TABLES = 500;

export function showModels(models, chosen) {
  show(byId("models"), models.map((model) =>
    element("a", { href: `#${encodeURIComponent(model.name)}`, "aria-current": model === chosen }, [
      element("b", {}, [model.name]),
      badge(model.state),
    ])));
}

export function showModel(model, traffic) {
  const latest = traffic.samples.at(-1)?.live ?? {};
  const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);
  say(byId("problem"), model.reason);
  showFigures(byId("figures"), [
    ["Version", `${model.version ?? "–"}`],
    ["Serving for", span(model.served_at && traffic.time - model.served_at)],
    ["Commit to serving", span(model.update_lag_s)],
    ["Requests a second", number(latest.qps)],
    ["p99 latency", span(latest.p99 / 1000)],
    ["Queued", number(model.queued_requests)],
    ["Refused versions", number(sum(model.refusal_counts))],
    ["Unknown ids", number(sum(model.unknown_ids))],
  ]);
  showTraffic(traffic);
  showVersions(model);
  showPlacement(model, traffic.busy);
}

function showTraffic({ samples, time }) {
  const line = (name, tone, kind, figure) =>
    ({ name, tone, points: samples.map((sample) => [sample.time - time, sample[kind][figure]]) });
  const present = (one) => one.points.some(([, value]) => value > 0);
  const axis = {
    from: Math.min(-SHORTEST_PLOT_S, (samples[0]?.time ?? time) - time),
    to: 0,
    label: (seconds) => (seconds ? `${-seconds} s ago` : "now"),
    otherwise: "No request has been answered lately.",
  };
  const others = [line("benchmark", "cool", "benchmark", "qps"), line("failed", "bad", "live", "failed")];
  plot(byId("throughput"), [line("live", "good", "live", "qps"), ...others.filter(present)], axis);
  const latencies = [
    line("live p50", "good", "live", "p50"),
    line("live p99", "warm", "live", "p99"),
    line("benchmark p99", "cool", "benchmark", "p99"),
  ];
  plot(byId("latency"), latencies.filter(present), axis);
}

function showVersions(model) {
  const state = (served) =>
    served === model.history.at(-1) ? "serving" : model.retained.includes(served.version) ? "retained" : "replaced";
  const events = [
    ...model.history.map((one) => [one, state(one), one.lag_s === null ? "first load" : `after ${span(one.lag_s)}`]),
    ...model.refusals.map((one) => [one, "refused", one.reason]),
  ].sort(([first], [second]) => second.time - first.time);
  const when = (time) => new Date(1000 * time).toLocaleString("en-GB", {
    day: "numeric", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit",
  });
  const rows = events.map(([one, word, detail]) => [`${one.version}`, badge(word), when(one.time), prose(detail)]);
  showTable(byId("versions"), ["Version", "State", "When", "Detail"], rows, "No version has been loaded.");

  const points = model.history.filter((one) => one.lag_s !== null).map((one) => [one.version, 1000 * one.lag_s]);
  const versions = points.map(([version]) => version);
  plot(byId("freshness"), [{ tone: "good", points }, { tone: "good", points, dots: true }], {
    from: Math.min(...versions) - 0.5,
    to: Math.max(...versions) + 0.5,
    whole: true,
    label: String,
    otherwise: "No update has arrived since the server started.",
  });
}

function showPlacement(model, busy) {
  const largest = model.tables.toSorted((first, second) => second.bytes - first.bytes).slice(0, MAX_TABLES);
  const cut = largest.length < model.tables.length ? `; the largest ${MAX_TABLES} of ${model.tables.length}` : "";
  show(byId("table-bytes"), [`${bytes(model.table_bytes)} reserved${cut}`]);
  const tables = largest.map((one) => [prose(one.name), badge(one.tier), number(one.rows), bytes(one.bytes)]);
  showTable(byId("tables"), ["Name", "Tier", "Rows", "Size"], tables, "No table is lifted out of the graph.");

  const sessions = model.sessions.map((one, index) => [
    `${index}`,
    one.device + (one.device_bytes ? `, ${bytes(one.device_bytes)}` : ""),
    one.cpuset.length ? prose(ranges(one.cpuset)) : "any",
    number(one.threads),
    number(one.requests),
    number(one.rows / one.batches),
    busy[index] >= 0 ? `${Math.min(100, Math.round(100 * busy[index]))}%` : "–",
  ]);
  const headings = ["#", "Device", "CPUs", "Threads", "Requests", "Rows a batch", "Busy"];
  showTable(byId("sessions"), headings, sessions, "No session is running.");
}

function ranges(cpus) {
  const runs = [];
  for (const cpu of cpus) {
    if (runs.at(-1)?.[1] === cpu - 1) runs.at(-1)[1] = cpu;
    else runs.push([cpu, cpu]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(", ");
}
