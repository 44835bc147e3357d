// The page for someone who has no token yet.

import { h } from "./dom.js";

export function signInPage({ problem, waiting, submit }) {
  const send = (event) => {
    event.preventDefault();
    submit(new FormData(event.target).get("token").trim());
  };
  const field = { name: "token", type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" };
  if (!isSecureContext) {
    const warning = "A token would travel in the clear from here. Open this page with https://.";
    return h("main.sign-in", h("p.banner", { role: "alert" }, warning));
  }
  return h(
    "main.sign-in",
    h("div.brand", h("img", { src: "icon.svg", alt: "" }), "Berth"),
    waiting
      ? h("p.muted", { role: "status" }, problem ? `${problem} This page keeps trying.` : "Signing in…")
      : h(
          "form.card",
          { onsubmit: send },
          h("h1", "Sign in"),
          h("p.muted", "Run ", h("code", "berth ui"), " to arrive signed in, or paste a token."),
          problem && h("p.banner", { role: "alert" }, problem),
          h("label.field", "Token", h("input", { ...field, autofocus: true })),
          h("button.solid", "Sign in"),
        ),
  );
}
