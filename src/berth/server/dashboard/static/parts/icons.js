// Icons, each one path on a grid of 16. Every tone has a shape of its own, so that no state rests on colour.

import { h } from "../dom.js";

const RING = "M8 2.2a5.8 5.8 0 1 0 0 11.6A5.8 5.8 0 1 0 8 2.2";

const PATHS = {
  good: "M8 4a4 4 0 1 0 0 8a4 4 0 1 0 0-8",
  done: "M3 8.5l3.2 3.2L13 4.7",
  busy: "M13.5 8A5.5 5.5 0 1 1 11.9 4.1M12.3 1.5v3h-3",
  waiting: `${RING}M8 5v3.2l2 1.3`,
  bad: "M8 2.2L14.2 13.3H1.8zM8 6.5v3M8 11.4v.1",
  unknown: `${RING}M6.3 6.5a1.7 1.7 0 1 1 1.7 1.9v.5M8 11v.1`,
  frozen: "M8 2v12M2.8 5l10.4 6M2.8 11l10.4-6",
  resting: "M6 4v8M10 4v8",
  arrow: "M2.5 8h11M9.5 4l4 4-4 4",
  overview: "M2.5 2.5h4.5v6H2.5zM9.5 2.5h4v3h-4zM9.5 8h4v5.5h-4zM2.5 11H7v2.5H2.5z",
  actors: "M8 1.8l5.5 3.1v6.2L8 14.2l-5.5-3.1V4.9zM2.5 4.9L8 8l5.5-3.1M8 8v6.2",
  workers: "M2 4h5M9.5 4H14M2 8h2M6.5 8H14M2 12h8M12.5 12H14",
  services: `${RING}M2.2 8h11.6M8 2.2c-3 3-3 8.6 0 11.6c3-3 3-8.6 0-11.6`,
  jobs: "M2.5 2.5h11v11h-11zM5.3 8.2l2 2 3.5-4.2",
  streams: "M2 5.5c2-3 4 3 6 0s4 3 6 0M2 10.5c2-3 4 3 6 0s4 3 6 0",
  volumes: "M2.5 4c0-2.4 11-2.4 11 0s-11 2.4-11 0v8c0 2.4 11 2.4 11 0V4M2.5 8c0 2.4 11 2.4 11 0",
  nodes: "M2.5 2.5h11v4.5h-11zM2.5 9h11v4.5h-11zM5 4.75h.1M5 11.25h.1",
  queues: "M3.5 2.5v9.5h4M3.5 6.5h4M9.5 5h4v3h-4zM9.5 10.5h4v3h-4z",
  events: "M1.5 8h3l2-5 3 10 2-5h3",
};

export function icon(name) {
  const path = h("path", { d: PATHS[name], class: name === "good" && "filled" });
  return h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, path);
}
