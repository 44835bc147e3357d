// Starts the page, and holds all that changes: who is signed in, which view is open, and its data.

import { get, redeem } from "./api.js";
import { closeDialog } from "./dialog.js";
import { render } from "./dom.js";
import { setClock } from "./format.js";
import { listenForKeys } from "./keys.js";
import { Poll } from "./live.js";
import { clearNotices } from "./notices.js";
import { amended, here } from "./place.js";
import { shell } from "./shell.js";
import { signInPage } from "./sign-in.js";
import { applyTheme } from "./theme.js";
import { forgetToken, keepToken, shareToken, signOutEverywhere, token } from "./token.js";
import { viewAt } from "./views/index.js";

const SESSION_PERIOD_MS = 10_000;
const TICK_MS = 1000;

const root = document.getElementById("app");

let session = null;
let open = null;
let refusal = null;

/** The fragment has changed, or the token has. */
async function arrive() {
  const { code } = here().query;
  if (code) {
    history.replaceState(null, "", amended({ code: null }));
    if (isSecureContext) await redeem(code).then(signIn, (error) => (refusal = error.message));
  }
  if (!token()) leave();
  else if (!session) session = new Poll(loadSession, sessionLoaded, SESSION_PERIOD_MS);
  else if (session.data && open?.hash !== location.hash) openView();
  draw();
}

function signIn(value) {
  leave();
  keepToken(value);
  refusal = null;
}

function signOut() {
  signOutEverywhere();
  arrive();
}

/** Nothing that was seen with a token outlasts it. */
function leave() {
  closeView();
  closeDialog();
  clearNotices();
  session?.stop();
  session = open = null;
}

async function loadSession() {
  const loaded = await get("session");
  setClock(loaded.now);
  return loaded;
}

function sessionLoaded() {
  if (open && session.data.version !== open.version) return location.reload();
  // An agent's token is a good one, and is of no use here.
  if (["Unauthorized", "Forbidden"].includes(session.error?.code)) return refuse(session.error);
  if (session.data && !open) openView();
  draw();
}

function refuse(error) {
  refusal = error.message;
  forgetToken();
  arrive();
}

function closeView() {
  open?.poll.stop();
  open?.view.close?.();
}

function openView() {
  closeView();
  const place = here();
  const view = viewAt({
    ...place,
    session: session.data,
    scope: session.data.namespace ?? place.query.ns ?? "*",
    redraw,
    refresh: () => open?.poll.refresh(),
  });
  const poll = new Poll(view.load, () => (poll.error?.code === "Unauthorized" ? refuse(poll.error) : draw()));
  const page = [...place.path, place.query.after].join("/");
  const moved = open !== null && open.page !== page && !document.activeElement.matches("input[type=search]");
  open = { view, poll, page, hash: location.hash, version: session.data.version };
  if (moved) {
    closeDialog();
    window.scrollTo(0, 0);
    document.getElementById("main").focus({ preventScroll: true });
  }
}

function draw() {
  document.title = open ? `${open.view.title} · Berth` : "Berth";
  if (open) {
    render(root, shell({ session: session.data, view: open.view, poll: open.poll, signOut, redraw }));
  } else {
    const submit = (value) => (signIn(value), arrive());
    const problem = session ? session.error?.message : refusal;
    render(root, signInPage({ problem, waiting: session !== null, submit }));
  }
}

let drawing = false;

/** Many calls within one frame draw once. */
function redraw() {
  if (drawing) return;
  drawing = true;
  requestAnimationFrame(() => {
    drawing = false;
    draw();
  });
}

applyTheme();
listenForKeys();
addEventListener("hashchange", arrive);
document.addEventListener("visibilitychange", draw);
setInterval(redraw, TICK_MS); // Ages grow, and data goes stale, with no reply to say so.
await arrive();
shareToken(arrive);
