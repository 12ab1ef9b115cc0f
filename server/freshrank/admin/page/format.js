// Figures as text. What is not a number is shown as a dash.

export const NONE = "–";

export function number(value) {
  if (!Number.isFinite(value)) return NONE;
  return value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

export const percent = (share) => (Number.isFinite(share) ? `${number(100 * share)}%` : NONE);

export function span(seconds) {
  if (!Number.isFinite(seconds)) return NONE;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return `${number(Math.max(0, seconds) / size)} ${unit}`;
}

// As `freshrank inspect` writes a size.
export function bytes(count) {
  if (count < 1000) return count === 1 ? "1 byte" : `${count} bytes`;
  const power = Math.min(5, Math.floor(Math.log10(count) / 3));
  const digits = { minimumFractionDigits: 1, maximumFractionDigits: 1, roundingMode: "halfEven" };
  return `${(count / 1000 ** power).toLocaleString("en", digits)} ${["kB", "MB", "GB", "TB", "PB"][power - 1]}`;
}

// In UTC, as `freshrank history` writes a time.
export const moment = (seconds) => new Date(1000 * seconds).toISOString().slice(0, 19).replace("T", " ");

export const sum = (counts) => Object.values(counts).reduce((total, count) => total + count, 0);

// The counts by name, largest first, as in "overloaded 40, deadline 2".
export const breakdown = (counts, format = number) =>
  Object.entries(counts)
    .filter(([, count]) => count > 0)
    .sort(([, first], [, second]) => second - first)
    .map(([name, count]) => `${name.replaceAll("_", " ")} ${format(count)}`)
    .join(", ");
