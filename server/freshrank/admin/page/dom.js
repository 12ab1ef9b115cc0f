// Building and formatting. Strings only ever become text nodes, since names and reasons come from users' files.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}

export const element = (tag, attributes = {}, children = []) =>
  filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, children = []) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (word) => element("span", { class: `badge ${word}` }, [word]);

export const prose = (text) => element("span", { class: "prose" }, [text]);

// Leaves what has not changed alone, so that a reader keeps their selection and focus.
export function show(node, children) {
  const next = filled(node.cloneNode(false), {}, children);
  if (!node.isEqualNode(next)) node.replaceChildren(...next.childNodes);
}

export function say(node, text) {
  node.hidden = !text;
  show(node, text ? [text] : []);
}

export function showTable(node, headings, rows, otherwise) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, [cell])));
  const parts = [element("thead", {}, [line("th", headings)]), element("tbody", {}, rows.map((row) => line("td", row)))];
  show(node, [rows.length ? element("table", {}, parts) : element("p", { class: "dim" }, [otherwise])]);
}

export function showFigures(node, pairs) {
  show(node, pairs.map(([name, value]) => element("div", {}, [element("dt", {}, [name]), element("dd", {}, [value])])));
}

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  return value.toLocaleString("en", Math.abs(value) < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
}

export function span(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [0.001, "ms"];
  return `${number(Math.max(0, seconds) / size)} ${unit}`;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const TIMEOUT_MS = 15000;

export async function call(path, options = {}) {
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error ?? response.statusText);
  return body;
}
