// Polls the server while the page is in view. The chosen model is in the address, after the #.

import { chooseModel, refreshBenchmark } from "./benchmark.js";
import { byId, call, show } from "./dom.js";
import { showModel, showModels } from "./model.js";
import { advance } from "./traffic.js";

const POLL_MS = 1000;
let data = null, traffic = new Map();

function draw() {
  if (!data) return;
  const named = (model) => `#${encodeURIComponent(model.name)}` === location.hash;
  const chosen = data.models.find(named) ?? data.models[0];
  show(byId("release"), [data.version]);
  byId("empty").hidden = Boolean(chosen);
  byId("model").hidden = !chosen;
  showModels(data.models, chosen);
  if (chosen) showModel(chosen, traffic.get(chosen.name));
  chooseModel(chosen, data.needs_token);
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

async function refresh() {
  let connected = true;
  try {
    [data] = await Promise.all([call("page/data"), refreshBenchmark()]);
    traffic = advance(traffic, data);
  } catch {
    connected = false;
  }
  document.body.classList.toggle("stale", !connected);
  byId("connection").className = `badge ${connected ? "good" : "bad"}`;
  show(byId("connection"), [connected ? "live" : "no answer"]);
  draw();
}

addEventListener("hashchange", draw);
addEventListener("resize", draw);
poll();
