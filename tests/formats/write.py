"""``python write.py FOLDER`` stores each format, as the drmaapool on ``PYTHONPATH`` writes it.

This made release_1/, with version 0.1.0 on Python 3.11. In the text files, ``@NAME@`` stands for
what belongs to a machine. Files that are in the repository are never written again.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import drmaapool

COMMAND = [sys.executable, "-m", "drmaapool"]
SCRIPT = "import sys\nprint('the script got', sys.argv[1:])\nsys.exit(3)\n"


def store(source, target):
    data = source.read_bytes()
    if source.suffix not in (".pickle", ".checkpoint"):
        machine = {"PYTHON": sys.executable, "ROOT": os.getcwd(), "HOST": socket.gethostname()}
        for name, value in machine.items():
            data = data.replace(value.encode(), f"@{name}@".encode())
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(data)


def wait_for(pattern):
    while not (found := list(Path().glob(pattern))):
        time.sleep(0.1)
    return found[0]


def write_checkpoints(target):
    from tests.formats import maps

    for name, run in maps.MAPS.items():
        run(f"{name}.checkpoint")
    subprocess.run([*COMMAND, *maps.COMMAND, "--checkpoint=command.checkpoint"], check=True)
    for path in Path().glob("*.checkpoint"):
        store(path, target / path.name)


def write_pool_files(target):
    with drmaapool.Cluster(backend="local") as cluster:
        cluster.write_connection_file("connection.json")
        store(Path("connection.json"), target / "connection.json")
        store(wait_for("shared/*/contact.json"), target / "contact.json")
    with drmaapool.Pool(1, backend="local") as pool:
        pool.map_async(time.sleep, [0, 0, 60], chunksize=1)
        while '"done": 2' not in (progress := wait_for("shared/*/progress.json")).read_text():
            time.sleep(0.1)
        store(progress, target / "progress.json")
        store(progress.with_name("jobs.json"), target / "jobs.json")
        pool.terminate()


def write_run_files(target):
    """The files of a job that has been submitted, and is held before its Python starts."""
    Path("script.py").write_text(SCRIPT)
    hold = "--prologue=until [ -e go ]; do sleep 0.1; done"
    flags = ["--backend=local", "--resubmit=1", "--walltime=1h", "--log-dir=logs", hold]
    subprocess.run([*COMMAND, "run", *flags, "script.py", "an argument"], check=True)
    description = wait_for("shared/run-*/errand.json")
    fields = json.loads(description.read_text())
    description.write_text(json.dumps(fields | {"path": ["@PATH@"], "environ": {}}))
    description.with_name("driver-variables.sh").write_text("true\n")
    for pattern in ("script.py", "shared/run-*/*.*", "logs/run-*.json"):
        for path in Path().glob(pattern):
            store(path, target / "run" / path)
    description.write_text(json.dumps(fields))
    Path("go").touch()
    while description.exists():
        time.sleep(0.1)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    root = os.path.realpath(tempfile.mkdtemp())
    os.chdir(root)
    os.environ.update(DRMAAPOOL_HOST="127.0.0.1", DRMAAPOOL_SHARED_DIR=f"{root}/shared")
    write_checkpoints(target)
    write_pool_files(target / "pool")
    write_run_files(target)
    shutil.rmtree(root)
