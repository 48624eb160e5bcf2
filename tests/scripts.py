"""Running a program as a user would, in a process of its own."""

import subprocess
import sys
import textwrap


def write_script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


def run_script(folder, text, *arguments, timeout=150, **options):
    """Run a script that must succeed, and return its finished process."""
    words = [sys.executable, str(write_script(folder, text)), *map(str, arguments)]
    result = subprocess.run(
        words, cwd=folder, capture_output=True, text=True, timeout=timeout, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
