"""The manual's pages, and their code."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def samples(page):
    """A page's Python blocks, less those that follow a comment ``<!-- not run: why -->``."""
    blocks = re.findall(
        r"(<!-- not run: [^\n]*\n+)?^```python\n(.*?)^```", page.read_text(), re.S | re.M
    )
    return [code for excuse, code in blocks if not excuse]
