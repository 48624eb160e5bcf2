"""Other tests trust these helpers to see what is left at a site, and to break a connection."""

import os
import subprocess

import pytest

from tests.routes import SGE, SLURM
from tests.systems import wait_until


@pytest.mark.parametrize("ssh_site", [SLURM, SGE], ids=["slurm", "sge"], indirect=True)
def test_a_site_shares_no_files_and_its_leftovers_are_seen(ssh_site, tmp_path):
    assert not os.access(ssh_site.home, os.R_OK)
    assert ssh_site.run(f"ls {tmp_path}", check=False).returncode
    ssh_site.run("python -c 'import distributed, numpy' && ! python -c 'import drmaapool'")
    assert not ssh_site.leftovers()

    ssh_site.write("job.sh", "#!/bin/sh\ntrue\n")
    submit = "sbatch --hold -a 1-2" if ssh_site.route is SLURM else "qsub -h -t 1-2"
    script = f"{submit} ~/job.sh; mkdir 20250101-000000-abcdef; sleep 600 >/dev/null 2>&1 &"
    login = subprocess.run(["ssh", ssh_site.alias, script], capture_output=True, input=b"")
    assert b"Welcome" in login.stdout and b"for tests only" in login.stderr
    left = ssh_site.leftovers()
    assert len(ssh_site.route.live(left["jobs"])) == 2
    assert left["folders"] == [f"{ssh_site.home}/20250101-000000-abcdef"]
    wait_until(lambda: list(ssh_site.processes().values()) == ["sleep 600"])


def test_the_proxy_holds_cuts_and_restores(ssh_site):
    proxy = ssh_site.proxy(delay=0.001)
    words = ["ssh", "-q", ssh_site.alias, "echo; echo ready; cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as ssh:
        assert b"ready\n" in ssh.stdout
        proxy.black_hole()
        sent = proxy.sent
        ssh.stdin.write(b"held\n")
        ssh_site.run("true")
        assert proxy.sent == sent
        proxy.restore()
        assert ssh.stdout.readline() == b"held\n"
        proxy.cut()
        assert ssh.wait(60) == 255
    assert subprocess.run(words, input=b"", capture_output=True).returncode == 255
    proxy.restore()
    assert subprocess.run(words, input=b"", capture_output=True).returncode == 0
