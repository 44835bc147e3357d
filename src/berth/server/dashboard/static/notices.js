// What came of an action. Good news goes by itself, and bad news stays until it is dismissed.

import { h, render } from "./dom.js";
import { icon } from "./parts/icons.js";

const MAX_NOTICES = 4;
const SHOWN_MS = 6000;

let notices = [];
let serial = 0;

export function notify(tone, text) {
  const key = (serial += 1);
  show([...notices, { key, tone, text }].slice(-MAX_NOTICES));
  if (tone !== "bad") setTimeout(() => dismiss(key), SHOWN_MS);
}

export function clearNotices() {
  show([]);
}

function dismiss(key) {
  show(notices.filter((notice) => notice.key !== key));
}

function show(latest) {
  notices = latest;
  const one = ({ key, tone, text }) =>
    h(
      "div.notice",
      { key, role: tone === "bad" ? "alert" : "status" },
      h("span", { class: tone }, icon(tone)),
      h("p.message", text),
      h("button.plain", { onclick: () => dismiss(key) }, "Dismiss"),
    );
  render(document.getElementById("notices"), notices.map(one));
}
