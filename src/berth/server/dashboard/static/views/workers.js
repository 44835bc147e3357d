// Each pool's workers, and the actors that move across them.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { lanes, Stays } from "../parts/lanes.js";
import { badge, card, meter } from "../parts/widgets.js";
import { href } from "../place.js";

const FREE_LANES = 4;

export function workersView({ session }) {
  const stays = session.namespace ? null : new Stays();
  return {
    title: "Workers",
    section: "workers",
    close: stays?.close,
    load: () => get("occupancy"),
    render: ({ pools, total }) => [
      !stays && h("p.muted", "Workers hold actors of any namespace, so this token sees only how many are taken."),
      pools.map((use) => poolCard(use, stays, { atLeast: FREE_LANES })),
      total > pools.length && h("a", { href: href(["workerpools"]) }, `All ${count(total)} pools`),
    ],
  };
}

/** With no `stays` it has no lanes. */
export function poolCard(use, stays, size) {
  const { metadata, status } = use.pool;
  const summary = h(
    "div.buttons",
    status.waiting > 0 && badge(`${count(status.waiting)} waiting`, "waiting"),
    h("span.muted", `${count(status.busy)} of ${count(status.workers)} workers busy`),
    meter(status.busy, status.workers),
  );
  return h("div", { key: metadata.name }, card(`Pool ${metadata.name}`, summary, stays && lanes(use, stays, size)));
}
