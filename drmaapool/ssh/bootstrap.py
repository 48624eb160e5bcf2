"""What drmaapool runs first at a site: ``python -c THIS DIGEST``.

It says which Python it is, gets drmaapool's source from the driver unless that is in the cache,
and then answers the driver's calls. Any Python 3 must get as far as the first of these.
"""

import sys

# Without the working directory, where a file of the user's could shadow a module.
if __name__ == "__main__":
    sys.path[:] = filter(None, sys.path)

import contextlib
import io
import json
import os
import shutil
import tempfile
import zipfile

# The connection. Standard input and output are left to the login scripts.
INCOMING, OUTGOING = 7, 8


def cache_folder() -> str:
    """Where a site keeps what outlasts a pool."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.path.abspath(home), "drmaapool")


def _unpack(archive: bytes, folder: str) -> None:
    draft = ""
    try:
        os.makedirs(cache_folder(), 0o700, exist_ok=True)
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        os.rename(draft, folder)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.isdir(folder):  # Or another pool was quicker.
            sys.exit(
                "Cannot write in " + cache_folder() + ": " + str(error.strerror) + ". Make room "
                "there, or set XDG_CACHE_HOME in your login script to a folder that the nodes see."
            )


def main() -> None:
    """Greet the driver, and hand over to `drmaapool.ssh.calls`."""
    digest = sys.argv[1]
    folder = os.path.join(cache_folder(), "code", digest)
    facts = {
        "python": ".".join(map(str, sys.version_info[:2])),
        "executable": sys.executable,
        "has_code": os.path.isdir(folder),
    }
    os.write(OUTGOING, (json.dumps(facts) + "\n").encode())
    with open(INCOMING, "rb", closefd=False) as incoming:
        if not facts["has_code"]:
            size = int(incoming.readline() or sys.exit())
            _unpack(incoming.read(size), folder)
        with contextlib.suppress(OSError):  # The file system may have become read-only.
            os.utime(folder)
        sys.path.insert(0, folder)
        __import__("drmaapool.ssh.calls", fromlist=["serve"]).serve(incoming)


if __name__ == "__main__":
    main()
