// The form that runs a benchmark, and the drawing of the server's latest one, whoever started it.

import { byId, call, element, number, say, show, showFigures, span } from "./dom.js";
import { plot } from "./plot.js";

const form = byId("benchmark");
let model = null, latest = null, acting = false, actions = 0;

export function chooseModel(chosen, needsToken) {
  model = chosen;
  byId("token-field").hidden = !needsToken;
  draw();
}

export async function refreshBenchmark() {
  const before = actions, [newest] = await call("benchmarks");
  const settled = newest && newest.id === latest?.id && latest.state !== "running";
  const found = settled ? latest : newest ? await call(`benchmarks/${newest.id}`) : null;
  if (before === actions) latest = found; // otherwise a click has brought newer news meanwhile
}

// The token stays in its field: it is never stored, and goes only with an action.
async function act(method, path, body) {
  const token = byId("token").value.trim();
  acting = true;
  draw();
  try {
    if (!/^[!-~]*$/.test(token)) throw new Error("a token has only printable ASCII characters, and no spaces");
    latest = await call(path, { method, body, headers: token ? { authorization: `Bearer ${token}` } : {} });
    say(byId("refused"), "");
  } catch (error) {
    say(byId("refused"), error.message);
  }
  acting = false;
  actions++;
  draw();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  act("POST", "benchmarks", JSON.stringify({ model: model.name, ...Object.fromEntries(new FormData(form)) }));
});
form.addEventListener("change", draw);
byId("cancel").addEventListener("click", () => act("DELETE", `benchmarks/${latest.id}`));

function draw() {
  const running = latest?.state === "running", { scenario, qps, latency_ms } = form.elements;
  qps.disabled = scenario.value !== "server";
  latency_ms.disabled = scenario.value === "offline";
  byId("run").disabled = acting || running || model?.state !== "ready";
  byId("cancel").hidden = !running;
  byId("cancel").disabled = acting;
  byId("outcome").hidden = !latest;
  if (!latest) return;
  showOutcome(latest);
  showPlots(latest);
}

function showOutcome({ state, request, progress, result, error }) {
  const word = result ? (result.valid ? "valid" : "invalid") : state;
  byId("verdict").className = `badge ${{ valid: "good", running: "cool", cancelled: "" }[word] ?? "bad"}`;
  show(byId("verdict"), [word]);
  const phase = progress.phase + (progress.target_qps ? ` at ${number(progress.target_qps)} a second` : "");
  const detail = state === "running" ? phase : error ?? result?.reasons.join("; ");
  show(byId("doing"), [`${request.model}, ${request.scenario} scenario${detail ? `: ${detail}` : ""}`]);

  const ms = (value) => span(value / 1000), { average } = progress;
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
    ? [`Mean time by stage: ${stages.join(", ")}.`, ...result.notes.map((note) => `Note: ${note}.`), result.disclaimer]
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
