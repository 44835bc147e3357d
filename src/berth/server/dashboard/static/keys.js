// Shortcuts. Each only saves steps: Tab and Enter reach everything.

import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { href, SECTIONS } from "./place.js";

const ACTS = {
  "/": () => document.querySelector("main input[type=search]")?.focus(),
  j: () => step(+1),
  k: () => step(-1),
  "?": showKeys,
};

export function listenForKeys() {
  let going = false;
  addEventListener("keydown", (event) => {
    const typing = event.target.matches("input:not([type=checkbox]), select");
    if (typing && event.key === "ArrowDown" && event.target.type === "search") step(+1);
    if (typing || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    const section = going && SECTIONS.find(({ key }) => key === event.key);
    going = !going && event.key === "g";
    const act = section ? () => (location.hash = href(section.path)) : ACTS[event.key];
    if (act) {
      event.preventDefault();
      act();
    }
  });
}

export function showKeys() {
  const kbd = (key) => h("kbd", key);
  const line = (keys, meaning) => [h("dt", keys.map(kbd)), h("dd", meaning)];
  const lines = [
    line(["j", "k"], "Next and previous item"),
    line(["Enter"], "Open it"),
    line(["/"], "Search"),
    SECTIONS.map(({ key, title }) => line(["g", key], title)),
  ];
  ask({ title: "Keys", body: h("dl.facts", lines) });
}

/** To the next item after the focus, or the last one before it. */
function step(direction) {
  const items = [...document.querySelectorAll("main a.item")];
  const side = direction > 0 ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
  const beyond = items.filter((item) => document.activeElement.compareDocumentPosition(item) & side);
  beyond.at(direction > 0 ? 0 : -1)?.focus();
}
