import ast
import os
import re
import subprocess
import sys

import pytest

from tests.product.pages import CHECKOUT, PAGES, samples
from tests.scripts import run_script

# What a sample may take for granted, outside the README.
PRELUDE = """\
import os
import drmaapool

files = ["a.txt", "b.txt"]
for name in files:
    open(name, "w").close()

def analyse(path):
    return os.path.getsize(path)
"""


@pytest.mark.parametrize("page", [*filter(samples, PAGES)], ids=lambda page: page.name)
def test_a_pages_samples_run(page, here, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "local")
    monkeypatch.setenv("HOME", str(here))
    # The samples name hosts that are not ours to call, so this `ssh` runs its command here.
    (here / "bin").mkdir()
    (here / "bin/ssh").write_text("#!/bin/sh\nexec sh\n")
    (here / "bin/ssh").chmod(0o700)
    (here / ".profile").write_text(f"PATH={os.path.dirname(sys.executable)}:$PATH\n")
    monkeypatch.setenv("PATH", str(here / "bin"), prepend=os.pathsep)
    prelude = "" if page.name == "README.md" else PRELUDE
    assert "Traceback" not in run_script(here, "\n".join([prelude, *samples(page)])).stderr


def test_the_site_builds_without_warnings(tmp_path):
    words = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(words, cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "imap_unordered" in (tmp_path / "api/index.html").read_text()


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+)", PAGES[0].read_text()))
    assert {f"docs/{page.name}" for page in PAGES[1:]} - linked == set()
    assert [link for link in linked if not (CHECKOUT / link).exists()] == []


def test_troubleshooting_quotes_messages_that_exist():
    texts = [
        node.value
        for path in (CHECKOUT / "drmaapool").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()
    quoted = re.findall(r"^\| `([^`]+)` \|", page, re.M)
    assert len(quoted) > 20
    assert [words for words in quoted if not any(words in text for text in texts)] == []
