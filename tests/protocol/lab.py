"""A login node and a compute node, each a network namespace, joined by two networks."""

import os
import subprocess
import sys
import textwrap

from tests.drivers import Driver

FIRST, SECOND = "10.1.0.1", "10.2.0.1"
"""The login node's addresses, in the order that it offers them."""

_PREAMBLE = """\
from tests.protocol.node import OnNode
options = {"backend": OnNode(), "log_dir": "logs"}
"""


class Host:
    """A set of namespaces, held by a process that ends when its pipe closes."""

    def __init__(self, name, *unshare):
        self._holder = subprocess.Popen(
            [*unshare, "--net", "--uts", "sh", "-c", f"hostname {name} && echo && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self._holder.pid
        if not self._holder.stdout.readline():
            self.close()
            raise OSError("this user cannot make namespaces")
        self.enter = ["nsenter", f"-t{self.pid}", "-U", "-n", "-u", "--preserve-credentials"]

    def run(self, text):
        environ = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        words = [*self.enter, "sh", "-ec", text]
        return subprocess.check_output(words, text=True, env=environ, timeout=60)

    def block(self, packets="", verdict="drop"):
        """Stop the matching packets that come from the other host."""
        self.run(f"nft 'add rule inet wall input iifname != lo {packets} counter {verdict}'")

    def unblock(self):
        self.run("nft flush chain inet wall input")

    def has_dropped(self):
        return "packets 0 " not in self.run("nft list chain inet wall input")

    def listening(self):
        """Each address and port that something listens on."""
        rows = [line.split()[3].rpartition(":") for line in self.run("ss -Hltn").splitlines()]
        return {(address, int(port)) for address, _, port in rows}

    def close(self):
        self._holder.communicate()


class Lab:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self.login = Host("login", "unshare", "--user", "--map-root-user")
        stack.callback(self.login.close)
        self.node = Host("node7", *self.login.enter, "unshare")
        stack.callback(self.node.close)
        for number, (ours, theirs) in enumerate([("eno1", "ib0"), ("eno2", "enp5s0")], 1):
            self.login.run(f"ip link add {ours} type veth peer name {theirs} netns {self.node.pid}")
            for host, name, last in ((self.login, ours, 1), (self.node, theirs, 2)):
                host.run(
                    f"ip address add 10.{number}.0.{last}/24 dev {name}; ip link set {name} up"
                )
        for host in (self.login, self.node):
            host.run(
                "ip link set lo up; nft 'add table inet wall; "
                "add chain inet wall input { type filter hook input priority 0; }'"
            )

    def start(self, script, host=None, **variables):
        """Start a script that has ``options`` for a pool. Here alone it may listen everywhere."""
        variables = {"NODE_PID": str(self.node.pid), "DRMAAPOOL_HOST": "", **variables}
        host = host or self.login
        driver = Driver(
            self._folder,
            _PREAMBLE + textwrap.dedent(script),
            [*host.enter, sys.executable],
            variables,
        )
        self._stack.callback(driver.close)
        return driver
