// The form that runs a benchmark, the chosen model's results, and the drawing of one of them.

import { badge, byId, element, say, show, showFigures, showTable } from "./dom.js";
import { NONE, moment, number, span } from "./format.js";
import { plot } from "./plot.js";
import { call } from "./server.js";

const form = byId("benchmark");
const LABELS = { qps: "Requests a second", latency_ms: "Latency bound", duration_s: "Duration" };
const TONES = { valid: "good", running: "cool", cancelled: "" };

let model = null, stale = false, acting = false;
let listed = [], picked = null, shown = null; // every model's benchmarks, the id that the reader chose, and the one in full
let refreshes = 0;

const own = () => listed.filter((one) => one.request.model === model?.name);
const wanted = () => own().find((one) => one.id === picked) ?? own()[0];
const running = () => listed.find((one) => one.state === "running");
const verdict = ({ state, result }) => (result ? (result.valid ? "valid" : "invalid") : state);
const ms = (value) => span(value / 1000);

// The server names fields as its endpoint does. What it quotes is the user's own text.
const labelled = (text) =>
  text.replace(/"[^"]*"|\b(qps|latency_ms|duration_s)\b/g, (all, field) => LABELS[field] ?? all).replace(/^candidates/, "Candidates");

export function showBenchmarks(chosen, needsToken, isStale) {
  if (chosen?.name !== model?.name) clearRefusal();
  [model, stale] = [chosen, isStale];
  byId("token-field").hidden = !needsToken;
  draw();
}

export async function refreshBenchmarks() {
  const turn = ++refreshes, list = await call("benchmarks");
  if (turn !== refreshes) return; // a click has asked again meanwhile
  listed = list;
  const one = wanted();
  if (!one || (one.id === shown?.id && shown.state !== "running")) return;
  const found = await call(`benchmarks/${one.id}`);
  if (turn === refreshes) shown = found;
}

// A failure is left for the next poll to report.
const refreshNow = () => refreshBenchmarks().then(draw, draw);

function clearRefusal() {
  say(byId("refused"), "");
  for (const field of form.elements) field.removeAttribute("aria-invalid");
}

// The token stays in its field: it is never stored, and goes only with an action.
async function act(button, method, path, body) {
  if (button.ariaDisabled === "true") return;
  const token = byId("token").value.trim();
  acting = true;
  clearRefusal();
  draw();
  try {
    if (!/^[!-~]*$/.test(token)) throw new Error("a token has only printable ASCII characters, and no spaces");
    picked = (await call(path, { method, body, headers: token ? { authorization: `Bearer ${token}` } : {} })).id;
  } catch (error) {
    say(byId("refused"), labelled(error.message));
    form.elements[error.field]?.setAttribute("aria-invalid", true);
    form.elements[error.field]?.focus();
  }
  await refreshNow();
  acting = false;
  draw();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  act(byId("run"), "POST", "benchmarks", JSON.stringify({ model: model.name, ...Object.fromEntries(new FormData(form)) }));
});
form.addEventListener("input", () => {
  clearRefusal();
  draw();
});
byId("cancel").addEventListener("click", () => act(byId("cancel"), "DELETE", `benchmarks/${running().id}`));
byId("results").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  picked = target.value;
  refreshNow();
});

function draw() {
  const { scenario, qps, latency_ms } = form.elements, other = running()?.request.model;
  qps.disabled = scenario.value !== "server";
  latency_ms.disabled = scenario.value === "offline";
  // A button that is disabled or hidden would drop the keyboard's focus.
  byId("run").ariaDisabled = stale || acting || Boolean(running()) || model?.state !== "ready";
  byId("cancel").ariaDisabled = stale || acting;
  const cancellable = Boolean(running()) && other === model?.name;
  if (!cancellable && document.activeElement === byId("cancel")) byId("run").focus();
  byId("cancel").hidden = !cancellable;
  say(byId("busy"), running() && !cancellable ? `A benchmark of "${other}" is running, and only one runs at a time.` : "");
  showResults();
  byId("outcome").hidden = !shown || shown.id !== wanted()?.id;
  if (byId("outcome").hidden) return;
  showOutcome(shown);
  showPlots(shown);
}

function showResults() {
  const rows = own().map((one) => {
    const { id, request, result, versions: [first, last] } = one, bound = result?.latency_bound_ms ?? request.latency_ms;
    const attributes = { type: "button", class: "link", value: id, "data-key": id, "aria-pressed": one === wanted() };
    return [
      element("button", attributes, [moment(one.started_at)]),
      badge(verdict(one), TONES[verdict(one)] ?? "bad"),
      first === last ? `${first}` : `${first} to ${last}`,
      request.scenario + (request.scenario === "server" && !request.qps ? ", peak" : ""),
      number(result?.qps),
      ms(result?.latency_ms.p99),
      bound ? `${number(bound)} ms` : NONE,
    ];
  });
  const headings = ["Started, UTC", "Result", "Version", "Scenario", "Requests a second", "p99", "Bound"];
  showTable(byId("results"), headings, rows, "This model has had no benchmark since the server started.");
}

function doing({ phase, target_qps, planned_s, elapsed_s }) {
  const rate = target_qps ? ` at ${number(target_qps)} a second` : "", left = Math.ceil(planned_s - elapsed_s);
  if (!planned_s) return phase + rate;
  return `${phase}${rate}, ${left > 0 ? `${left} s left` : "finishing"}${phase === "searching" ? " in this trial" : ""}`;
}

function showOutcome(benchmark) {
  const { state, request, progress, result, error } = benchmark, word = stale && state === "running" ? "unknown" : verdict(benchmark);
  byId("verdict").className = `badge ${TONES[word] ?? "bad"}`;
  show(byId("verdict"), [word]);
  const detail = state === "running" ? doing(progress) : error ?? result?.reasons.join("; ");
  show(byId("doing"), [`${request.scenario} scenario${detail ? `: ${labelled(detail)}` : ""}`]);

  const { average } = progress;
  let figures = [];
  if (result) {
    const peak = result.valid && result.search.length;
    figures = [
      [peak ? "Peak, a second" : "Requests a second", number(peak ? result.target_qps : result.qps)],
      ["Candidates a second", number(result.candidates_per_s)],
      ...["p50", "p90", "p99"].map((name) => [name, ms(result.latency_ms[name])]),
      ["Answered", number(result.requests.answered)],
      ["Failed or lost", number(result.requests.errors + result.requests.lost)],
    ];
  } else if (average && state === "running") {
    figures = [["Requests a second", number(average.qps)], ["p50", ms(average.p50_ms)], ["p99", ms(average.p99_ms)]];
  }
  showFigures(byId("result"), figures);
  const stages = Object.entries(result?.stages_ms ?? {}).map(([name, value]) => `${name.replace("_", " ")} ${ms(value)}`);
  const notes = result
    ? [`Mean time by stage: ${stages.join(", ")}.`, ...result.notes.map((note) => `Note: ${labelled(note)}.`), result.disclaimer]
    : [];
  show(byId("notes"), notes.map((note) => element("li", {}, [note])));
}

function showPlots({ series, result, state }) {
  const line = (name, tone, figure) =>
    ({ name, tone, points: series.map((moment) => [moment.time_s, moment.qps || figure === "qps" ? moment[figure] : NaN]) });
  const axis = {
    from: 0,
    to: series.at(-1)?.time_s,
    whole: true,
    label: (seconds) => `${seconds} s`,
    otherwise: state === "running" ? "Getting ready." : "Nothing was measured.",
  };
  plot(byId("run-throughput"), [line("answered", "cool", "qps")], axis);
  plot(byId("run-latency"), [line("p50", "good", "p50_ms"), line("p99", "warm", "p99_ms")], axis);

  byId("search").hidden = !result?.search.length;
  if (!result?.search.length) return;
  // An overloaded trial would flatten the others, so it is drawn at the top.
  const bound = result.latency_bound_ms, to = 1.05 * Math.max(...result.search.map((trial) => trial.qps));
  const marks = (valid) =>
    result.search.filter((trial) => trial.valid === valid).map((trial) => [trial.qps, Math.min(trial.p99_ms, 4 * bound)]);
  plot(byId("trials"), [
    { name: "valid", tone: "good", points: marks(true), dots: true },
    { name: `invalid, shown up to ${number(4 * bound)} ms`, tone: "bad", points: marks(false), dots: true },
    { name: "bound", tone: "warm", points: [[0, bound], [to, bound]], dashed: true },
  ], { from: 0, to, label: number });
}
