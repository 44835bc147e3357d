// Where the user is, and links to elsewhere. All of it is in the URL's fragment: `#/actors/shop/cart?ns=shop`.

import { KINDS } from "./kinds.js";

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
