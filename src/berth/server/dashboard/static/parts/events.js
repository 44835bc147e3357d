// Events, the latest first.

import { h } from "../dom.js";
import { ago, empty, objectLink, table } from "./widgets.js";

const COLUMNS = {
  age: ["Age", (event) => ago(event.time), "number narrow"],
  object: ["Object", subject, "tight"],
  reason: ["Reason", (event) => event.reason, "tight"],
  message: ["Message", (event) => h("p.message", event.message), "wide"],
  by: ["By", (event) => event.by, "tight muted"],
};

export function eventTable(events, columns) {
  if (!events.length) return empty("No events yet");
  return table(
    columns.map((name) => COLUMNS[name]),
    events.toReversed(),
    (event) => event.seq,
  );
}

function subject({ kind, namespace, name }) {
  return [h("span.muted", `${kind} `), objectLink(kind, namespace, name, { item: true })];
}
