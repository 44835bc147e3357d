// A workload's attempts, past and live: along one line of time for each slot, and as a table.

import { h } from "../dom.js";
import { count, duration, naturalOrder, now, percent, slotName, timeOfDay } from "../format.js";
import { track } from "./lanes.js";
import { ago, badge, card, empty, objectLink, table, toneOf } from "./widgets.js";

const MAX_SLOTS = 30;
const MAX_ROWS = 30;

/** An ending that is not here is a fault. */
const ENDINGS_BY_TONE = {
  done: ["Completed"],
  resting: ["Suspended", "Stopped", "Drained", "NodeLeft", "Resubmitted", "Unwatched"],
  waiting: ["Preempted", "Requeued"],
};

const COLUMNS = [
  ["Slot", (attempt) => attempt.slot, "tight"],
  ["Outcome", (attempt) => badge(attempt.outcome, attempt.tone), "tight"],
  ["Node", (attempt) => objectLink("Node", null, attempt.node), "tight"],
  ["Age", (attempt) => ago(attempt.beganAt ?? attempt.since), "number"],
  ["Lasted", (attempt) => length(attempt.to - attempt.from), "number"],
  ["Generation", (attempt) => attempt.generation, "number"],
  ["Message", (attempt) => attempt.message && h("p.message", attempt.message), "wide"],
  ["Attempt", (attempt) => h("span.id", attempt.attempt), "tight"],
];

export function attemptsCard(history, instances) {
  const attempts = merged(history, instances);
  if (!attempts.length) return card("Attempts", null, empty("It has not run yet"));
  const latest = attempts.toSorted((one, other) => other.to - one.to || one.from - other.from).slice(0, MAX_ROWS);
  const note = latest.length < attempts.length && `The latest ${MAX_ROWS} of ${count(attempts.length)}`;
  const rows = table(COLUMNS, latest, ({ attempt }) => attempt);
  return card("Attempts", h("span.muted", note), chart(attempts), rows);
}

function merged(history, instances) {
  const end = now();
  const past = history.map((each) => ({
    ...each,
    from: Date.parse(each.beganAt),
    to: Date.parse(each.endedAt),
    outcome: each.reason,
    tone: toneOf(each.reason, ENDINGS_BY_TONE, "bad"),
  }));
  const live = instances.map((each) => ({
    ...each,
    from: Math.min(Date.parse(each.since), end),
    to: end,
    outcome: each.state,
    tone: toneOf(each.state),
    message: each.exclusiveCpus && `On exclusive CPUs ${each.exclusiveCpus}.`,
  }));
  // A lost attempt may be among both, and its live side is the newer.
  const byId = new Map([...past, ...live].map((each) => [each.attempt, each]));
  return [...byId.values()].map((each) => ({ ...each, slot: slotName(each) }));
}

function chart(attempts) {
  const start = attempts.reduce((earliest, { from }) => Math.min(earliest, from), Infinity);
  const end = attempts.reduce((latest, { to }) => Math.max(latest, to), start + 1);
  const bar = ({ attempt, from, to, outcome, tone, node }) => {
    const style = { left: percent(from - start, end - start), width: percent(to - from, end - start) };
    const title = `${outcome} on ${node}, ${length(to - from)}`;
    return h("span.bar", { key: attempt, class: tone, style, title }, h("span", `${outcome} on ${node}`));
  };
  const lane = ([slot, own]) => track(slot, own.map(({ outcome }) => outcome).join(", "), own.map(bar));
  const slots = [...Map.groupBy(attempts, ({ slot }) => slot)].sort(([one], [other]) => naturalOrder(one, other));
  const tick = (time) => h("span", now() - time < 1000 ? "now" : timeOfDay(time));
  const more = slots.length > MAX_SLOTS && `${count(slots.length - MAX_SLOTS)} more`;
  return h(
    "div.lanes.timeline",
    slots.slice(0, MAX_SLOTS).map(lane),
    h("div.lane.axis", h("span.more", more), h("span.ticks", tick(start), tick((start + end) / 2), tick(end))),
  );
}

function length(milliseconds) {
  return milliseconds < 1000 ? `${milliseconds}ms` : duration(milliseconds);
}
