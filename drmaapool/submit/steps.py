"""The route inside an allocation: a job is a launcher's process, on nodes that are free."""

from __future__ import annotations

import functools
import shlex
import shutil
import threading
import time
from collections.abc import Mapping
from typing import Any

from drmaapool.backends.allocation import STEP_VARIABLE, Allocation, step_id
from drmaapool.backends.environment import NODE_VARIABLE
from drmaapool.backends.values import JobRequest, QueueFull, Share
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit.router import Send
from drmaapool.submit.spawn import SpawnRouter
from drmaapool.submit.values import Plan, Setup

# A job that has just been let go is still on its node.
_WAIT_FOR_NODE = 5.0


class StepRouter(SpawnRouter):
    """Starts each job on one of the request's shares."""

    _id_variable = STEP_VARIABLE

    def __init__(self, backend: Allocation, setup: Setup) -> None:
        super().__init__(backend, setup._replace(environ=backend.environ))
        self._nodes = {node.host: node for node in backend.nodes}
        self._holders: dict[str, str] = {}
        self._placing = threading.Lock()

    def plan(self, request: JobRequest) -> Plan:
        return Plan("spawn", shlex.join([*self._launcher(request.shares[0]), request.script]))

    def prepare(self, request: JobRequest) -> Send:
        shares = [s for s in request.shares if set(s.hosts).isdisjoint(request.exclude_hosts)]
        if not shares:
            raise SubmitError(
                f"The allocation has no room without {', '.join(request.exclude_hosts)}, "
                "where jobs have failed."
            )
        return functools.partial(self._place, request, shares)

    def memory(self) -> dict[str, Any]:
        return {**super().memory(), "holders": dict(self._holders)}

    def restore(self, memory: Mapping[str, Any]) -> None:
        super().restore(memory)
        self._holders.update(memory.get("holders", {}))

    def _place(self, request: JobRequest, shares: list[Share]) -> list[str]:
        with self._placing:
            deadline = time.monotonic() + _WAIT_FOR_NODE
            while not (free := [share for share in shares if self._is_free(share)]):
                if time.monotonic() > deadline:
                    raise QueueFull("the allocation's nodes are in use")
                time.sleep(0.05)
            steps = {step_id(s.hosts[0], next(self._serials)): s for s in free[: request.count]}
            commands = {}
            for key, share in steps.items():
                # On the command line too, since some launchers pass no variables on.
                facts = [f"{STEP_VARIABLE}={key}", f"{NODE_VARIABLE}={share.hosts[0]}"]
                words = ["/usr/bin/env", *facts, "/bin/bash", request.script]
                environ = {**self._setup.environ, STEP_VARIABLE: key}
                commands[key] = [*self._launcher(share), *words], environ
            ids = self._start(commands)
            self._holders.update({host: key for key in ids for host in steps[key].hosts})
            return ids

    def _is_free(self, share: Share) -> bool:
        jobs = [self._jobs.get(self._holders.get(host, "")) for host in share.hosts]
        return not any(job and job.is_running() for job in jobs)

    def _launcher(self, share: Share) -> list[str]:
        environ = self._setup.environ
        words = self._backend.node_command(self._nodes[share.hosts[0]], environ, self._run)
        if words and not shutil.which(words[0], path=environ.get("PATH")):
            raise ConfigError(
                f"`{words[0]}`, which starts workers on the job's nodes, is not on PATH. "
                "Load the batch system's module in the job's script."
            )
        return words
