"""The machine's Chromium, kept off the network, and a tab that notes whatever a page should never do."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.e2e.harness.waiting import PATIENCE_S

CHROMIUM = shutil.which("chromium")
FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)


@contextmanager
def chromium(*flags):
    expect.set_options(timeout=PATIENCE_S * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS + flags) as browser,
    ):
        yield browser


class Tab:
    def __init__(self, context, origin):
        self.page, self.origin = context.new_page(), origin
        self.faults = []
        self.expects_refusals = False
        """Chromium logs an error for each request that fails."""
        self.page.set_default_timeout(PATIENCE_S * 1000)
        self.page.on("console", self._logged)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack or error.message))
        self.page.on("dialog", lambda dialog: (self.faults.append(f"A script ran: {dialog.message}"), dialog.dismiss()))
        self.page.on("request", lambda sent: sent.url.startswith(f"{origin}/") or self.faults.append(sent.url))

    def _logged(self, message):
        excused = self.expects_refusals and message.text.startswith("Failed to load resource")
        if message.type in ("error", "warning") and not excused:
            self.faults.append(message.text)

    def go(self, place):
        self.page.goto(f"{self.origin}/ui/#/{place}")
        return self

    def sign_out(self):
        self.button("Sign out").or_(self.button("Sign in")).wait_for()
        if self.button("Sign out").count():
            self.button("Sign out").dispatch_event("click")
        return self

    def sign_in(self, token):
        self.sign_out()
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")
        return self

    @property
    def main(self):
        return self.page.get_by_role("main")

    @property
    def title(self):
        return self.page.get_by_role("heading", level=1)

    def card(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def row(self, name):
        return self.page.get_by_role("row").filter(has=self.link(name))

    def confirm(self, verb):
        self.page.get_by_role("dialog").get_by_role("button", name=verb).click()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
