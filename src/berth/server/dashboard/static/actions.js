// What can be done to an object: when each action makes sense, what it asks first, and the call that it makes.
// Whether the token may is the server's to say.

import { call } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { apiPath, KINDS } from "./kinds.js";
import { notify } from "./notices.js";
import { select } from "./parts/widgets.js";
import { here, href } from "./place.js";

const WAIT_S = 20;
const MAX_SIZE = 1000;

const ASLEEP = ["Suspended", "Crashed"];
const FINISHED = ["Succeeded", "Failed"];
const LOSSES = {
  Actor: "Its memory, files, volumes and snapshots are lost.",
  Job: "Its tasks are stopped, and its logs and its own volumes go.",
  Volume: "Its files are lost.",
  Node: "Its tasks are given up, and it must join again to take work.",
};

const isAsleep = ({ kind, spec, status }) => (kind === "Job" ? spec.suspend : ASLEEP.includes(status.state));
const goesOn = ({ status }) => !FINISHED.includes(status.state) && status.state !== "Stopping";

/** Actions with the same `slot` take turns at one button, which so keeps the focus. */
const ACTIONS = {
  suspend: {
    title: "Suspend",
    slot: "sleep",
    fits: (object) => goesOn(object) && !isAsleep(object),
    asks: ({ kind, spec }) =>
      kind === "Job" &&
      spec.onPreemption === "restart" &&
      "Its members are stopped, and start anew when it is resumed.",
    done: "is suspended",
  },
  resume: { title: "Resume", slot: "sleep", fits: (object) => goesOn(object) && isAsleep(object), done: "is resumed" },
  scale: { title: "Scale", asks: sizeFields, harmless: true, done: "is being scaled" },
  cordon: { title: "Cordon", slot: "cordon", fits: ({ status }) => !status.cordoned, done: "takes no new work" },
  uncordon: { title: "Uncordon", slot: "cordon", fits: ({ status }) => status.cordoned, done: "takes work again" },
  drain: { title: "Drain", asks: () => "It takes no new work, and its tasks are moved off it.", done: "is drained" },
  delete: {
    title: "Delete",
    asks: ({ kind }) =>
      `${LOSSES[kind] ?? (KINDS[kind].runs ? "Its tasks are stopped, and its logs go." : "")} This cannot be undone.`,
    done: "is being deleted",
  },
};

const underWay = new Set();

/** Buttons for those of the `allowed` actions that fit the object's state. */
export function actionButtons(object, allowed, context) {
  const fitting = allowed.filter((verb) => ACTIONS[verb].fits?.(object) ?? true);
  return fitting.map((verb) => {
    const { title, slot = verb } = ACTIONS[verb];
    const id = `${object.metadata.uid} ${slot}`;
    const props = {
      key: slot,
      class: verb === "delete" && "danger",
      "aria-label": `${title} ${object.metadata.name}`,
      "aria-disabled": underWay.has(id) && "true",
      onclick: () => underWay.has(id) || perform(verb, object, id, context),
    };
    return h("button", props, title);
  });
}

async function perform(verb, object, id, { redraw, refresh }) {
  const { title, asks, harmless, done } = ACTIONS[verb];
  const { name, namespace } = object.metadata;
  const subject = `${object.kind} "${namespace && namespace !== "default" ? `${namespace}/` : ""}${name}"`;
  const question = asks?.(object);
  const body = typeof question === "string" ? h("p", question) : question;
  const answers = question ? await ask({ title: `${title} ${subject}?`, body, confirm: title, danger: !harmless }) : {};
  if (!answers) return;
  underWay.add(id);
  redraw();
  try {
    await send(verb, object, answers);
    notify("good", `${subject} ${done}.`);
    if (verb === "delete" && here().path.at(-1)?.toLowerCase() === name.toLowerCase()) {
      location.hash = href([KINDS[object.kind].plural]);
    }
  } catch (error) {
    // What was asked for still stands after a wait has run out, and may do so after a connection has broken.
    if (error.code === "TimedOut") notify("waiting", error.message);
    else if (error.code === "Unreachable") notify("bad", `${error.message} Look whether ${subject} has changed.`);
    else notify("bad", error.message);
  } finally {
    underWay.delete(id);
    refresh();
  }
}

function send(verb, { kind, metadata: { name, namespace } }, answers) {
  const [path, timeoutMs] = [apiPath(kind, name), 1500 * WAIT_S];
  if (verb === "delete") return call("DELETE", path, { namespace }, timeoutMs);
  return call("POST", `${path}/${verb}`, { namespace, timeout: WAIT_S, ...answers }, timeoutMs);
}

function sizeFields({ kind, spec }) {
  const size = (label, name, min, value) =>
    h("label.field", label, h("input", { name, type: "number", min, max: MAX_SIZE, required: true, value }));
  if (kind === "Service") return size("Replicas", "replicas", 0, spec.replicas);
  const choose = ({ target }) => (target.form.workers.value = spec.stages[target.selectedIndex].workers);
  const stages = spec.stages.map(({ name, workers }) => [name, `${name} (${counted(workers, "worker")})`]);
  return [
    h("label.field", "Stage", select({ name: "stage", onchange: choose }, stages)),
    size("Workers", "workers", 1, spec.stages[0].workers),
  ];
}
