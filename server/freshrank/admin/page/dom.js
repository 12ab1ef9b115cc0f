// Building and updating the document. Strings only ever become text nodes, since names and reasons come from users' files.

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

export const badge = (word, tone = word) => element("span", { class: `badge ${tone}` }, [word]);

export const prose = (text) => element("span", { class: "prose" }, [text]);

export const link = (name, children = [name], attributes = {}) =>
  element("a", { href: `#${encodeURIComponent(name)}`, "data-key": name, ...attributes }, children);

// Changes only what differs, so that a reader keeps their focus, selection and scroll position.
// A child with a `data-key` stays the same node when others come or go before it.
export function show(node, children) {
  const wanted = [...filled(node.cloneNode(false), {}, children).childNodes];
  const identity = (child) => `${child.nodeName} ${child.dataset?.key ?? ""}`;
  const present = new Set(wanted.map(identity));
  for (const old of [...node.childNodes]) if (!present.has(identity(old))) old.remove();
  let old = node.firstChild;
  for (const next of wanted) {
    if (old && identity(old) === identity(next)) {
      update(old, next);
      old = old.nextSibling;
    } else {
      node.insertBefore(next, old);
    }
  }
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
}

function update(old, next) {
  if (old.isEqualNode(next)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = next.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) old.setAttribute(name, value);
  show(old, [...next.childNodes]);
}

export function say(node, text) {
  node.hidden = !text;
  show(node, text ? [text] : []);
}

// Each note is [tone, text]. Those with no text are left out.
export function showNotes(node, notes) {
  show(node, notes.filter(([, text]) => text).map(([tone, text]) => element("p", { class: `alert ${tone}` }, [text])));
}

// On a phone each row wraps, and a cell is then labelled by its `data-heading`.
export function showTable(node, headings, rows, otherwise) {
  const head = element("tr", {}, headings.map((heading) => element("th", { scope: "col" }, [heading])));
  const line = (cells) =>
    element("tr", {}, cells.map((cell, column) => element("td", { "data-heading": headings[column] }, [cell])));
  const parts = [element("thead", {}, [head]), element("tbody", {}, rows.map(line))];
  show(node, [rows.length ? element("table", { class: "rows" }, parts) : element("p", { class: "dim" }, [otherwise])]);
}

// Each figure is [name, value, tone?].
export function showFigures(node, figures) {
  show(node, figures.map(([name, value, tone = ""]) =>
    element("div", {}, [element("dt", {}, [name]), element("dd", { class: tone }, [value])])));
}
