// Which view a place shows.
//
// A view has a `title`, a `section`, `load()`, which is called again and again, and `render(data)`. It may have a
// `trail` of links above its title, `controls()` that stay while it loads, and `close()`. One that follows the chosen
// namespace has `scope`.

import { ApiError } from "../api.js";
import { kindAt, KINDS } from "../kinds.js";
import { amended } from "../place.js";
import { eventsView } from "./events.js";
import { listView } from "./list.js";
import { nodesView } from "./nodes.js";
import { objectView } from "./object.js";
import { overviewView } from "./overview.js";
import { queuesView } from "./queues.js";
import { workersView } from "./workers.js";

const NAME = /^[\w-]+$/;
const SECTION_VIEWS = new Map([
  [undefined, overviewView],
  ["events", eventsView],
  ["nodes", nodesView],
  ["queues", queuesView],
  ["workers", workersView],
]);

export function viewAt(context) {
  return { rescoped: (ns) => amended({ ns, after: null }), ...choose(context) };
}

function choose(context) {
  const [first, ...rest] = context.path;
  const kind = kindAt(first);
  if (!rest.length && SECTION_VIEWS.has(first)) return SECTION_VIEWS.get(first)(context);
  if (kind && !rest.length) return listView(kind, context);
  if (kind && rest.length === (KINDS[kind].namespaced ? 2 : 1) && rest.every((part) => NAME.test(part))) {
    return objectView(kind, rest.at(-2), rest.at(-1), context);
  }
  return {
    title: "Not found",
    load: () => Promise.reject(new ApiError("NotFound", "The dashboard has no such page.")),
  };
}
