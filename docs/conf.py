"""Sphinx builds the site from the README and the Markdown pages, as they stand in the repository."""

import re
from typing import Any

project = html_title = 'bucketdata'
extensions = ['myst_parser']
root_doc = 'README'
include_patterns = ['README.md', 'CONTRIBUTING.md', 'docs/*.md']
myst_heading_anchors = 3
html_theme = 'furo'
html_show_copyright = False


def page_groups(readme: str) -> dict[str, list[str]]:
    """The pages that each item of the README's list of docs links to, by the item's bold caption."""
    section = readme.partition('\n## Docs\n')[2]
    items = re.findall(r'^- \*\*(.+?):\*\*(.*(?:\n  .*)*)', section, re.MULTILINE)
    return {caption: re.findall(r'\]\(([^)]+)\.md\)', text) for caption, text in items}


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """The README's groups of pages are the site's menu."""
    if name == root_doc:
        for caption, pages in page_groups(source[0]).items():
            source[0] += '\n'.join(['', '```{toctree}', ':hidden:', f':caption: {caption}', *pages, '```', ''])


def setup(app: Any) -> None:
    app.connect('source-read', add_navigation)
