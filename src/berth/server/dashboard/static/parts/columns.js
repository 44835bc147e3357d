// What is worth knowing of each kind, as columns of a list and as the facts on an object's own page.

import { h } from "../dom.js";
import { bytes, count, until } from "../format.js";
import { ago, objectLink } from "./widgets.js";

const MAX_NODES = 3;

const countOrNull = (number) => (number === null ? null : count(number));
const figure = (header, field) => [header, ({ status }) => countOrNull(status[field]), "number"];
const queue = ["Queue", ({ spec }) => spec.queue, "tight"];
const placed = ["Nodes", nodes, "tight"];

/** Of a Volume's status, or of an entry in a workload's `volumes`. */
export const VOLUME_COLUMNS = [
  ["Used", ({ usedBytes, copiedAt }) => copiedAt && bytes(usedBytes), "number"],
  ["Node", ({ node }) => node && objectLink("Node", null, node), "tight"],
  ["Copy", copy, "number"],
];

const COLUMNS = {
  Actor: [
    ["Template", ({ metadata, spec }) => objectLink("ActorTemplate", metadata.namespace, spec.template), "tight"],
    ["Worker", ({ status }) => status.worker, "tight"],
    ["Node", nodes, "tight"],
    ["Snapshot", snapshot, "number"],
    ["Unsaved", unsaved, "number"],
  ],
  ActorTemplate: [
    ["Runtime", ({ spec }) => spec.task.runtime, "tight"],
    ["Start", ({ spec }) => spec.start, "tight"],
    ["Pool", ({ spec }) => objectLink("WorkerPool", null, spec.pool), "tight"],
    figure("Actors", "actors"),
  ],
  Service: [
    ["Ready", ({ status }) => `${status.ready}/${status.replicas}`, "number"],
    figure("Restarts", "restarts"),
    placed,
  ],
  Route: [
    ["Host", ({ spec }) => spec.host],
    ["To", ({ spec }) => [...new Set(spec.paths.map(({ to }) => to))].join(", ") || "actors"],
    ["Certificate", ({ status }) => status.certificate, "tight"],
    ["Expires", ({ status }) => until(status.expiresAt), "number"],
  ],
  Job: [
    queue,
    ["Done", ({ status }) => `${status.succeeded}/${status.total}`, "number"],
    figure("Failures", "failures"),
    placed,
  ],
  CronJob: [
    ["Schedule", ({ spec }) => h("code", spec.schedule), "tight"],
    ["Last", ({ status }) => ago(status.lastAt), "number"],
    ["Next", ({ status }) => until(status.nextAt), "number"],
  ],
  Stream: [figure("Subscribers", "subscribers"), figure("Resubmits", "resubmits"), placed],
  Volume: [
    ["Size", ({ spec }) => spec.size, "number"],
    ...VOLUME_COLUMNS.map(([header, cell, look]) => [header, ({ status }) => cell(status), look]),
    ["Users", ({ status }) => status.users.join(", ") || null],
  ],
  WorkerPool: [figure("Workers", "workers"), figure("Busy", "busy"), figure("Waiting", "waiting")],
  Queue: [figure("Running", "running"), figure("Waiting", "waiting")],
  Node: [
    ["Runtimes", ({ status }) => status.runtimes.join(", ")],
    ["Router", ({ status }) => status.router],
    ["Version", ({ status }) => status.version],
    ["Snapshots only here", ({ status }) => status.onlyCopies || null],
    ["Unsaved volumes", ({ status }) => status.unsavedVolumes || null],
  ],
};

export function columnsOf(kind) {
  return COLUMNS[kind] ?? [];
}

function nodes({ status }) {
  const names = [...new Set(status.instances.map(({ node }) => node))].sort();
  const links = names.slice(0, MAX_NODES).map((name, index) => [index > 0 && ", ", objectLink("Node", null, name)]);
  return names.length ? [links, names.length > MAX_NODES && ` and ${names.length - MAX_NODES} more`] : null;
}

// How much work a crash would cost.
function unsaved({ status: { unsavedSince, saveProblem } }) {
  return unsavedSince && h("span", { title: saveProblem ?? "" }, ago(unsavedSince), saveProblem && " (not saving)");
}

function copy({ unsavedSince, copiedAt, problem }) {
  if (!unsavedSince) return copiedAt && "current";
  return h("span", { title: problem ?? "" }, ago(unsavedSince), problem ? " behind (failing)" : " behind");
}

function snapshot({ status: { snapshot: taken } }) {
  return taken && `${bytes(taken.sizeBytes)}${taken.stored ? "" : taken.missing ? " (missing)" : " (node only)"}`;
}
