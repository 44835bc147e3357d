// The small parts that views are made of.

import { h } from "../dom.js";
import { age, percent } from "../format.js";
import { amended, objectHref } from "../place.js";
import { icon } from "./icons.js";

const STATES_BY_TONE = {
  good: ["Running", "Ready"],
  done: ["Succeeded"],
  busy: ["Starting", "Stopping", "Resuming", "Suspending"],
  waiting: ["Pending"],
  bad: ["Failed", "Crashed", "Unresponsive"],
  frozen: ["Frozen"],
  resting: ["Suspended"],
};

export function toneOf(word, wordsByTone = STATES_BY_TONE, otherwise = "unknown") {
  return Object.keys(wordsByTone).find((tone) => wordsByTone[tone].includes(word)) ?? otherwise;
}

export function badge(text, tone = toneOf(text)) {
  return h("span.badge", { class: tone }, icon(tone), text);
}

/** An object's state, and its reason if that says more. */
export function condition({ state, reason }) {
  return h("span.condition", badge(state), reason !== state && reason && h("span.reason", reason));
}

/** `item` marks the link that stands for its row, among which `j` and `k` move. */
export function objectLink(kind, namespace, name, { item = false } = {}) {
  const prefix = namespace && namespace !== "default" && h("span.muted", `${namespace}/`);
  return h("a", { href: objectHref(kind, namespace, name), class: item && "item" }, prefix, name);
}

export function itemLink({ kind, metadata }) {
  return objectLink(kind, metadata.namespace, metadata.name, { item: true });
}

/** An item's link, after its kind. */
export function kindAndLink({ kind, namespace, name }) {
  return [h("span.muted", `${kind} `), objectLink(kind, namespace, name, { item: true })];
}

export function identity({ metadata }) {
  return `${metadata.namespace}/${metadata.name}`;
}

export function ago(time) {
  return time && h("time", { datetime: time, title: new Date(time).toLocaleString() }, age(time));
}

/** A message of the server's, in which `this` is a command. */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function card(title, aside, ...body) {
  return h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), ...body);
}

export function empty(title, hint) {
  return h("div.empty", h("strong", title), hint && h("p.muted", prose(hint)));
}

/** Each column is `[header, cell, classes]`. */
export function table(columns, rows, keyOf) {
  const cells = (row) => columns.map(([, cell, classes]) => h("td", { class: classes }, cell(row) ?? dash()));
  const headers = columns.map(([header, , classes]) => h("th", { scope: "col", class: classes }, header));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("div.scroller", h("table", h("thead", h("tr", headers)), h("tbody", body)));
}

export function dash() {
  return h("span.muted", "–");
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value || value === 0);
  const fact = ([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value));
  return h("dl.facts", known.map(fact));
}

export function labels(pairs) {
  const entries = Object.entries(pairs);
  const chip = ([key, value]) => h("span.chip", { key }, value ? `${key}=${value}` : key);
  return entries.length > 0 && h("span.chips", entries.map(chip));
}

/** The figures that it stands for must be in text beside it. */
export function meter(used, total, borrowed = 0) {
  const part = (name, amount) => h("span", { class: name, style: { width: percent(amount, total) } });
  return h("span.meter", { "aria-hidden": "true" }, part("fill", used - borrowed), part("borrowed", borrowed));
}

/** Each choice is `[value, text]`. */
export function select(props, choices) {
  const option = ([value, text]) => h("option", { key: value, value }, text);
  return h("select", props, choices.map(option));
}

export function pager(after, next) {
  if (!after && !next) return null;
  const link = (start, text) => h("a.button", { href: amended({ after: start }) }, text);
  const links = [after && link(null, "First page"), next && link(next, "Next page")];
  return h("nav.buttons", { "aria-label": "Pages" }, links);
}

/** Each choice is `[title, href, isCurrent]`. */
export function tabs(label, choices) {
  const tab = ([title, href, current]) => h("a", { href, "aria-current": current && "true" }, title);
  return h("nav.tabs", { "aria-label": label }, choices.map(tab));
}
