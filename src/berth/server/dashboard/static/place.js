// Where the user is, and links to elsewhere. All of it is in the URL's fragment: `#/actors/shop/cart?ns=shop`.

import { KINDS } from "./kinds.js";

/** In order. `key` follows `g` to go there. */
export const SECTIONS = [
  { id: "overview", path: [], title: "Overview", key: "o" },
  { id: "actors", path: ["actors"], title: "Actors", key: "a" },
  { id: "workers", path: ["workers"], title: "Workers", key: "w" },
  { id: "services", path: ["services"], title: "Services", key: "s" },
  { id: "jobs", path: ["jobs"], title: "Jobs", key: "j" },
  { id: "streams", path: ["streams"], title: "Streams", key: "t" },
  { id: "volumes", path: ["volumes"], title: "Volumes", key: "v" },
  { id: "nodes", path: ["nodes"], title: "Nodes", key: "n" },
  { id: "queues", path: ["queues"], title: "Queues", key: "q" },
  { id: "events", path: ["events"], title: "Events", key: "e" },
];

export function here() {
  const [path, search] = location.hash.slice(1).split("?");
  return { path: path.split("/").filter(Boolean), query: Object.fromEntries(new URLSearchParams(search)) };
}

/** A link keeps the chosen namespace, unless `query` says otherwise. */
export function href(path, query = {}) {
  const given = Object.entries({ ns: here().query.ns, ...query }).filter(([, value]) => value);
  return `#/${path.map(encodeURIComponent).join("/")}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** To this place, with some of its query changed. */
export function amended(changes) {
  const { path, query } = here();
  return href(path, { ...query, ...changes });
}

export function objectHref(kind, namespace, name) {
  return href([KINDS[kind].plural, namespace, name].filter(Boolean));
}
