// The one modal dialog. The browser traps the focus in it, closes it on Escape, and gives the focus back.

import { h, render } from "./dom.js";

const dialog = document.getElementById("dialog");

/** Resolves to the values of the fields in `body` if the user confirms, or else to null. */
export function ask({ title, body, confirm, danger = false }) {
  return new Promise((resolve) => {
    const submit = (event) => {
      event.preventDefault();
      resolve(Object.fromEntries(new FormData(event.target)));
      dialog.close();
    };
    const buttons = h(
      "div.buttons",
      // It comes first, so that a stray Enter destroys nothing.
      h("button", { type: "button", onclick: closeDialog }, confirm ? "Cancel" : "Close"),
      confirm && h("button", { class: danger ? "danger solid" : "solid" }, confirm),
    );
    render(dialog);
    render(dialog, h("form", { onsubmit: submit }, h("h2", { id: "dialog-title" }, title), body, buttons));
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.showModal();
  });
}

export function closeDialog() {
  dialog.close();
}
