// Rates and percentiles, from the difference between two readings of the server's counters.

const WINDOW_S = 120;

// As Prometheus estimates it: linear within a bucket.
function percentile(bounds, counts, share) {
  let rank = share * counts.reduce((sum, count) => sum + count, 0);
  for (const [bucket, count] of counts.entries()) {
    if (count && rank <= count) {
      const low = bounds[bucket - 1] ?? 0, high = bounds[bucket] ?? low;
      return 1000 * (low + ((high - low) * rank) / count);
    }
    rank -= count;
  }
  return NaN;
}

function between(before, after, seconds, bounds) {
  const answered = after.answered - before.answered, failed = after.failed - before.failed;
  if (answered < 0 || failed < 0 || seconds <= 0) return {}; // the server has restarted
  const counts = after.buckets.map((count, bucket) => count - before.buckets[bucket]);
  const [p50, p99] = [0.5, 0.99].map((share) => percentile(bounds, counts, share));
  return { qps: answered / seconds, failed: failed / seconds, p50, p99 };
}

// Gives, by model name, {time, totals, samples, busy} with the samples of the last WINDOW_S seconds.
export function advance(earlier, data) {
  return new Map(data.models.map((model, index) => {
    const before = earlier.get(model.name), totals = data.traffic[index], time = data.now;
    const spent = model.sessions.map((session) => session.busy_s);
    if (!before) return [model.name, { time, totals, spent, samples: [], busy: [] }];
    const seconds = time - before.time;
    const [live, benchmark] = ["live", "benchmark"].map((kind) =>
      between(before.totals[kind], totals[kind], seconds, data.bounds_s));
    const kept = before.samples.filter((sample) => sample.time > time - WINDOW_S && sample.time < time);
    const busy = spent.map((total, session) => (total - before.spent[session]) / seconds);
    return [model.name, { time, totals, spent, samples: [...kept, { time, live, benchmark }], busy }];
  }));
}
