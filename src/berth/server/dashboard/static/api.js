// Calls to the API, with this tab's token. Every failure is an `ApiError`, whose message is fit to show.

import { token } from "./token.js";

const TIMEOUT_MS = 10_000;

export class ApiError extends Error {
  /** `code` is the server's, or `Unreachable`. */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

export function get(path, query) {
  return call("GET", path, query);
}

export async function call(method, path, query, timeoutMs = TIMEOUT_MS) {
  return JSON.parse(await whole(target(path, query), { method }, timeoutMs));
}

/** A reply of one JSON value a line. */
export async function getLines(path, query) {
  const lines = (await whole(target(path, query), {}, TIMEOUT_MS)).split("\n");
  return lines.filter(Boolean).map((line) => JSON.parse(line));
}

/** A reply's text as it comes. The first piece is empty, and says that the reply has begun. */
export async function* stream(path, query, signal) {
  const response = await open(target(path, query), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  yield "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    yield value;
  }
}

/** Trade the code in a link from `berth ui` for its token. */
export async function redeem(code) {
  const headers = { "Berth-Code": encodeURIComponent(code) };
  return JSON.parse(await whole("sign-in", { method: "POST", headers }, TIMEOUT_MS)).token;
}

function target(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return `/v1/${path}?${new URLSearchParams(given)}`;
}

async function whole(url, options, timeoutMs) {
  const response = await open(url, { ...options, signal: AbortSignal.timeout(timeoutMs) });
  return response.text().catch(unreachable);
}

/** With this tab's token, unless `options` has other headers. */
async function open(url, options) {
  const headers = { Authorization: `Bearer ${token()}` };
  const response = await fetch(url, { cache: "no-store", headers, ...options }).catch(unreachable);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.code ?? "Unreachable", error?.message ?? `The server answers with ${response.status}.`);
}

function unreachable(cause) {
  const slow = cause.name === "TimeoutError";
  throw new ApiError("Unreachable", slow ? "The server does not answer." : "The server is out of reach.");
}
