"""Logging in with the system's ssh, and what a user is told when that fails."""

import subprocess
import tempfile

import pytest

import drmaapool
from drmaapool.ssh.login import Login
from drmaapool.system.framing import wait_readable
from tests.systems import wait_until


def configure(site, *lines):
    with site.config.open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


@pytest.mark.parametrize("destination", ["-oProxyCommand=false", "ssh -p 22 host", "a\nb"])
def test_a_destination_cannot_be_a_flag_or_a_command(destination, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(drmaapool.ConfigError) as caught:
        drmaapool.Pool(1, ssh=destination)
    assert "not on PATH" not in str(caught.value)


def test_without_the_program(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(drmaapool.ConfigError, match="needs the program `ssh`"):
        drmaapool.Pool(1, ssh="rig-slurm")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("HostKeyAlias rig-sge", "Host key verification failed"),
        ("HostKeyAlias unheard-of", "Host key verification failed"),
        ("PubkeyAuthentication no", "Permission denied"),
    ],
    ids=["changed key", "unknown key", "denied"],
)
def test_a_failed_login_is_told_in_ssh_s_words(ssh_site, here, line, words):
    configure(ssh_site, line)
    with pytest.raises(drmaapool.SubmitError, match=rf"(?s){words}.*`ssh rig-slurm true`"):
        drmaapool.Pool(1, ssh=ssh_site.alias)
    assert not list(here.iterdir())


def test_a_missing_interpreter_is_named_as_text(ssh_site, here):
    with pytest.raises(drmaapool.Error, match=r"There is no program /no/`touch`;python here"):
        drmaapool.Pool(1, ssh=ssh_site.alias, python="/no/`touch`;python")


def test_pools_share_an_open_connection_and_leave_it_open(ssh_site, here):
    proxy = ssh_site.proxy()
    ssh_site.run("echo 'read -t 1 answer; echo Are you sure' >>~/.profile")
    with tempfile.TemporaryDirectory() as folder:
        configure(ssh_site, "ControlMaster auto", f"ControlPath {folder}/c", "ControlPersist 5m")
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run(["ssh", ssh_site.alias, "true"], check=True, **quiet)
        try:
            for _ in range(2):
                with drmaapool.Pool(1, ssh=ssh_site.alias, backend="local") as pool:
                    assert pool.apply(abs, (-1,)) == 1
        finally:
            subprocess.run(["ssh", "-O", "exit", ssh_site.alias], check=True, **quiet)
    assert proxy.connections == 1
    wait_until(lambda: not ssh_site.leftovers())


def test_a_login_script_that_starts_another_shell(ssh_site, here):
    ssh_site.run("echo 'exec sh' >>~/.profile")
    with pytest.raises(drmaapool.SubmitError, match="only in an interactive one"):
        drmaapool.Pool(1, ssh=ssh_site.alias)


def test_a_program_that_a_login_script_leaves_running_does_not_keep_ssh_alive(ssh_site, here):
    ssh_site.run("echo 'sleep 600 </dev/null >/dev/null 2>&1 &' >>~/.profile")
    with Login(ssh_site.alias, "echo mark $(shopt -p login_shell) >&8") as login:
        assert login.read_after("mark") == b" shopt -s login_shell\n"
        assert wait_readable(login.socket.fileno(), 60)
        assert login.socket.recv(1) == b""


def test_a_home_that_cannot_be_written(ssh_site, here):
    ssh_site.run("chmod 500 ~")
    try:
        with pytest.raises(drmaapool.Error, match=r"Cannot write in .*XDG_CACHE_HOME") as caught:
            drmaapool.Pool(1, ssh=ssh_site.alias)
    finally:
        ssh_site.run("chmod 700 ~")
    assert "Traceback" not in str(caught.value)
