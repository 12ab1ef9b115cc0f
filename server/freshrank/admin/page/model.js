// Everything about the chosen model but its benchmarks.

import { badge, byId, prose, show, showFigures, showNotes, showTable } from "./dom.js";
import { NONE, breakdown, bytes, moment, number, percent, span, sum } from "./format.js";
import { partProblems, showParts } from "./parts.js";
import { plot, plotOverTime } from "./plot.js";
import { RECENT_S, recent, series } from "./traffic.js";

const MAX_TABLES = 500;

const counters = (model, kind) => (reading) => reading.models.get(model.name)?.[kind];

// The last refusal of a version newer than the one that serves. Older ones have been put right.
const standingRefusal = (model) => model.refusals.findLast((refusal) => refusal.version > model.version);

// A word or two for a model that serves but needs a look.
export function warningOf(model) {
  if (model.state !== "ready") return "";
  if (standingRefusal(model)) return `version ${standingRefusal(model).version} refused`;
  if (recent(counters(model, "live")).failed > 0) return "errors";
  return model.reason || partProblems(model).length ? "problem" : "";
}

export function showModel(model, now, stale) {
  const live = stale ? {} : recent(counters(model, "live"));
  const refusal = model.state === "ready" && standingRefusal(model);
  showNotes(byId("problem"), [
    ["bad", model.reason],
    ["bad", live.failed > 0 &&
      `${percent(live.failing)} of requests failed in the last ${RECENT_S} s. A second, by cause: ${breakdown(live.causes)}.`],
    ["warm", refusal && `Version ${refusal.version} is refused, so version ${model.version} serves: ${refusal.reason}`],
    ...partProblems(model).map((problem) => ["warm", problem]),
  ]);
  showFigures(byId("figures"), [
    ["Version", `${model.version ?? NONE}`],
    ["Serving for", model.served_at && !stale ? span(now - model.served_at) : NONE],
    ["Commit to serving", span(model.update_lag_s)],
    ["Requests a second", number(live.qps)],
    ["Error rate", percent(live.failing), live.failed > 0 ? "bad" : ""],
    ["p99 latency", span(live.p99)],
    ["Queued", stale ? NONE : number(model.queued_requests)],
    ["Refused versions", number(model.refused_versions)],
    ["Unknown ids", number(sum(model.unknown_ids))],
  ]);
  showTraffic(model, now);
  showVersions(model);
  showParts(model, now, stale);
  showSignature(model);
  showTables(model);
  showSessions(model, stale ? {} : recent(counters(model, "busy"), (gains, seconds) => gains.map((one) => one / seconds)));
}

function showTraffic(model, now) {
  const [live, benchmark] = ["live", "benchmark"].map((kind) => series(counters(model, kind)));
  const line = (name, tone, samples, figure, scale = 1) =>
    ({ name, tone, points: samples.map(([time, figures]) => [time, scale * figures[figure]]) });
  const present = (one) => one.points.some(([, value]) => value > 0);
  const others = [line("benchmark", "cool", benchmark, "answered"), line("failed", "bad", live, "failed")];
  plotOverTime(byId("throughput"), [line("answered", "good", live, "answered"), ...others.filter(present)], now);
  const latencies = [
    line("p50", "good", live, "p50", 1000),
    line("p99", "warm", live, "p99", 1000),
    line("benchmark p99", "cool", benchmark, "p99", 1000),
  ];
  plotOverTime(byId("latency"), latencies.filter(present), now);
}

function showVersions(model) {
  const served = new Map(model.history.map((one) => [one.version, one]));
  const refused = new Map(model.refusals.map((one) => [one.version, one]));
  const rows = [...new Set([...served.keys(), ...refused.keys()])].sort((a, b) => b - a).map((version) => {
    const one = served.get(version), refusal = refused.get(version);
    if (!one) return [`${version}`, badge("refused"), NONE, prose(`At ${moment(refusal.time)} UTC: ${refusal.reason}`)];
    const state = version === model.version ? "serving" : model.retained.includes(version) ? "retained" : "replaced";
    const details = [
      one.lag_s === null ? "found at the start" : `served after ${span(one.lag_s)}`,
      one.reloaded_at && `settings changed at ${moment(one.reloaded_at)} UTC`,
      refusal && `refused at ${moment(refusal.time)} UTC: ${refusal.reason}`,
    ];
    return [`${version}`, badge(state), moment(one.written), prose(details.filter(Boolean).join("; "))];
  });
  showTable(byId("versions"), ["Version", "State", "Published, UTC", "Detail"], rows, "No version has been loaded.");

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

function showSignature(model) {
  const row = (role, { name, datatype, shape }, traits = {}) => {
    const notes = Object.keys(traits).filter((trait) => traits[trait].includes(name));
    return [prose(name), badge(role), datatype, `[${shape.join(", ")}]`, notes.join(", ")];
  };
  const optional = model.inputs.filter((one) => one.optional).map((one) => one.name);
  const traits = { shared: model.shared_inputs, keyed: model.keyed_inputs, optional };
  const rows = [...model.inputs.map((one) => row("input", one, traits)), ...model.outputs.map((one) => row("output", one))];
  showTable(byId("signature"), ["Name", "Role", "Type", "Shape", "Notes"], rows, "No version has been loaded.");
}

function showTables(model) {
  const largest = model.tables.toSorted((first, second) => second.bytes - first.bytes).slice(0, MAX_TABLES);
  const rows = largest.map((one) => [prose(one.name), badge(one.tier), number(one.rows), bytes(one.bytes)]);
  showTable(byId("tables"), ["Name", "Tier", "Rows", "Size"], rows, "No table is lifted out of the graph.");
  const size = (tables) => sum(tables.map((one) => one.bytes)), inRam = size(model.tables.filter((one) => one.tier === "ram"));
  const cut = largest.length < model.tables.length ? `; the largest ${MAX_TABLES} of ${model.tables.length} are listed` : "";
  show(byId("table-bytes"), [rows.length ? `${bytes(size(model.tables))} in all${cut}` : ""]);
  show(byId("memory"), rows.length ? [
    `${bytes(model.table_bytes)} of RAM is reserved: ${bytes(inRam)} for the tables in that tier, and ` +
    `${bytes(Math.max(0, model.table_bytes - inRam))} for keys, indexes, retained versions and room for deltas.`,
  ] : []);
}

function showSessions(model, busy) {
  const rows = model.sessions.map((one, index) => [
    `${index}`,
    one.device + (one.device_bytes ? `, ${bytes(one.device_bytes)}` : ""),
    one.cpuset.length ? prose(ranges(one.cpuset)) : "any",
    number(one.threads),
    number(one.requests),
    number(one.rows / one.batches),
    busy[index] >= 0 ? `${Math.min(100, Math.round(100 * busy[index]))}%` : NONE,
  ]);
  const headings = ["#", "Device", "CPUs", "Threads", "Requests", "Rows a batch", "Busy"];
  showTable(byId("sessions"), headings, rows, "No session is running.");
}

function ranges(cpus) {
  const runs = [];
  for (const cpu of cpus) {
    if (runs.at(-1)?.[1] === cpu - 1) runs.at(-1)[1] = cpu;
    else runs.push([cpu, cpu]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join(", ");
}
