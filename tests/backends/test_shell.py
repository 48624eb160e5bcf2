import os
import signal
from pathlib import Path

from drmaapool.backends import Output
from drmaapool.backends.shell import run_command
from tests.systems import wait_until


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_streams_status_and_environment():
    script = r'read line; printf "%s\377" "$A$line"; echo oops >&2; exit 3'
    assert run_command(["/bin/sh", "-c", script], {"A": "a"}) == Output(3, "a\ufffd", "oops\n")


def test_a_command_is_looked_up_on_the_given_path(tmp_path):
    assert run_command(["true"], {"PATH": str(tmp_path)}).status == 127
    assert run_command([str(tmp_path)]).status == 126


def test_long_output_arrives_whole():
    assert len(run_command(["head", "-c", "3000000", "/dev/zero"]).stdout) == 3_000_000


def test_a_hung_command_dies_with_its_children():
    def attempt():
        # On a loaded machine the shell may not have got as far as echo.
        output = run_command(["sh", "-c", "sleep 600 & echo $!; wait"], timeout=0.5)
        assert output.status == 124
        return output.stdout

    child = int(wait_until(attempt))
    wait_until(lambda: not is_alive(child))


def test_a_child_left_on_the_pipes_is_neither_awaited_nor_killed():
    output = run_command(["sh", "-c", "sleep 600 & echo $!"])
    child = int(output.stdout)
    assert output.status == 0 and is_alive(child)
    os.kill(child, signal.SIGKILL)
