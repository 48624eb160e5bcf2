"""What the tests map. Workers import this module, so it is light."""

import ctypes
import os
import subprocess
import sys
import time

state = None


def identity(value):
    return value


def square(x):
    return x * x


def add(a, b=0):
    return a + b


def invert(x):
    return 1 / x


def pid(_=None):
    return os.getpid()


def throw(error):
    raise error


def remember(value):
    global state
    state = value


def recall(_=None):
    return state


def unpicklable_result(_):
    return (x for x in ())


def segfault():
    ctypes.string_at(0)


def note(path, text):
    """Add a line to a file that several processes write."""
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    return path.read_text().splitlines() if path.exists() else []


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return "released"


def announce_and_wait(path):
    """Write ``path.started``, then wait until ``path`` exists."""
    note(f"{path}.started", os.getpid())
    return wait_for(path)


def hang_with_children(path):
    """Start a child and a daemon, write the three process ids to ``path``, and never return."""
    child = subprocess.Popen(["sleep", "3600"])
    daemon = "import subprocess as s; print(s.Popen(['setsid', 'sleep', '3600'], stdout=-3).pid)"
    orphan = int(subprocess.check_output([sys.executable, "-c", daemon]))
    note(path, f"{os.getpid()} {child.pid} {orphan}")
    child.wait()


class Stubborn(Exception):
    """Pickle cannot rebuild it from its ``args``."""

    def __init__(self, code, place):
        super().__init__(f"code {code} at {place}")
        self.code = code


class Unsendable:
    def __reduce__(self):
        raise TypeError("cannot be packed")


class Unreadable:
    def __reduce__(self):
        return throw, (TypeError("cannot be unpacked"),)


class Lethal:
    """Unpickling it ends the process."""

    def __reduce__(self):
        return os._exit, (9,)
