"""The process that loads libdrmaa. It holds nothing that a crash or a kill would lose."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from drmaapool.submit.child import connect_to_parent, when_parent_ends
from drmaapool.submit.search import VARIABLE


class _DrmaaCalls:
    """The calls that `Session` makes, one at a time: the package has one error buffer."""

    def load(self, path: str, environ: Mapping[str, str]) -> None:
        os.environ[VARIABLE] = path
        import drmaa

        self._drmaa = drmaa
        self._session = drmaa.Session()
        # slurm-drmaa gives each job this process's environment.
        os.environ.clear()
        os.environ.update(environ)

    def describe(self) -> tuple[str, str]:
        return self._session.drmsInfo, self._session.drmaaImplementation

    def initialize(self, contact: str) -> str:
        self._session.initialize(contact or None)
        return str(self._session.contact)

    def attributes(self) -> list[str]:
        with self._session.createJobTemplate() as template:
            return list(template.attributeNames)

    def run(self, attributes: Mapping[str, Any], count: int) -> list[str]:
        with self._session.createJobTemplate() as template:
            for name, value in attributes.items():
                setattr(template, name, value)
            if count == 1:
                return [self._session.runJob(template)]
            return list(self._session.runBulkJobs(template, 1, count, 1))

    def status(self, job_id: str) -> str:
        return str(self._session.jobStatus(job_id))

    def terminate(self, job_id: str) -> None:
        self._session.control(job_id, self._drmaa.JobControlAction.TERMINATE)

    def terminate_all(self) -> None:
        self.terminate(self._session.JOB_IDS_SESSION_ALL)

    def exit(self) -> None:
        self._session.exit()


def main() -> None:
    """Answer the helper's calls until it exits."""
    channel = connect_to_parent()
    calls = _DrmaaCalls()
    try:
        when_parent_ends(channel.receive(), lambda: os._exit(0))
        while True:
            method, arguments = channel.receive()
            try:
                channel.send((None, getattr(calls, method)(*arguments)))
            except Exception as error:
                channel.send((type(error).__name__, str(error)))
    finally:
        os._exit(0)  # The library's own threads and exit handlers may hang.
