// The latest events.

import { getLines } from "../api.js";
import { h } from "../dom.js";
import { eventTable } from "../parts/events.js";

const EVENTS = 100;

export function eventsView({ scope }) {
  return {
    title: "Events",
    section: "events",
    scope,
    load: () => getLines("events", { namespace: scope, limit: EVENTS }),
    render: (events) => h("div.card", eventTable(events, ["age", "object", "reason", "message", "by"])),
  };
}
