// What the chosen model keeps beside its weights: feature sets, remote rows, the item store and the prediction log.

import { byId, prose, say, showFigures, showTable } from "./dom.js";
import { NONE, breakdown, bytes, number, percent, span, sum } from "./format.js";
import { recent } from "./traffic.js";

const standingRefusal = (set) => set.refusals.findLast((refusal) => refusal.version > set.version);

// The problems of these parts, each as a sentence.
export function partProblems({ features, remote, prediction_log: log }) {
  const ofFeatures = features.flatMap((set) => {
    const refusal = standingRefusal(set), start = `The features of "${set.key}": `;
    return [set.reason && start + set.reason, refusal && `${start}version ${refusal.version} is refused: ${refusal.reason}`];
  });
  const ofRemote = remote.map((one) => one.problem && `The last fetch of ${one.part} failed: ${one.problem}`);
  return [...ofFeatures, ...ofRemote, log?.problem && `The prediction log is dropping rows: ${log.problem}`].filter(Boolean);
}

export function showParts(model, now, stale) {
  showFeatures(model.features, now);
  showRemote(model.remote);
  showItemStore(model, stale);
  showLog(model.prediction_log);
}

function showFeatures(sets, now) {
  byId("features-card").hidden = !sets.length;
  const rows = sets.map((set) => [
    prose(set.key),
    `${set.version ?? NONE}`,
    set.served_at ? span(now - set.served_at) : NONE,
    span(set.update_lag_s),
    number(set.keys),
    bytes(set.bytes),
    number(set.unknown_keys),
    prose(set.columns.join(", ")),
  ]);
  const headings = ["Key", "Version", "Serving for", "Commit to serving", "Keys", "Size", "Unknown keys", "Fills"];
  showTable(byId("features"), headings, rows, "");
}

function showRemote(parts) {
  byId("remote-card").hidden = !parts.length;
  const rows = parts.map((one) => [
    prose(one.part),
    prose(one.store),
    `${one.base}`,
    bytes(one.changed_bytes),
    percent(one.hits / (one.hits + one.misses)),
    `${bytes(one.cached_bytes)} of ${bytes(one.limit_bytes)}`,
    one.fetches ? span(one.fetch_s / one.fetches) : NONE,
    number(one.failures),
  ]);
  const headings = ["Part", "Store", "Base", "Changed since", "Hit rate", "Cached", "Mean fetch", "Failed fetches"];
  showTable(byId("remote"), headings, rows, "");
}

function showItemStore({ name, item_store: store }, stale) {
  byId("items-card").hidden = !store;
  if (!store) return;
  const hitRate = ({ hits, misses }) => percent(hits / (hits + misses));
  const lately = stale ? {} : recent((reading) => reading.models.get(name)?.itemStore, (gains) => gains);
  showFigures(byId("items"), store.why_off ? [] : [
    ["Hit rate, lately", hitRate(lately)],
    ["Hit rate, in all", hitRate(store)],
    ["Items", number(store.entries)],
    ["Size", bytes(store.bytes)],
  ]);
  const skipped = store.skipped ? ` Ranking the catalogue has skipped ${number(store.skipped)} items with unknown ids.` : "";
  say(byId("items-note"), (store.why_off ? `Nothing is kept: ${store.why_off}.` : `It may grow to ${bytes(store.limit_bytes)}.`) + skipped);
}

function showLog(log) {
  byId("log-card").hidden = !log;
  if (!log) return;
  const dropped = sum(log.dropped_rows);
  showFigures(byId("log"), [
    ["Rows written", number(log.written_rows)],
    ["Rows waiting", number(log.pending_rows)],
    ["Rows dropped", number(dropped), dropped ? "bad" : ""],
    ["Files", number(log.written_files)],
  ]);
  const place = log.location ? `Written to ${log.location}.` : "It has been turned off.";
  say(byId("log-note"), dropped ? `${place} Dropped, by cause: ${breakdown(log.dropped_rows)}.` : place);
}
