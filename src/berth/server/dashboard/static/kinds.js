// The kinds of object: their names in paths and in prose, and the section of the dashboard that each belongs to.

function kind(plural, title, section, traits = {}) {
  return { plural, title, section, ...traits };
}

const namespaced = { namespaced: true };
const runs = { namespaced: true, runs: true };

export const KINDS = {
  Actor: kind("actors", "Actors", "actors", runs),
  ActorTemplate: kind("actortemplates", "Templates", "actors", runs),
  Service: kind("services", "Services", "services", runs),
  Route: kind("routes", "Routes", "services", namespaced),
  ServiceAlias: kind("servicealiases", "Service aliases", "services", namespaced),
  Job: kind("jobs", "Jobs", "jobs", runs),
  CronJob: kind("cronjobs", "Cron jobs", "jobs", namespaced),
  Stream: kind("streams", "Streams", "streams", runs),
  Volume: kind("volumes", "Volumes", "volumes", namespaced),
  Image: kind("images", "Images", null, namespaced),
  Config: kind("configs", "Configs", null, namespaced),
  Secret: kind("secrets", "Secrets", null, namespaced),
  Node: kind("nodes", "Nodes", "nodes"),
  CpuPools: kind("cpupools", "CPU pools", "nodes"),
  Topology: kind("topologies", "Topologies", "nodes"),
  Worker: kind("workers", "Workers", "workers"),
  WorkerPool: kind("workerpools", "Worker pools", "workers"),
  Queue: kind("queues", "Queues", "queues"),
  QueueAlias: kind("queuealiases", "Queue aliases", "queues", namespaced),
  Quota: kind("quotas", "Quotas", "queues", namespaced),
  Flavor: kind("flavors", "Flavors", "queues"),
  PriorityClass: kind("priorityclasses", "Priority classes", "queues"),
};

export function kindAt(plural) {
  return Object.keys(KINDS).find((name) => KINDS[name].plural === plural);
}

/** Under `/v1`. */
export function apiPath(name, objectName) {
  return `${KINDS[name].plural}/${encodeURIComponent(objectName)}`;
}
