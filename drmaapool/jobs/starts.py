"""Jobs that end before they connect: when to try other nodes, and when to give up."""

from __future__ import annotations

from dataclasses import dataclass, field

from drmaapool.errors import WorkerStartError
from drmaapool.jobs.job import Entry

ROUNDS = 3
"""How many submissions in a row may fail before that is an error."""

_SHORTEST_TRIAL = 5.0


@dataclass
class Streak:
    """The failed starts of one shape since a new job of it last connected.

    A streak on a few nodes ends with a trial: a submission that avoids them.

    Attributes:
        rounds: How many submissions have had a job fail.
        failed: Those jobs.
        avoid: The nodes that the trial avoids, while there is one.
        spent: Whether the trial is over, or none is to be had.
        giving_up: Whether only jobs that are starting just now can still avert the error.
    """

    rounds: int = 0
    failed: list[Entry] = field(default_factory=list)
    avoid: frozenset[str] = frozenset()
    spent: bool = False
    giving_up: bool = False
    _trial_round: int = 0

    @property
    def hosts(self) -> frozenset[str]:
        return frozenset(entry.host for entry in self.failed if entry.host)

    @property
    def trial_due(self) -> bool:
        return not self.spent and self.rounds >= max(ROUNDS, self._trial_round + 1)

    @property
    def patience(self) -> float:
        """How long a trial's jobs may wait. There may be no other node, and then they never run."""
        waits = [entry.started - entry.submitted for entry in self.failed if entry.started]
        return max(_SHORTEST_TRIAL, 3 * max(waits, default=0))

    def begin_trial(self, suspects: frozenset[str]) -> bool:
        """Avoid these nodes, unless an earlier trial has avoided them all."""
        self._trial_round = self.rounds
        if suspects - self.avoid:
            self.avoid = suspects
        else:
            self.end_trial()
        return not self.spent

    def end_trial(self) -> None:
        self.avoid, self.spent = frozenset(), True

    @property
    def last(self) -> Entry:
        """The latest failed job that is likely to have a log."""
        return next((entry for entry in reversed(self.failed) if entry.host), self.failed[-1])

    def error(self, log: str) -> WorkerStartError:
        return self.last.start_error(
            f"{len(self.failed)} jobs in a row ended before their worker connected.\n"
            f"Job {self.last.id} {self.last.reason}. {log}\n"
            "Check `prologue`, `python` and `memory`, or run `drmaapool doctor`."
        )
