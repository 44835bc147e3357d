// The dashboard's sections, in order. `key` follows `g` to go there.

export const SECTIONS = [
  { id: "overview", path: [], title: "Overview", key: "o" },
  { id: "actors", path: ["actors"], title: "Actors", key: "a" },
  { id: "workers", path: ["workers"], title: "Workers", key: "w" },
  { id: "services", path: ["services"], title: "Services", key: "s" },
  { id: "jobs", path: ["jobs"], title: "Jobs", key: "j" },
  { id: "streams", path: ["streams"], title: "Streams", key: "t" },
  { id: "nodes", path: ["nodes"], title: "Nodes", key: "n" },
  { id: "queues", path: ["queues"], title: "Queues", key: "q" },
  { id: "events", path: ["events"], title: "Events", key: "e" },
];
