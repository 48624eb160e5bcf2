"""What the command line shows of where a pool or cluster comes from."""

from __future__ import annotations

import json
import os
import shlex
import sys
import time

from drmaapool.jobs.requests import RUN_FOLDER_VARIABLE

ORIGIN_FILE = "origin.json"


def describe_origin(role: str, logs: str, script: str, **more: object) -> str:
    """The text of the private folder's `ORIGIN_FILE`."""
    run = os.path.basename(os.environ.get(RUN_FOLDER_VARIABLE, "")) or None
    fields = {"role": role, "script": script, "logs": logs, "run": run, "started": time.time()}
    return json.dumps({"format": 1, **fields, **more})


def describe_script() -> str:
    """What this process runs, as the command line shows it."""
    if "ipykernel" in sys.modules:
        return os.environ.get("JPY_SESSION_NAME") or "a notebook"
    first, *arguments = sys.argv or [""]
    if not os.path.isfile(first):
        return "an interactive session" if first == "" else shlex.join(["python", first])
    return shlex.join([os.path.abspath(first), *arguments])
