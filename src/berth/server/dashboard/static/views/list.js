// The objects of one kind, a page at a time. The server does the searching, so their number does not matter.

import { actionButtons } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { KINDS } from "../kinds.js";
import { columnsOf } from "../parts/columns.js";
import { pipeline, Rates } from "../parts/stages.js";
import { ago, condition, empty, identity, itemLink, pager, table, tabs } from "../parts/widgets.js";
import { amended, href } from "../place.js";

const TYPING_PAUSE_MS = 150;
const PREFIX = /^[\w-]{0,63}$/;

const SIBLINGS = { actors: ["Actor", "ActorTemplate"], services: ["Service", "Route"], jobs: ["Job", "CronJob"] };
const FILTERS = {
  Actor: { "": "All", active: "Awake", waiting: "Waiting", failed: "Crashed" },
  Job: { "": "All", active: "Running", waiting: "Waiting", failed: "Failed" },
};
const HINTS = {
  Actor: "Make one with `berth actor create NAME --template python`.",
  Job: "Run one with `berth run -- COMMAND`.",
};

export function listView(kind, context) {
  const { plural, title, section, namespaced } = KINDS[kind];
  const { q: prefix = "", only = "", after } = context.query;
  const rates = new Rates();
  let typing = null;

  async function load() {
    if (!PREFIX.test(prefix)) return { items: [] }; // No name begins so.
    const page = await get(`search/${plural}`, { namespace: context.scope, prefix, only, continue: after });
    if (kind === "Stream") rates.note(page.items.map(({ object }) => object));
    return page;
  }

  function search({ target }) {
    clearTimeout(typing);
    const narrow = () => target.isConnected && location.replace(amended({ q: target.value.trim(), after: null }));
    typing = setTimeout(narrow, TYPING_PAUSE_MS);
  }

  function controls() {
    const field = { type: "search", "aria-label": `Search ${title.toLowerCase()}`, placeholder: "Name begins with…" };
    const sibling = (other) => [KINDS[other].title, href([KINDS[other].plural]), other === kind];
    const filter = ([value, name]) => [name, amended({ only: value, after: null }), value === only];
    return h(
      "div.controls",
      { key: kind },
      h("input", { ...field, value: prefix, spellcheck: "false", oninput: search }),
      FILTERS[kind] && tabs("Filter", Object.entries(FILTERS[kind]).map(filter)),
      SIBLINGS[section] && h("div.apart", tabs("Kind", SIBLINGS[section].map(sibling))),
    );
  }

  function render(page) {
    const narrowed = prefix || only || after;
    const hint = HINTS[kind] ?? "Apply a manifest with `berth apply -f FILE`.";
    const none = narrowed ? empty("Nothing matches") : empty(`No ${title.toLowerCase()} yet`, hint);
    const streamCards = () => page.items.map((match) => streamCard(match, rates, context));
    const found = kind === "Stream" ? streamCards() : h("div.card", matchTable(kind, page.items, context));
    return [page.items.length ? found : h("div.card", none), pager(after, page.continue)];
  }

  return { title, section, scope: namespaced && context.scope, load, controls, render };
}

function matchTable(kind, matches, context) {
  const ofObject = [
    ["Name", itemLink, "tight"],
    ["State", ({ status }) => condition(status), "tight"],
    ...columnsOf(kind),
    ["Message", ({ status }) => status.message && h("p.message.clamped", status.message), "wide"],
    ...(KINDS[kind].runs ? [["Seen", ({ status }) => ago(status.observedAt), "number"]] : []),
    ["Age", ({ metadata }) => ago(metadata.createdAt), "number"],
  ];
  const columns = ofObject.map(([header, cell, classes]) => [header, ({ object }) => cell(object), classes]);
  const buttons = ({ object, actions }) => h("div.buttons", actionButtons(object, actions, context));
  if (matches.some(({ actions }) => actions.length)) columns.push(["Actions", buttons, "actions"]);
  return table(columns, matches, ({ object }) => identity(object));
}

function streamCard({ object, actions }, rates, context) {
  const { message } = object.status;
  const buttons = h("div.buttons.apart", actionButtons(object, actions, context));
  return h(
    "section.card",
    { key: identity(object), "aria-label": object.metadata.name },
    h("header", h("h2", itemLink(object)), condition(object.status), buttons),
    message && h("p.remark.message", message),
    pipeline(object, rates),
  );
}
