// The first page: how much there is of everything, and what is failing or waiting, and why.

import { get, getLines } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { KINDS } from "../kinds.js";
import { eventTable } from "../parts/events.js";
import { Stays } from "../parts/lanes.js";
import { badge, card, condition, empty, objectLink, toneOf } from "../parts/widgets.js";
import { href } from "../place.js";
import { poolCard } from "./workers.js";

const EVENTS = 6;
const POOLS = 2;
const LANES = 8;

const TILES = ["Actor", "Service", "Job", "Stream", "Node"];
const STATES = [
  ...["Running", "Ready", "Frozen", "Starting", "Resuming", "Suspending", "Stopping", "Pending"],
  ...["Unknown", "Unresponsive", "Failed", "Crashed", "Succeeded", "Suspended"],
];
const SEVERITIES = {
  failing: { title: "Failing", tone: "bad", only: "failed", none: "Nothing is failing" },
  waiting: { title: "Waiting", tone: "waiting", only: "waiting", none: "Nothing is waiting" },
};

export function overviewView({ scope, session }) {
  const stays = session.namespace ? null : new Stays();
  const tiles = ({ tallies }) => TILES.map((kind) => tile(tallies.find((tally) => tally.kind === kind)));
  const isActive = ({ pool: { metadata, status } }) =>
    status.busy || status.waiting || stays?.of(`${metadata.name.toLowerCase()}-0`).length;
  return {
    title: "Overview",
    section: "overview",
    scope,
    close: stays?.close,
    load: () =>
      Promise.all([
        get("overview", { namespace: scope }),
        get("occupancy"),
        getLines("events", { namespace: scope, limit: EVENTS }),
      ]),
    render: ([overview, { pools }, events]) => [
      h("div.tiles", tiles(overview)),
      h("div.pair", concerns("failing", overview), concerns("waiting", overview)),
      pools
        .filter(isActive)
        .slice(0, POOLS)
        .map((use) => poolCard(use, stays, { atLeast: 1, atMost: LANES })),
      card(
        "Latest events",
        h("a", { href: href(["events"]) }, "All events"),
        eventTable(events, ["age", "object", "reason", "message"]),
      ),
    ],
  };
}

function tile({ kind, states }) {
  const present = STATES.filter((state) => states[state]);
  const total = present.reduce((sum, state) => sum + states[state], 0);
  const share = (state) => h("span", { key: state, class: toneOf(state), style: { "flex-grow": states[state] } });
  const entry = (state) =>
    h("li", { key: state }, badge(`${count(states[state])} ${state.toLowerCase()}`, toneOf(state)));
  return h(
    "a.card.tile",
    { href: href([KINDS[kind].plural]) },
    h("span.figure", h("span", KINDS[kind].title), h("strong", count(total))),
    h("span.shares", { "aria-hidden": "true" }, present.map(share)),
    total ? h("ul", present.map(entry)) : h("span.muted", kind === "Job" ? "None under way" : "None"),
  );
}

function concerns(severity, overview) {
  const { title, tone, none, only } = SEVERITIES[severity];
  const groups = overview[severity];
  const warnings = severity === "failing" ? overview.warnings : [];
  const total = overview.tallies.reduce((sum, tally) => sum + tally[severity], warnings.length);
  const unnamed = overview.tallies.map(({ kind, [severity]: all }) => {
    const rest = groups.reduce((left, group) => left - (group.kind === kind ? group.count : 0), all);
    return rest > 0 && h("li", { key: kind }, listLink(kind, only, `${count(rest)} more in ${KINDS[kind].title}`));
  });
  const named = [...warnings.map(serverWarning), ...groups.map((group) => concern(group, only))];
  return card(title, total > 0 && badge(count(total), tone), total ? h("ul.concerns", named, unnamed) : empty(none));
}

function serverWarning(message, index) {
  const subject = h("div.subject", h("span", "Server"), h("span.condition", h("span.reason", "DiskPressure")));
  return h("li", { key: `server/${index}` }, subject, h("p.message.clamped", message));
}

function concern(group, only) {
  const { kind, namespace, names, message } = group;
  const named = names.map((name, index) => [index > 0 && ", ", objectLink(kind, namespace, name, { item: true })]);
  const others = group.count - names.length;
  const more = others > 0 && [" and ", listLink(kind, only, `${count(others)} more`)];
  return h(
    "li",
    { key: `${kind}/${namespace}/${names[0]}` },
    h("div.subject", h("span", h("span.muted", `${kind} `), named, more), condition(group)),
    h("p.message.clamped", message ?? "This is taking longer than is usual."),
  );
}

function listLink(kind, only, text) {
  return h("a", { href: href([KINDS[kind].plural], { only: ["Actor", "Job"].includes(kind) && only }) }, text);
}
