"""A backend whose jobs run in another network namespace, under another host name."""

import os

from drmaapool.backends.local import Local


class OnNode(Local):
    on_this_machine = False

    def capacity(self):
        return None

    def node_command(self, node, environ, run):
        return []

    def spawn_command(self, request, index):
        enter = ["nsenter", "--target", os.environ["NODE_PID"], "--net", "--uts"]
        return [*enter, *super().spawn_command(request, index)]
