"""The manual as data: the code, links and headings of README.md, CONTRIBUTING.md and each page below docs/."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


class Page:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()
        self._tokens = MarkdownIt().enable("table").parse(self.text)
        self._inline = [child for token in self._tokens for child in token.children or ()]

    def blocks(self, *languages):
        """The language and the text of each block of code in one of these."""
        return [(token.info, token.content) for token in self._tokens if token.info in languages]

    @property
    def spans(self):
        """The code that stands in sentences and tables."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        return [target for token in self._inline if (target := token.attrs.get("href") or token.attrs.get("src"))]

    @property
    def anchors(self):
        """As GitHub makes them from headings."""
        headings = (self._tokens[at + 1] for at, token in enumerate(self._tokens) if token.type == "heading_open")
        return [re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-") for heading in headings]


README = Page(ROOT / "README.md")
PAGES = {
    page.path: page
    for page in (README, Page(ROOT / "CONTRIBUTING.md"), *map(Page, sorted((ROOT / "docs").rglob("*.md"))))
}
