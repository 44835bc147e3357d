// The nodes, nested by the levels of a topology, each with its resources and its cores.

import { get } from "../api.js";
import { h } from "../dom.js";
import { counted, naturalOrder } from "../format.js";
import { coreLegend, cores, resources } from "../parts/hardware.js";
import { ago, condition, empty, itemLink, pager, tabs } from "../parts/widgets.js";
import { amended } from "../place.js";

const NODES_PER_PAGE = 200;
const HOSTNAME = "kubernetes.io/hostname";
/** In place of a Topology, if none was applied. */
const USUAL_LEVELS = ["topology.kubernetes.io/region", "topology.kubernetes.io/zone", "region", "zone", "rack"];

export function nodesView({ query }) {
  return {
    title: "Nodes",
    section: "nodes",
    load: () => Promise.all([get("nodes", { limit: NODES_PER_PAGE, continue: query.after }), get("topologies")]),
    render([page, { items: topologies }]) {
      const named = (name) => topologies.find(({ metadata }) => metadata.name === name);
      const topology = named(query.topology) ?? named("default") ?? topologies[0];
      const isUsed = (level) => level !== HOSTNAME && page.items.some((node) => valueAt(node, level) !== null);
      const choice = ({ metadata: { name } }) => [name, amended({ topology: name }), name === topology.metadata.name];
      return [
        h(
          "div.controls",
          topologies.length > 1 && tabs("Topology", topologies.map(choice)),
          page.items.length > 0 && coreLegend(),
        ),
        page.items.length
          ? domains(page.items, (topology?.spec.levels ?? USUAL_LEVELS).filter(isUsed))
          : h("div.card", empty("No nodes yet", "Join one with `berth agent --name NAME`.")),
        pager(query.after, page.continue),
      ];
    },
  };
}

function valueAt({ metadata: { labels } }, level) {
  return Object.hasOwn(labels, level) ? labels[level] : null;
}

function domains(nodes, [level, ...narrower]) {
  if (!level) return h("div.nodes", nodes.map(nodeCard));
  const groups = [...Map.groupBy(nodes, (node) => valueAt(node, level))];
  groups.sort(([one], [other]) => (one === null) - (other === null) || naturalOrder(one, other));
  const word = level.split("/").at(-1);
  const domain = ([value, members]) => {
    const title = value ?? "not set";
    const size = h("span.muted.apart", counted(members.length, "node"));
    return h(
      "section.domain",
      { key: JSON.stringify(value), "aria-label": `${word} ${title}`, style: { "--nodes": members.length } },
      h("header", h("span.muted", word), h("h2", title), size),
      domains(members, narrower),
    );
  };
  return h("div.domains", groups.map(domain));
}

function nodeCard(node) {
  const { status } = node;
  const seen = h("span.muted.apart", "seen ", ago(status.observedAt), " ago");
  return h(
    "article.card.node",
    { key: node.metadata.name, "aria-label": node.metadata.name },
    h("header", h("h3", itemLink(node)), condition(status), seen),
    status.message && h("p.message.clamped", status.message),
    resources(status),
    cores(status),
  );
}
