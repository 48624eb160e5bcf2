"""The private folder through which a driver hands scripts, variables and keys to its jobs."""

from __future__ import annotations

import contextlib
import os
import secrets
import time
from dataclasses import dataclass

from drmaapool.errors import ConfigError

RECORDS = "records"


@dataclass(frozen=True)
class Record:
    """What a job's script wrote down: where it started and, later, its exit status."""

    host: str
    status: int | None


def new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


class Folder:
    """A folder that only its owner can read, on a file system that the nodes share."""

    def __init__(self, shared_dir: str, name: str) -> None:
        self.path = os.path.join(shared_dir, name)
        try:
            os.makedirs(shared_dir, mode=0o700, exist_ok=True)
            os.mkdir(self.path, 0o700)
            os.mkdir(self.join(RECORDS), 0o700)
        except OSError as error:
            raise ConfigError(
                f"Cannot make a folder in {shared_dir}: {error.strerror}. "
                "Set `shared_dir` to a folder that you can write and that the nodes share."
            ) from None

    def join(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def write(self, name: str, content: str | bytes, *, executable: bool = False) -> str:
        """Write a file whole, so that no job sees a part of it, and return its path."""
        path = self.join(name)
        mode = 0o700 if executable else 0o600
        with open(f"{path}.new", "wb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
            file.write(os.fsencode(content))
        os.replace(f"{path}.new", path)
        return path

    def records(self, ids: list[str]) -> dict[str, Record]:
        """The records of those among ``ids`` that have started."""
        try:
            listed = os.listdir(self.join(RECORDS))
        except OSError:
            return {}
        records = {}
        for job_id in set(ids).intersection(listed):
            path = self.join(RECORDS, job_id)
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                if lines := file.read().split("\n")[:-1]:
                    ended = len(lines) > 1 and lines[-1].isdecimal()
                    records[job_id] = Record(lines[0], int(lines[-1]) if ended else None)
        return records
