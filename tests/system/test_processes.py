import os
import subprocess
import sys

import pytest

from drmaapool.system import processes
from drmaapool.system.polling import wait_until
from tests.scripts import run_script


@pytest.fixture
def family():
    """A session's leader and its child, which both ignore SIGTERM."""
    words = ["bash", "-c", "trap '' TERM; sleep 100 & echo $!; wait"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as leader:
        yield leader.pid, int(leader.stdout.readline())
        processes.kill_tree(leader.pid)


@pytest.mark.parametrize("end", [processes.kill_tree, processes.end_session])
def test_a_tree_ends_and_its_zombie_is_not_alive(family, end, monkeypatch):
    monkeypatch.setattr(processes, "_SESSION_GRACE", 0.1)
    assert all(map(processes.is_alive, family))
    end(family[0])
    assert wait_until(lambda: not any(map(processes.is_alive, family)), 60)
    os.kill(family[0], 0)  # It has not been reaped.


def test_ancestors(family):
    assert processes.is_ancestor(os.getpid())
    assert not processes.is_ancestor(family[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_start_time_is_the_kernels(family):
    """Stored claims and records hold this value."""
    with open(f"/proc/{family[0]}/stat") as file:
        ticks = int(file.read().rpartition(")")[2].split()[19])
    assert round(processes.start_time(family[0]) * os.sysconf("SC_CLK_TCK")) == ticks


@pytest.mark.parametrize(
    ("code", "words"),
    [(3, "exited with status 3"), (-9, "was killed by SIGKILL"), (-99, "was killed by signal 99")],
)
def test_exits_in_words(code, words):
    assert processes.describe_exit(code) == words


def test_the_package_imports_nothing_slow(tmp_path):
    script = """
        import sys
        from drmaapool.system import files, framing, polling, processes
        print(*{"asyncio", "dask", "psutil"} & set(sys.modules))
    """
    assert run_script(tmp_path, script).stdout == "\n"
