"""The first program in an image: ``python3 in_image.py SPEC ARGS`` becomes ``python ARGS``.

It sets the user's variables, which the runtime would read as shell code, and finds a Python of
the driver's version. It must start on any Python 3.6 or later, and uses only the standard library.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys

OUTSIDE_ONLY = "DRMAAPOOL_JOB_OUTSIDE_ONLY"
"""Lists the variables that were set for the runtime alone."""

THREAD_LIBRARY = "/.drmaapool/lib/libpthread.so.0"
"""The node's. psutil links to it, and a minimal image may lack it: since glibc 2.34 it is empty."""

_GPU_LIBRARIES = "/.singularity.d/libs"


def _interpreter(version: str, *, search: bool) -> str:
    here = ".".join(map(str, sys.version_info[:2]))
    if here == version:
        return sys.executable
    check = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] != {version!r})"
    for name in (f"python{version}", "python") if search else ():
        path = shutil.which(name)
        if path and subprocess.call([path, "-c", check], stderr=subprocess.DEVNULL) == 0:
            return path
    sys.exit(
        f"The image runs Python {here} ({sys.executable}) and the driver runs Python {version}. "
        f"Functions cannot pass between the two. Use an image with Python {version}, or if this "
        "one has it, give its path as `python`."
    )


def _add_libraries(folder: str) -> None:
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), folder])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as file:
        spec = json.load(file)
    python = _interpreter(spec["python_version"], search=not spec["python"])
    for name in os.environ.pop(OUTSIDE_ONLY, "").split():
        os.environ.pop(name, None)
    for name, value in spec["variables"].items():
        os.environb[name.encode()] = value.encode(errors="surrogateescape")
    if "LD_LIBRARY_PATH" in spec["variables"]:
        _add_libraries(_GPU_LIBRARIES)
    try:
        ctypes.CDLL(os.path.basename(THREAD_LIBRARY))
    except OSError:
        _add_libraries(os.path.dirname(THREAD_LIBRARY))
    os.execv(python, [python, *sys.argv[2:]])


if __name__ == "__main__":
    main()
