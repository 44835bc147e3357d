// Events, the latest first.

import { h } from "../dom.js";
import { ago, empty, kindAndLink, table } from "./widgets.js";

const COLUMNS = {
  age: ["Age", (event) => ago(event.time), "number narrow"],
  object: ["Object", kindAndLink, "tight"],
  reason: ["Reason", (event) => event.reason, "tight"],
  message: ["Message", (event) => h("p.message", event.message), "wide"],
  by: ["By", (event) => event.by, "tight muted"],
};

export function eventTable(events, columns) {
  if (!events.length) return empty("No events yet");
  const chosen = columns.map((name) => COLUMNS[name]);
  return table(chosen, events.toReversed(), (event) => event.seq);
}
