"""The manual's page on debugging, followed from the failing script to its fix."""

import os
import re
import subprocess
import sys

from drmaapool import Checkpoint
from tests.debugging.test_terminal import ask, terminal
from tests.product.pages import CHECKOUT


def test_the_failing_script_is_debugged_and_fixed(here):
    page = (CHECKOUT / "docs/debugging.md").read_text()
    script = here / "analyse.py"
    script.write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])

    def run(**variables):
        variables = {**os.environ, "DRMAAPOOL_BACKEND": "local", **variables}
        words = [sys.executable, script]
        return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=120)

    failed = run().stderr
    assert "Item 2 failed in job" in failed
    assert "line 8, in mean\n    values = [float(word) for word in sample.split()]\n" in failed
    assert "reading 3 n/a" in failed
    with terminal(script, "-m", "pdb", "-c", "continue") as child:
        if sys.version_info < (3, 12):
            ask(child, "up")
        ask(child, "p sample")
        child.expect_exact("'3 n/a'\r\n(Pdb)")
    stored = Checkpoint("means.checkpoint")
    assert dict(stored.results()).items() >= {("1.5 2.5", 2), ("4 6", 5)}
    assert [item for item, _ in stored.failures()] == ["3 n/a"]

    script.write_text(script.read_text().replace("split()]", 'split() if word != "n/a"]'))
    assert "DRMAAPOOL_REUSE_CHANGED=1" in run().stderr
    fixed = run(DRMAAPOOL_REUSE_CHANGED="1", DRMAAPOOL_BACKEND="inline").stdout
    assert "[2.0, 5.0, 3.0, 8.0]" in fixed and "reading 4 6" not in fixed
    assert list(stored.failures()) == []
