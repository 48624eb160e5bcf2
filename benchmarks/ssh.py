"""Measure what ssh costs a pool: with a delay on the link, and beside a pool at the site."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import drmaapool
from benchmarks import work
from benchmarks.bench import Bench, Failed, open_bench
from benchmarks.peers import LOOPBACK
from benchmarks.rig import MARK, comes_true, tidy_on_signal
from tests.ssh_proxy import Proxy

_OPTIONS = {"backend": "slurm", "host": LOOPBACK, "idle_timeout": "1h", "output": "driver"}
_WORKERS, _ITEM_SECONDS, _MAP_SECONDS = 64, 0.01, 30
_TRIVIAL_ITEMS = 2_000_000
# In seconds, each way.
_DELAYS = (0.025, 0.05)


@contextlib.contextmanager
def _login_node(bench: Bench) -> Iterator[int]:
    """Run an sshd for this user on loopback, put an `ssh` for it in ``bin``, and yield its port."""
    folder, key = bench.folder, bench.folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    passed = (MARK, "SLURM_CONF", "PYTHONPYCACHEPREFIX", "XDG_STATE_HOME")
    variables = " ".join(f'"{name}={bench.environ[name]}"' for name in passed)
    (folder / "sshd_config").write_text(
        f"ListenAddress {LOOPBACK}:{port}\nHostKey {key}\nPidFile {folder}/sshd.pid\n"
        f"AuthorizedKeysFile {key}.pub\nAuthenticationMethods publickey\nStrictModes no\n"
        f'SetEnv {variables} "XDG_CACHE_HOME={folder}/cache"\n'
    )
    (folder / "known_hosts").write_text(f"bench {(folder / 'key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"IdentityFile {key}\nHostKeyAlias bench\nUserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "bin").mkdir()
    script = f'#!/bin/sh\nexec {shutil.which("ssh")} -F "{folder}/ssh_config" "$@"\n'
    (folder / "bin/ssh").write_text(script)
    (folder / "bin/ssh").chmod(0o700)
    bench.environ["PATH"] = os.pathsep.join([str(folder / "bin"), bench.environ["PATH"]])
    words = ["/usr/sbin/sshd", "-D", "-f", folder / "sshd_config", "-E", folder / "sshd.log"]
    with subprocess.Popen(words) as daemon:
        try:
            if not comes_true((folder / "sshd.pid").exists, 10):
                raise Failed(f"sshd did not start:\n{(folder / 'sshd.log').read_text()}")
            yield port
        finally:
            daemon.terminate()


@contextlib.contextmanager
def _warm_pool(workers: int, per_job: int, port: int | None) -> Iterator[drmaapool.Pool]:
    options = {**_OPTIONS, "workers_per_job": per_job, "shared_dir": os.path.abspath("shared")}
    if port:
        options.update(ssh=f"ssh://{LOOPBACK}:{port}", python=sys.executable)
    with drmaapool.Pool(workers, **options) as pool:
        pool.cluster.scale(workers)
        while len(set(pool.map(work.process_id, [0.5] * workers, chunksize=1))) < workers:
            pass
        yield pool


def busy(port: int | None) -> float:
    """The share of the workers' time that the items took, over the whole of a map."""
    items = round(_WORKERS * _MAP_SECONDS / _ITEM_SECONDS)
    with _warm_pool(_WORKERS, _WORKERS, port) as pool:
        began = time.perf_counter()
        results = pool.map(functools.partial(work.sleep_for, _ITEM_SECONDS), range(items))
        seconds = time.perf_counter() - began
    if sum(results) != items:
        sys.exit("The results are wrong.")
    return _MAP_SECONDS / seconds


def trivial(port: int | None) -> float:
    """Items a second, as the median of five maps."""
    rates, expected = [], list(range(1, _TRIVIAL_ITEMS + 1))
    with _warm_pool(2, 1, port) as pool:
        for _ in range(5):
            began = time.perf_counter()
            results = pool.map(work.increment, range(_TRIVIAL_ITEMS))
            rates.append(_TRIVIAL_ITEMS / (time.perf_counter() - began))
            if results != expected:
                sys.exit("The results are wrong.")
            del results
    return statistics.median(rates)


def _measure(bench: Bench, row: str, port: int | None) -> float:
    program = f"from benchmarks import ssh; print('figure', ssh.{row}({port}))"
    return float(bench.python("-c", program, timeout=600).rpartition("figure ")[2].split()[0])


def _print_row(
    name: str, over_ssh: str, at_site: str, ratio: float, target: str, met: bool
) -> None:
    verdict = "" if met else ": **missed**"
    print(f"| {name} | {over_ssh} | {at_site} | {ratio:.2f} | {target}{verdict} |", flush=True)


def _compare(bench: Bench, port: int, rows: list[str], repeats: int) -> None:
    print("| work | over ssh | at the site | ratio | target |\n| --- | ---: | ---: | ---: | --- |")
    if "trivial" in rows:
        turns = [[_measure(bench, "trivial", p) for p in (port, None)] for _ in range(repeats)]
        far, near = map(statistics.median, zip(*turns, strict=True))
        figures = f"{far:,.0f}/s", f"{near:,.0f}/s", far / near
        _print_row("trivial items, no delay", *figures, "0.5 or more", far >= near / 2)
    if "busy" in rows:
        near = _measure(bench, "busy", None)
        for delay in _DELAYS:
            with contextlib.closing(Proxy(port, delay)) as proxy:
                far = _measure(bench, "busy", proxy.port)
            name = f"10 ms items, {delay * 1000:.0f} ms of delay each way"
            figures = f"{far:.1%} busy", f"{near:.1%} busy", far / near
            _print_row(name, *figures, "90% busy or more", far >= 0.9)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ssh", description=__doc__)
    rows = ["trivial", "busy"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--repeats", type=int, default=3, help="turns at the trivial items")
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be positive")
    try:
        with open_bench() as bench, _login_node(bench) as port:
            bench.compile(["benchmarks.ssh", "drmaapool.sites.pool_cluster"])
            _compare(bench, port, given.rows, given.repeats)
    except Failed as failure:
        print(f"The benchmark failed, {failure}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    with tidy_on_signal():
        sys.exit(main())
