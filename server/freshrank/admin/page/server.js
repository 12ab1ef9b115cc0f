// Calls to the admin port.

const TIMEOUT_MS = 15000;

// A refusal is thrown with the server's text, and with the `field` that it is about, if any.
export async function call(path, options = {}) {
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error ?? response.statusText), { field: body.field });
  return body;
}
