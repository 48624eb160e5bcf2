"""What the tests run in an image, which has no pytest."""

import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import drmaapool


def triple(x):
    import only_in_image

    return only_in_image.triple(x)


def place_of(name):
    return importlib.import_module(name).PLACE


def is_importable(name):
    return importlib.util.find_spec(name) is not None


def in_both():
    import in_both

    return in_both.PLACE


def look_around():
    Path("from-the-worker").write_text("here")
    with tempfile.NamedTemporaryFile() as file:
        return drmaapool.job_info(), os.getcwd(), os.path.dirname(file.name)


def allocate(megabytes):
    return len(bytearray(megabytes * 1024**2))


def start_a_daemon_and_wait(path):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    daemon = subprocess.Popen(sleeper, start_new_session=True)
    Path(f"{path}.new").write_text(f"{os.getpid()} {daemon.pid}")
    os.rename(f"{path}.new", path)
    time.sleep(600)
