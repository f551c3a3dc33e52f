"""Sphinx's settings for `make docs`. The site's root is the repository's, so links work in both."""

import re
from typing import Any

project = "lightning-lazydata"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
myst_heading_anchors = 3
highlight_language = "none"
smartquotes = False

html_theme = "furo"
html_title = project
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """Makes the sidebar from the README's list of pages."""
    if name == root_doc:
        contents = source[0].partition("\n## Manual\n")[2]
        for part, links in re.findall(r"^- \*\*(\w+):\*\*(.*?)(?=^\S)", contents, re.MULTILINE | re.DOTALL):
            pages = "\n".join(re.findall(r"\]\((.+?)\.md\)", links))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"


def setup(app: Any) -> None:
    app.connect("source-read", add_navigation)
