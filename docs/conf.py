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


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """The README's table of pages is the site's menu."""
    if name == root_doc:
        pages = re.findall(r'^\| \[[^]]*\]\((\S+)\.md\)', source[0], re.MULTILINE)
        source[0] += '\n'.join(['', '```{toctree}', ':hidden:', *pages, '```', ''])


def setup(app: Any) -> None:
    app.connect('source-read', add_navigation)
