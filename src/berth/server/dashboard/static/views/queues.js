// The trees of queues, with what each uses of its own quota and what it borrows.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { quotaLegend, quotas } from "../parts/quota.js";
import { badge, card, empty, itemLink, table } from "../parts/widgets.js";

const MAX_QUEUES = 1000;
const NO_QUOTA = "It exists by being named, and has none of its own.";
const HINT = "Without one, work has no quota. Apply a Queue with `berth apply -f FILE`.";

const waiting = (number) => (number ? badge(count(number), "waiting") : 0);

const COLUMNS = [
  ["Queue", label, "tight"],
  ["Quota", ({ queue }) => (queue ? quotas(queue.status.usage) : h("span.muted", NO_QUOTA)), "wide"],
  ["Running", ({ queue }) => queue && count(queue.status.running), "number"],
  ["Waiting", ({ queue }) => queue && waiting(queue.status.waiting), "number"],
  ["Weight", ({ queue }) => queue?.spec.weight, "number"],
];

export function queuesView() {
  return {
    title: "Queues",
    section: "queues",
    load: () => get("queues", { limit: MAX_QUEUES }),
    render(page) {
      if (!page.items.length) return h("div.card", empty("No queues yet", HINT));
      const tree = table(COLUMNS, inTreeOrder(page.items), ({ name }) => name);
      const note = page.continue && h("p.muted", `These are the first ${count(MAX_QUEUES)} queues.`);
      return [card("Queue tree", quotaLegend(), tree), note];
    },
  };
}

/** Each parent before its children. A parent exists by being named, so it may have no `queue`. */
function inTreeOrder(queues) {
  const byName = new Map(queues.map((queue) => [queue.metadata.name.toLowerCase(), queue]));
  const parentOf = (name) => byName.get(name)?.spec.parent?.toLowerCase() ?? null;
  const names = [...new Set([...byName.keys()].flatMap((name) => [name, parentOf(name) ?? name]))].sort();
  const children = Map.groupBy(names, parentOf);
  const below = (parent, depth) =>
    (children.get(parent) ?? []).flatMap((name) => [
      { name, depth, queue: byName.get(name) },
      ...below(name, depth + 1),
    ]);
  return below(null, 0);
}

function label({ name, depth, queue }) {
  const { reason, message } = queue?.status ?? {};
  return h(
    "div.branch",
    { class: depth > 0 && "child", style: { "--depth": depth } },
    queue ? itemLink(queue) : name,
    reason && h("span", { title: message }, badge(reason, "waiting")),
  );
}
