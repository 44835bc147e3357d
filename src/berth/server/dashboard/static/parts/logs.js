// The end of a workload's log, followed as it grows.

import { stream } from "../api.js";
import { h } from "../dom.js";
import { apiPath } from "../kinds.js";
import { follow } from "../live.js";
import { card, empty, prose, select } from "./widgets.js";

const TAIL_LINES = 200;
const MAX_LINES = 1000;
const MAX_LINE_CHARS = 4000;
const MAX_SLOTS = 100;
const COLOUR = /\x1b\[[\d;]*m/g;

export class LogPane {
  #lines = [];
  #rest = "";
  #serial = 0;
  #choice = { slot: "", previous: false };
  #state = { text: "Loading" };
  #reading = null;
  #atEnd = true;
  #stop = () => {};

  constructor(redraw) {
    this.redraw = redraw;
  }

  close() {
    this.#stop();
  }

  render(object) {
    const slots = slotsOf(object);
    const slot = slots.find(({ id }) => id === this.#choice.slot) ?? slots[0];
    this.#read(object, { ...slot.query, previous: this.#choice.previous || null });
    const { text, problem } = this.#state;
    const lines = [...this.#lines, ...(this.#rest ? [{ key: this.#serial, text: this.#rest }] : [])];
    const props = {
      tabindex: 0,
      role: "group",
      "aria-label": "Log lines",
      onscroll: this.#scrolled,
      rendered: this.#keepAtEnd,
    };
    const row = (line) => h("div.message", { key: line.key }, line.text);
    return card(
      "Logs",
      h("div.buttons", h("span.muted", text), slots.length > 1 && this.#slotPicker(slots, slot), this.#previousBox()),
      problem && h("p.remark", prose(problem)),
      lines.length ? h("div.log", props, lines.map(row)) : !problem && empty("It has written nothing"),
    );
  }

  #slotPicker(slots, chosen) {
    const onchange = ({ target }) => this.#choose({ slot: target.value });
    const choices = slots.map(({ id }) => [id, id]);
    return select({ "aria-label": "Whose log", value: chosen.id, onchange }, choices);
  }

  #previousBox() {
    const onchange = ({ target }) => this.#choose({ previous: target.checked });
    const box = h("input", { type: "checkbox", checked: this.#choice.previous, onchange });
    return h("label.check", box, "Previous attempt");
  }

  #choose(change) {
    Object.assign(this.#choice, change);
    [this.#lines, this.#rest, this.#atEnd] = [[], "", true];
    this.redraw();
  }

  /** A reply takes up new attempts by itself, until it ends. After that, a new attempt takes a new reply. */
  #read({ kind, metadata, status }, choice) {
    const wanted = JSON.stringify([metadata.uid, choice]);
    const attempts = JSON.stringify([metadata.generation, status.state, status.instances[0]?.attempt]);
    const last = this.#reading;
    if (last?.wanted === wanted && (!last.ended || last.attempts === attempts)) return;
    const reading = (this.#reading = { wanted, attempts, ended: false });
    const query = { namespace: metadata.namespace, follow: true, tail: TAIL_LINES, ...choice };
    this.#stop();
    this.#stop = follow(
      async (signal) => {
        this.#show(await this.#take(stream(`${apiPath(kind, metadata.name)}/logs`, query, signal)));
        reading.ended = true;
      },
      (error) => this.#show({ text: "Not live", problem: `${error.message} This log may be behind.` }),
    );
  }

  async #take(pieces) {
    let begun = false;
    try {
      for await (const piece of pieces) {
        if (piece && !begun) [this.#lines, this.#rest, begun] = [[], "", true];
        this.#append(piece);
        this.#show({ text: "Following" });
      }
    } catch (error) {
      if (error.code !== "NotFound") throw error;
      return { problem: "There is no such attempt." };
    }
    return { text: "Ended" };
  }

  #append(piece) {
    const plain = (this.#rest + piece).replace(COLOUR, "").split(/\r?\n/);
    const texts = plain.slice(-MAX_LINES - 1).map(shortened);
    this.#rest = texts.pop();
    this.#lines = [...this.#lines, ...texts.map((text) => ({ key: this.#serial++, text }))].slice(-MAX_LINES);
  }

  #show(state) {
    this.#state = state;
    this.redraw();
  }

  #scrolled = ({ target }) => {
    this.#atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 4;
  };

  /** Unless the user has scrolled up, or is selecting. */
  #keepAtEnd = (element) => {
    const selection = getSelection();
    const selecting = !selection.isCollapsed && element.contains(selection.anchorNode);
    if (this.#atEnd && !selecting) element.scrollTop = element.scrollHeight;
  };
}

function shortened(text) {
  return text.length > MAX_LINE_CHARS ? `${text.slice(0, MAX_LINE_CHARS)}…` : text;
}

/** The logs to choose from. The server follows only so many at once. */
function slotsOf({ kind, status }) {
  const stages = kind === "Stream" ? status.stages : [{ workers: status.replicas ?? status.total ?? 1 }];
  const total = stages.reduce((sum, { workers }) => sum + workers, 0);
  const each = stages.flatMap(({ name, workers }) =>
    Array.from({ length: Math.min(workers, MAX_SLOTS) }, (_, index) => ({
      id: name ? `${name}/${index}` : `Index ${index}`,
      query: { stage: name, index },
    })),
  );
  const all = { id: "All", query: {} };
  if (total <= 1) return [all];
  return total > MAX_SLOTS ? each : [all, ...each];
}
