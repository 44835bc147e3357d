// What a node has and what is taken of it: its resources, and its cores by NUMA node.

import { h } from "../dom.js";
import { amount, bytes, showAmount } from "../format.js";
import { kindAt } from "../kinds.js";
import { objectHref } from "../place.js";
import { facts, meter, objectLink } from "./widgets.js";

const MARKS = { exclusive: "E", shared: "S", default: "", none: "–" };

export function resources({ capacity, used, warm, disks }) {
  const line = ([resource, quantity]) => {
    const [taken, total] = [amount(used[resource]), amount(quantity)];
    const figures = `${showAmount(resource, taken)} / ${showAmount(resource, total)}`;
    return h("div", { key: resource }, h("span.muted", resource), meter(taken, total), h("span.number", figures));
  };
  const row = (key, title, label, taken, total, figures) =>
    h("div", { key, title }, h("span.muted", label), meter(taken, total), h("span.number", figures));
  const disk = ({ path, sizeBytes, freeBytes }) =>
    row(path, path, "disk", sizeBytes - freeBytes, sizeBytes, `${bytes(freeBytes)} free`);
  const held = amount(warm?.memory ?? "0");
  const kept = held > 0 && `Warm instances: ${warm.instances}. Spare sandboxes: ${warm.spares}.`;
  return h(
    "div.resources",
    Object.entries(capacity).map(line),
    kept && row("warm", kept, "warm", held, amount(capacity.memory), bytes(held)),
    disks.map(disk),
  );
}

export function cores({ cpus }) {
  const groups = [...Map.groupBy(cpus?.cores ?? [], ({ numa }) => numa)];
  const mark = (each) => core(each, cpus.types[each.pool] ?? "none", holderOf(each));
  const title = (numa) => h("span.muted", groups.length > 1 ? `NUMA ${numa}` : "cores");
  return groups.map(([numa, own]) => h("div.numa", { key: numa }, title(numa), h("span.cores", own.map(mark))));
}

export function coreLegend() {
  const entry = (type, text, held) => h("span", h("span.core", { class: `${type} ${held ?? ""}` }, MARKS[type]), text);
  return h(
    "div.legend",
    entry("exclusive", "exclusive, held", "held"),
    entry("exclusive", "exclusive, free"),
    entry("shared", "shared"),
    entry("default", "default"),
  );
}

/** For each pool, its CPUs and who holds any. */
export function poolFacts({ cpus }) {
  const entry = (each, index) => {
    const holder = holderOf(each);
    const who = holder && [" (", holder.name ? objectLink(holder.kind, holder.namespace, holder.name) : "held", ")"];
    return [index > 0 && ", ", each.cpus, who];
  };
  const pools = [...Map.groupBy(cpus?.cores ?? [], ({ pool }) => pool)];
  return facts(pools.map(([pool, own]) => [pool ? `Pool ${pool}` : "In no pool", ["CPU ", own.map(entry)]]));
}

/** `{kind, namespace, name}`, or `{}` for work that is none of this token's business, or null. */
function holderOf({ holder }) {
  if (!holder) return null;
  const [word, namespace, name] = holder.split("/");
  return name ? { kind: kindAt(`${word}s`), namespace, name } : {};
}

function core({ cpus, pool }, type, holder) {
  const held = holder && `held by ${holder.name ? `${holder.kind} ${holder.name}` : "another namespace"}`;
  const title = [`CPU ${cpus}`, pool ? `pool ${pool} (${type})` : "in no pool", held].filter(Boolean).join(", ");
  const props = { key: cpus, class: `${type} ${holder ? "held" : ""}`, title, "aria-label": title };
  if (!holder?.name) return h("span.core", { ...props, role: "img" }, MARKS[type]);
  return h("a.core", { ...props, href: objectHref(holder.kind, holder.namespace, holder.name) }, MARKS[type]);
}
