// Rates and percentiles, from the differences between readings of the server's counters.

import { sum } from "./format.js";

const KEPT_S = 120;
export const RECENT_S = 5;
const LONGEST_STEP_S = 4;

// Oldest first. A reading is `joined` to the one before unless the server was silent or restarted between them.
let readings = [], boundsS = [];

export function record(data, afterSilence) {
  const last = readings.at(-1), time = data.now;
  const joined = !afterSilence && last?.startedAt === data.started_at && time - last.time <= LONGEST_STEP_S;
  const models = new Map(data.models.map(({ name, sessions, item_store: store }, index) => [name, {
    ...data.traffic[index],
    busy: sessions.map((session) => session.busy_s),
    itemStore: store && { hits: store.hits, misses: store.misses },
  }]));
  const routes = new Map(data.routes.map((route) => [route.name, armCounters(route)]));
  readings = readings.filter((reading) => reading.time > time - KEPT_S && reading.time < time);
  readings.push({ time, joined, startedAt: data.started_at, models, routes, unknownModel: data.unknown_model });
  boundsS = data.bounds_s;
}

// By arm, in the route's order, with the same names as a model's counters have.
export function armCounters(route) {
  const counted = (distribution) => ({ counts: distribution?.counts ?? [], sum: distribution?.sum ?? 0 });
  return Object.fromEntries(route.arms.map((arm) => [`${arm.role} ${arm.model}`, {
    answered: arm.answered,
    causes: arm.failed,
    buckets: arm.latency_s.counts,
    diverted: arm.diverted,
    dropped: arm.dropped,
    scores: Object.fromEntries(Object.entries(arm.scores).map(([output, scores]) => [output, counted(scores)])),
    difference: counted(arm.score_difference),
    overlap: counted(arm.top_ten_overlap),
  }]));
}

// What each counter has gained, in the same nested form. A counter that `before` lacks began at zero.
export function gain(before, after) {
  if (typeof after === "number") return after - (before ?? 0);
  if (Array.isArray(after)) return after.map((one, index) => gain(before?.[index], one));
  return Object.fromEntries(Object.entries(after).map(([name, one]) => [name, gain(before?.[name], one)]));
}

// As Prometheus estimates it: linear within a bucket.
export function percentile(bounds, counts, share) {
  let rank = share * sum(counts);
  for (const [bucket, count] of counts.entries()) {
    if (count && rank <= count) {
      const low = bounds[bucket - 1] ?? Math.min(0, bounds[0]), high = bounds[bucket] ?? low;
      return low + ((high - low) * rank) / count;
    }
    rank -= count;
  }
  return NaN;
}

// The figures of counts that were gained in `seconds`. Rates are for a second, and latencies in seconds.
export function rates({ answered, causes, buckets }, seconds) {
  const failed = sum(causes);
  if (answered < 0 || failed < 0) return {}; // the model was unloaded, and its counters began again
  const [p50, p99] = [0.5, 0.99].map((share) => percentile(boundsS, buckets, share));
  return {
    qps: (answered + failed) / seconds,
    answered: answered / seconds,
    failed: failed / seconds,
    failing: failed / (answered + failed),
    causes: Object.fromEntries(Object.entries(causes).map(([cause, count]) => [cause, count / seconds])),
    p50,
    p99,
  };
}

function between(first, last, pick, figures) {
  const before = first && pick(first), after = last && pick(last);
  return before && after && first !== last ? figures(gain(before, after), last.time - first.time) : {};
}

// The figures of the last few seconds. `pick` takes the counters from a reading.
export function recent(pick, figures = rates) {
  const last = readings.at(-1);
  let first = readings.length - 1;
  while (first > 0 && readings[first].joined && pick(readings[first - 1]) && last.time - readings[first].time < RECENT_S) {
    first--;
  }
  return between(readings[first], last, pick, figures);
}

// [time, figures] for each reading. After a silence the figures are empty, which leaves a gap in a plot.
export const series = (pick) =>
  readings.map((reading, index) => [reading.time, reading.joined ? between(readings[index - 1], reading, pick, rates) : {}]);
