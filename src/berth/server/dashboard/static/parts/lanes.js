// A pool's workers, each as a lane along which the actors that it has held move off into the past.

import { get, stream } from "../api.js";
import { h } from "../dom.js";
import { count, duration, now, percent } from "../format.js";
import { follow } from "../live.js";
import { badge, objectLink } from "./widgets.js";

const MIN_WINDOW_MS = 1000;
const WINDOW_MS = 30_000;
const MAX_STAYS = 200;
const MAX_LANES = 100;
const COLOURS = [
  "oklch(0.62 0.13 255)",
  "oklch(0.62 0.11 185)",
  "oklch(0.62 0.14 305)",
  "oklch(0.68 0.13 85)",
  "oklch(0.62 0.12 220)",
  "oklch(0.62 0.14 345)",
  "oklch(0.62 0.13 140)",
  "oklch(0.62 0.14 280)",
];

/** Who has been on which worker since this was made. It watches, since most stays are shorter than a poll. */
export class Stays {
  #byWorker = new Map();
  #since = null;

  constructor() {
    this.close = follow(
      (signal) => this.#watch(signal),
      () => this.#endAll(),
    );
  }

  get windowMs() {
    return Math.min(Math.max(now() - (this.#since ?? now()), MIN_WINDOW_MS), WINDOW_MS);
  }

  of(worker) {
    return (this.#byWorker.get(worker) ?? []).filter((stay) => (stay.to ?? Infinity) > now() - this.windowMs);
  }

  async #watch(signal) {
    const { pools, revision } = await get("occupancy");
    this.#since ??= now();
    for (const worker of pools.flatMap((pool) => pool.busy)) this.#note(worker);
    let rest = "";
    for await (const text of stream("watch/workers", { revision }, signal)) {
      const lines = (rest + text).split("\n");
      rest = lines.pop();
      for (const line of lines.filter(Boolean)) this.#note(JSON.parse(line).object);
    }
    throw new Error("The watch has ended.");
  }

  #note({ metadata: { name }, status }) {
    const [stays, actor] = [this.of(name), status?.actor];
    const last = stays.at(-1)?.to === null ? stays.at(-1) : null;
    if (last?.actor === actor || Number(name.split("-").at(-1)) >= MAX_LANES) return;
    if (last) last.to = now();
    if (actor) stays.push({ actor, from: now(), to: null });
    this.#byWorker.set(name, stays.slice(-MAX_STAYS));
  }

  /** Nothing is known of the time in which the watch is down, so nothing is drawn for it. */
  #endAll() {
    for (const name of this.#byWorker.keys()) this.#note({ metadata: { name } });
  }
}

/** The workers in use, lately or now, and free ones up to `atLeast`. */
export function lanes({ pool, busy }, stays, { atLeast, atMost = MAX_LANES }) {
  const taken = new Map(busy.map((worker) => [worker.metadata.name, worker.status]));
  const workerName = (_, index) => `${pool.metadata.name.toLowerCase()}-${index}`;
  const first = Array.from({ length: Math.min(pool.status.workers, MAX_LANES) }, workerName);
  const worthy = first.filter((name, index) => index < atLeast || taken.has(name) || stays.of(name).length);
  const shown = [...new Set([...worthy, ...taken.keys()])].slice(0, atMost);
  const hidden = pool.status.workers - shown.length;
  const hiddenBusy = pool.status.busy - shown.filter((name) => taken.has(name)).length;
  return h(
    "div.lanes",
    shown.map((name) => lane(name, taken.get(name), stays)),
    h(
      "div.lane.axis",
      h("span.more", hidden > 0 && `${count(hidden)} more, ${hiddenBusy ? `${count(hiddenBusy)} busy` : "all free"}`),
      shown.length > 0 && h("span.ticks", h("span", `${duration(stays.windowMs)} ago`), h("span", "now")),
    ),
  );
}

function lane(name, status, stays) {
  const [end, span, held] = [now(), stays.windowMs, stays.of(name)];
  const bar = ({ actor, from, to }) => {
    const start = Math.max(from, end - span);
    const [left, width] = [percent(start - end + span, span), percent((to ?? end) - start, span)];
    const style = { left, width, color: colourOf(actor) };
    return h("span.bar", { key: from, title: actor, style }, h("span", actor.split("/")[1]));
  };
  const actors = held.slice(-10).map(({ actor }) => actor);
  const lately = held.length ? `Lately: ${actors.join(", ")}` : "No actor lately";
  return track(name, lately, held.map(bar), status ? tenant(status) : h("span.tenant.muted", "free"));
}

/** One row of a chart over time. `spoken` says what its bars show. */
export function track(name, spoken, bars, after) {
  const drawn = h("span.track", { role: "img", "aria-label": spoken }, bars);
  return h("div.lane", { key: name }, h("span.name", name), drawn, after);
}

function tenant({ actor, state, node }) {
  const link = objectLink("Actor", ...actor.split("/"), { item: true });
  return h("span.tenant", link, badge(state), h("span.muted", node));
}

/** An actor keeps its colour as it moves. */
function colourOf(actor) {
  return COLOURS[[...actor].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 9973, 0) % COLOURS.length];
}
