"""The route inside an allocation: a job is a launcher's process, on nodes that are free."""

from __future__ import annotations

import dataclasses
import functools
import shlex
import shutil
import threading
from collections.abc import Mapping
from typing import Any

from drmaapool.backends.allocation import STEP_VARIABLE, Allocation, step_id
from drmaapool.backends.environment import NODE_VARIABLE
from drmaapool.backends.values import JobRequest, QueueFull, Share
from drmaapool.errors import ConfigError, SubmitError
from drmaapool.submit.router import Send
from drmaapool.submit.spawn import SpawnRouter
from drmaapool.submit.values import HelperSetup, Plan
from drmaapool.system.polling import wait_until

# Seconds to wait for a node, since a job that was just cancelled still occupies it.
_WAIT_FOR_NODE = 5.0


class StepRouter(SpawnRouter):
    """Starts each job inside an allocation, on nodes that no other job of the pool is using."""

    _id_variable = STEP_VARIABLE

    def __init__(self, backend: Allocation, setup: HelperSetup) -> None:
        super().__init__(backend, dataclasses.replace(setup, environ=backend.environ))
        self._nodes = {node.host: node for node in backend.nodes}
        self._job_on_host: dict[str, str] = {}
        self._placing = threading.Lock()

    def prepare(self, request: JobRequest) -> tuple[Plan, Send]:
        shares = [s for s in request.shares if set(s.hosts).isdisjoint(request.exclude_hosts)]
        if not shares:
            raise SubmitError(
                f"The allocation has no room without {', '.join(request.exclude_hosts)}, "
                "where jobs have failed."
            )
        plan = Plan("spawn", shlex.join([*self._launcher(shares[0]), request.script]))
        return plan, functools.partial(self._place, request, shares)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "holders": dict(self._job_on_host)}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._job_on_host.update(state.get("holders", {}))

    def _place(self, request: JobRequest, shares: list[Share]) -> list[str]:
        with self._placing:
            free = wait_until(lambda: list(filter(self._is_free, shares)), _WAIT_FOR_NODE, 0.05)
            if not free:
                raise QueueFull("the allocation's nodes are in use")
            steps = {step_id(s.hosts[0], next(self._serials)): s for s in free[: request.count]}
            commands = {}
            for key, share in steps.items():
                # On the command line too, since some launchers pass no variables on.
                facts = [f"{STEP_VARIABLE}={key}", f"{NODE_VARIABLE}={share.hosts[0]}"]
                words = ["/usr/bin/env", *facts, "/bin/bash", request.script]
                environ = {**self._setup.environ, STEP_VARIABLE: key}
                commands[key] = [*self._launcher(share), *words], environ
            ids = self._start(commands)
            self._job_on_host.update({host: key for key in ids for host in steps[key].hosts})
            return ids

    def _is_free(self, share: Share) -> bool:
        jobs = [self._jobs.get(self._job_on_host.get(host, "")) for host in share.hosts]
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
