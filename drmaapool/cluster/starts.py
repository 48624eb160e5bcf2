"""Jobs that end before they connect: whether a node is to blame, and when to give up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from drmaapool.cluster.job import Entry
from drmaapool.errors import WorkerStartError

ROUNDS = 3
"""How many submissions in a row may fail before that is an error."""

_MOST_SUSPECTS = 3
_SHORTEST_TRIAL = 5.0


@dataclass
class Streak:
    """The failed starts of one shape since a new job of it last connected.

    A broken node is always free, and so can catch every job. A streak on a few nodes therefore
    ends with a trial: a submission that avoids them.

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
        """Avoid these nodes, unless they are too many to blame, or were avoided to no avail."""
        self._trial_round = self.rounds
        if suspects - self.avoid and len(suspects) <= _MOST_SUSPECTS:
            self.avoid = suspects
        else:
            self.end_trial()
        return not self.spent

    def end_trial(self) -> None:
        self.avoid, self.spent = frozenset(), True

    def error(self, quote_log: Callable[[str], str]) -> WorkerStartError:
        last = next((entry for entry in reversed(self.failed) if entry.host), self.failed[-1])
        return WorkerStartError(
            f"{len(self.failed)} jobs in a row ended before their worker connected.\n"
            f"Job {last.id} {last.reason}. {quote_log(last.id)}\n"
            "Check `prologue`, `python` and `memory`, or run `drmaapool doctor`."
        )


class StartRecord:
    """How starts have gone on each node, whatever the jobs' shape."""

    def __init__(self) -> None:
        self._succeeded: dict[str, float] = {}
        self._failed: defaultdict[str, dict[int, float]] = defaultdict(dict)

    def success(self, host: str, now: float) -> None:
        self._succeeded[host] = now
        self._failed.pop(host, None)

    def failure(self, host: str, submission: int, now: float) -> None:
        self._succeeded.pop(host, None)
        self._failed[host].setdefault(submission, now)

    def broken(self, host: str, excluded: Collection[str]) -> bool:
        """Whether jobs keep failing there, while another node has taken one in the meantime."""
        times = self._failed[host].values()
        # A success from before says nothing: a file server that is down fails every node.
        return len(times) >= 2 and any(
            when > min(times) for other, when in self._succeeded.items() if other not in excluded
        )
