"""The manual's links lead somewhere, and the README leads to every page."""

import re

import pytest
from markdown_it import MarkdownIt
from rig import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = sorted(CHECKOUT.glob("docs/*.md"))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page):
    """Each relative link and picture, as a path and an anchor."""
    for token in (child for block in tokens(page) for child in block.children or []):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    blocks = tokens(page)
    for at, block in enumerate(blocks):
        if block.type == "heading_open":
            title = "".join(child.content for child in blocks[at + 1].children)
            yield re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize(
    "page", [README, CHECKOUT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES} - {path for path, _ in links(README)} == set()
