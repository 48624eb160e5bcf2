"""The driver may be a Mac, so with `ssh` it must do without what only Linux has."""

import subprocess
import sys

from tests.sources.projects import MODULE, write
from tests.ssh import without_linux

SCRIPT = """
    import os, sys, own, numpy, drmaapool
    from drmaapool.cli import main

    assert not hasattr(os, "memfd_create")
    try:
        sys.exit(open("/proc/self/status"))
    except FileNotFoundError:
        pass

    def call(item):
        print("said")
        return own.version(), open("a.txt").read(), int(item.sum())

    site = sys.argv[1]
    with drmaapool.Pool(1, ssh=site, backend="local", ship="a.txt", output="driver") as pool:
        large = numpy.ones(1_000_000)
        assert pool.map(call, [large], checkpoint="checkpoint") == [("old", "text", len(large))]
        assert pool.apply(len, [pool.put(large)]) == len(large)
        assert len(pool.status().jobs) == len(pool.report().jobs) == 1
        with pool.cluster.get_client() as client:
            assert client.scheduler_info()["workers"]
        assert main(["jobs", "--ssh", site]) == 0
    assert len(list(drmaapool.Checkpoint("checkpoint").results())) == 1
    for words in (["report"], ["jobs"], ["clean"], ["sync", "--dry-run"]):
        assert main(words) == 0, words
"""


def test_a_driver_needs_nothing_of_linux(ssh_site, here):
    write(here, {"script.py": SCRIPT, "own.py": MODULE, "a.txt": "text"})
    words = [sys.executable, without_linux.__file__, "script.py", ssh_site.alias]
    result = subprocess.run(words, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert "said" in result.stdout
