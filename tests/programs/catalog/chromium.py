"""Headless Chromium, with Playwright. The list is the rows of a page, whose script calls out."""

from urllib.parse import urlsplit

import aiohttp
from playwright.async_api import async_playwright

from tests.e2e.dashboard.browser import FLAGS
from tests.programs import outside
from tests.programs.program import Program, source

DEVTOOLS_PORT = 9222


class Chromium(Program):
    library = async_playwright

    @staticmethod
    def task():
        # It will not start as root without --no-sandbox.
        options = ["--headless", "--no-sandbox", f"--remote-debugging-port={DEVTOOLS_PORT}", *FLAGS]
        return {
            "command": ["chromium", *options, "about:blank"],
            "ready": {"exec": ["bash", "-c", f": < /dev/tcp/127.0.0.1/{DEVTOOLS_PORT}"], "timeout": "30s"},
        }

    async def connect(self, stack):
        endpoint = await self.actor.endpoint(DEVTOOLS_PORT)
        # Chromium puts the request's Host into its address, and nothing here resolves that name.
        async with aiohttp.request("GET", f"{endpoint.url}/json/version", headers=endpoint.headers) as response:
            version = await response.json()
        url = endpoint.url.replace("http", "ws") + urlsplit(version["webSocketDebuggerUrl"]).path
        browser = await self.library.chromium.connect_over_cdp(url, headers=endpoint.headers, timeout=0)
        stack.push_async_callback(browser.close)  # This only disconnects.
        (self._page,) = browser.contexts[0].pages
        self._devtools = await browser.new_browser_cdp_session()
        # Chromium does not count its clients, but drops such a context when it sees that its client has gone.
        await self._devtools.send("Target.createBrowserContext", {"disposeOnDetach": True})

    async def set_up(self):
        await self._page.set_content(f"<ol id=list hidden></ol><script>{source('caller.js')}</script>")
        await self._page.evaluate("url => { caller = new Caller(url, WebSocket) }", outside.URL)

    async def append(self, number):
        await self._page.evaluate("number => list.insertAdjacentHTML('beforeend', `<li>${number}`)", number)

    async def entries(self, start):
        return await self._page.evaluate("start => [...list.children].slice(start).map(row => +row.textContent)", start)

    async def clients(self):
        return len((await self._devtools.send("Target.getBrowserContexts"))["browserContextIds"])

    async def call_out(self):
        return await self._page.evaluate("caller.call()")
