// One object: how it stands and why, what can be done to it, and its attempts, logs, events and spec.

import { actionButtons } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, slotName } from "../format.js";
import { apiPath, KINDS } from "../kinds.js";
import { columnsOf, VOLUME_COLUMNS } from "../parts/columns.js";
import { eventTable } from "../parts/events.js";
import { coreLegend, cores, poolFacts, resources } from "../parts/hardware.js";
import { LogPane } from "../parts/logs.js";
import { quotaLegend, quotas } from "../parts/quota.js";
import { pipeline, Rates } from "../parts/stages.js";
import { attemptsCard } from "../parts/timeline.js";
import {
  ago,
  badge,
  card,
  condition,
  empty,
  facts,
  kindAndLink,
  labels,
  objectLink,
  prose,
  table,
} from "../parts/widgets.js";
import { href } from "../place.js";

const TASK_COLUMNS = [
  ["Workload", kindAndLink, "tight"],
  ["Slot", slotName, "tight"],
  ["State", (task) => badge(task.state), "tight"],
  ["Claims", (task) => labels(task.claims), "wide"],
  ["Age", (task) => ago(task.since), "number"],
];

export function objectView(kind, namespace, name, context) {
  const { plural, title, section, runs } = KINDS[kind];
  const [logs, rates] = [new LogPane(context.redraw), new Rates()];
  const part = (which, query = { namespace }) => get(`${apiPath(kind, name)}/${which}`, query);

  async function load() {
    const tasks = kind === "Node" && part("tasks", { namespace: context.session.namespace ?? "*" });
    const parts = [part("describe"), part("why"), part("actions"), tasks];
    const [description, why, allowed, held] = await Promise.all(parts);
    if (kind === "Stream") rates.note([description.object]);
    return { ...description, why, allowed: allowed.items, held };
  }

  function render({ object, history, events, why, allowed, held }) {
    return [
      summary(object, why, actionButtons(object, allowed, context)),
      kind === "Stream" && card("Stages", null, pipeline(object, rates)),
      kind === "Queue" && card("Quota", quotaLegend(), h("div.padded", quotas(object.status.usage) ?? "It has none.")),
      kind === "Node" && nodeCards(object, held),
      object.status.volumes.length > 0 && volumesCard(object),
      runs && [attemptsCard(history, object.status.instances), logs.render(object)],
      card("Events", null, eventTable(events, ["age", "reason", "message", "by"])),
      kind !== "Node" &&
        h("details.card", h("summary", "Spec"), h("pre", JSON.stringify(object.spec, withoutBlanks, 2))),
    ];
  }

  const trail = [{ title, href: href([plural]) }];
  if (namespace) trail.push({ title: namespace, href: href([plural], { ns: namespace }) });
  return { title: name, section, trail, load, render, close: () => logs.close() };
}

function summary(object, why, buttons) {
  const { metadata, status } = object;
  // What it says of each attempt is in the timeline, unless a deadline is running.
  const lines = why.lines.filter((line) => !/^Attempt \w+ .* has been running for \w+\.$/.test(line));
  return h(
    "section.card.summary",
    { "aria-label": "Status" },
    h("header", condition(status), h("div.buttons.apart", buttons)),
    h(
      "div.pair",
      h(
        "div.why",
        h("p.message", lines.join("\n") || "Nothing is wrong, and nothing is waiting."),
        why.advice && h("p.advice", prose(why.advice)),
      ),
      facts([
        ...columnsOf(object.kind).map(([header, cell]) => [header, cell(object)]),
        ["Saved", status.savedAt && [ago(status.savedAt), " ago"]],
        ["Deadline", status.deadline && new Date(status.deadline).toLocaleString()],
        ["Paused", status.pausedAt && [ago(status.pausedAt), " ago"]],
        ["Generation", object.kind !== "Node" && metadata.generation],
        ["Last seen", status.observedAt && [ago(status.observedAt), " ago"]],
        ["Age", ago(metadata.createdAt)],
        ["Labels", labels(metadata.labels)],
        ["Taints", labels(status.taints ?? {})],
      ]),
    ),
  );
}

function volumesCard({ metadata, status }) {
  // An actor's or a job's is named by a path, and has no page of its own.
  const name = ({ name }) => (name.includes("/") ? name : objectLink("Volume", metadata.namespace, name));
  const size = ({ sizeBytes }) => sizeBytes && bytes(sizeBytes);
  const columns = [["Volume", name, "wide"], ["Size", size, "number"], ...VOLUME_COLUMNS];
  return card("Volumes", null, table(columns, status.volumes, ({ name }) => name));
}

function nodeCards({ status }, { items, total }) {
  const note = total > items.length && h("span.muted", `The first ${count(items.length)} of ${count(total)}`);
  return [
    h(
      "div.pair",
      card("Resources", null, h("div.padded", resources(status))),
      card("Cores", coreLegend(), h("div.padded", cores(status), poolFacts(status))),
    ),
    card("Tasks", note, total ? table(TASK_COLUMNS, items, ({ attempt }) => attempt) : empty("Nothing runs here")),
  ];
}

function withoutBlanks(_, value) {
  const blank = value === null || (typeof value === "object" && !Object.keys(value).length);
  return blank ? undefined : value;
}
