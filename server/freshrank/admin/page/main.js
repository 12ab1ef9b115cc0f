// Polls the server while the page is in view. What is chosen is in the address, after the #.

import { refreshBenchmarks, showBenchmarks } from "./benchmark.js";
import { badge, byId, element, link, say, show, showNotes } from "./dom.js";
import { moment, number } from "./format.js";
import { showModel, warningOf } from "./model.js";
import { noteBaselines, routeWarning, showRoute } from "./route.js";
import { call } from "./server.js";
import { recent, record } from "./traffic.js";

const POLL_MS = 1000, PATIENCE_MS = 2000;
let data = null, heardAt = 0, stale = false;

function chosenName() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1); // typed with a bare %
  }
}

function draw() {
  document.body.classList.toggle("stale", stale);
  byId("connection").className = `badge ${stale ? "bad" : data ? "good" : ""}`;
  show(byId("connection"), [stale ? "no answer" : data ? "live" : "connecting"]);
  if (!data) return;
  // The first choice goes into the address too, so that the page never moves to another model unasked.
  const first = data.routes[0] ?? data.models[0];
  if (!chosenName() && first) history.replaceState(null, "", link(first.name).hash);
  const name = chosenName(), [route, model] = [data.routes, data.models].map((all) => all.find((one) => one.name === name));
  const now = data.now + (stale ? (performance.now() - heardAt) / 1000 : 0);
  const strays = stale ? 0 : recent((reading) => reading.unknownModel).failed;
  showNotes(byId("notices"), [
    ["bad", stale && `The server has not answered since ${moment(data.now)} UTC. What is below is from then.`],
    ["warm", strays > 0 && `${number(strays)} requests a second are refused without reaching any model.`],
  ]);
  document.title = name ? `${name} · Freshrank` : "Freshrank";
  show(byId("release"), [data.version]);
  showChoices(name);
  say(byId("missing"), model || route ? "" : whyMissing(name));
  byId("route").hidden = !route;
  if (route) showRoute(route, now, stale);
  byId("model").hidden = !model;
  if (model) showModel(model, now, stale);
  showBenchmarks(model, data.needs_token, stale);
}

function whyMissing(name) {
  if (!name) return "There is no model yet. One will show here once its folder holds a version.";
  return `This server has no model "${name}". It may have been unloaded, or the address may be wrong.`;
}

function showChoices(chosen) {
  const choice = ({ name, state }, warning, kind = []) => {
    const marks = stale ? [badge("unknown")] : [badge(state), ...(warning ? [badge(warning, "warm")] : [])];
    return link(name, [element("b", {}, [name]), ...kind, ...marks], { "aria-current": name === chosen });
  };
  show(byId("models"), [
    ...data.routes.map((route) => choice(route, routeWarning(route), [badge("route", "cool")])),
    ...data.models.map((model) => choice(model, warningOf(model))),
  ]);
}

// A paused server keeps its connections open, so a late answer counts as none until it comes.
async function refresh() {
  const late = setTimeout(() => {
    stale = true;
    draw();
  }, PATIENCE_MS);
  try {
    [data] = await Promise.all([call("page/data"), refreshBenchmarks()]);
    record(data, stale);
    noteBaselines(data);
    [heardAt, stale] = [performance.now(), false];
  } catch {
    stale = true;
  }
  clearTimeout(late);
  draw();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("period").addEventListener("change", draw);
addEventListener("hashchange", draw);
addEventListener("resize", draw);
poll();
