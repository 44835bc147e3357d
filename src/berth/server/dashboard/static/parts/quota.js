// A queue's use of one resource: what is its own, and what it borrows beyond that.

import { h } from "../dom.js";
import { amount, showAmount } from "../format.js";
import { meter } from "./widgets.js";

export function quotas(usage) {
  return usage.length ? h("div.quotas", usage.map(quota)) : null;
}

export function quotaLegend() {
  const entry = (part, text) => h("span", h("span.meter", h("span", { class: part, style: { width: "100%" } })), text);
  return h("div.legend", entry("fill", "own quota in use"), entry("borrowed", "borrowed"));
}

function quota({ flavor, resource, ...quantities }) {
  const [nominal, used, borrowed] = ["nominal", "used", "borrowed"].map((name) => amount(quantities[name]));
  const show = (number) => showAmount(resource, number);
  return h(
    "div",
    { key: `${flavor}/${resource}` },
    h("span.muted", flavor ? `${flavor} ${resource}` : resource),
    meter(used, Math.max(nominal, used), borrowed),
    h("span", `${show(used)} of ${show(nominal)}`, borrowed > 0 && h("span.waiting", `, ${show(borrowed)} borrowed`)),
  );
}
