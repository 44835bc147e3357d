// What surrounds every view: the sections, the namespace, who is signed in, and how fresh the data is.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { showKeys } from "./keys.js";
import { icon } from "./parts/icons.js";
import { empty, select } from "./parts/widgets.js";
import { href, SECTIONS } from "./place.js";
import { chooseTheme, theme, THEMES } from "./theme.js";

const REFUSALS = { NotFound: "Not found", Forbidden: "Not for this token", Invalid: "Not a valid address" };

export function shell({ session, view, poll, signOut, redraw }) {
  // A refusal is a fresh answer, and what was shown before it is no longer so.
  const refusal = REFUSALS[poll.error?.code];
  const stale = poll.stale && !refusal;
  const link = ({ id, path, title }) =>
    h("a", { href: href(path), "aria-current": view.section === id && "page" }, icon(id), title);
  return h(
    "div.shell",
    h("button.skip", { onclick: () => document.getElementById("main").focus() }, "Skip to the content"),
    h(
      "header.side",
      h("a.brand", { href: href([]) }, h("img", { src: "icon.svg", alt: "" }), "Berth"),
      h("nav", { "aria-label": "Sections" }, SECTIONS.map(link)),
      account(session, signOut, redraw),
    ),
    h(
      "main",
      { id: "main", tabindex: -1 },
      h("div.top", heading(view), view.scope && namespaces(session, view), freshness(poll, stale)),
      stale && staleBanner(poll),
      view.controls?.(),
      refusal
        ? empty(refusal, poll.error.message)
        : poll.data && h("div.content", { key: view.title, class: stale && "stale" }, view.render(poll.data)),
    ),
  );
}

function heading({ title, trail = [] }) {
  const crumbs = trail.map((crumb) => h("a.crumb", { href: crumb.href }, crumb.title));
  return h("div.heading", crumbs, h("h1", title));
}

function namespaces(session, { scope, rescoped }) {
  if (session.namespace) return h("span.muted", `Namespace ${session.namespace}`);
  const choices = [...new Set(["*", ...session.namespaces, scope])];
  const choose = ({ target }) => (location.hash = rescoped(target.value === "*" ? null : target.value));
  const choice = (name) => [name, name === "*" ? "All namespaces" : name];
  return select({ "aria-label": "Namespace", value: scope, onchange: choose }, choices.map(choice));
}

function freshness(poll, stale) {
  if (stale) return h("span.freshness.bad", icon("bad"), "Not live");
  return poll.data || poll.error ? h("span.freshness.good", icon("good"), "Live") : h("span.freshness", "Loading");
}

/** The age is outside the alert, or a screen reader would say all of it again each second. */
function staleBanner(poll) {
  return h(
    "div.banner",
    icon("bad"),
    h("strong", { role: "alert" }, poll.error?.message ?? "The server has not answered yet."),
    h("span", poll.data && `What you see is ${duration(poll.ageMs)} old. `, "This page keeps trying."),
  );
}

function account(session, signOut, redraw) {
  const choose = ({ target }) => (chooseTheme(target.value), redraw());
  const role = `${session.role} of ${session.namespace ?? "the cluster"}`;
  return h(
    "div.account",
    h("div.who", h("strong", session.name), h("span.muted", role)),
    select({ "aria-label": "Theme", value: theme(), onchange: choose }, Object.entries(THEMES)),
    h("button.plain", { onclick: showKeys }, "Keys", h("kbd", { "aria-hidden": "true" }, "?")),
    h("button.plain", { onclick: signOut }, "Sign out"),
    h("span.version.muted", `Version ${session.version}`),
  );
}
