"""Which hosts are bad: a state machine with no I/O, for pools and clusters alike.

A host is blamed only for what has worked on another: the same item, or a job of the same shape. A
run of bad inputs, a bug in the function or a file server that is down excludes none. And an
exclusion ends, since a node may be repaired, and the evidence may have been chance.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from drmaapool.needs import Resources

# To exclude a host, items must have failed there and succeeded elsewhere at least this often.
_BLAMES = 3
# The probability that a good host would do so by chance must be no more than this.
_BY_CHANCE = 1e-6
# After this many failed batches in a row, a failing item is tried on another host.
_FAILED_BATCHES = 6
# A host's first exclusion lasts this many seconds, and each further one twice as long.
_FIRST_TERM, _LONGEST_TERM = 300, 8 * 3600
# If jobs fail to start on more hosts than this, the hosts are not the cause.
_MOST_SUSPECTS = 3

_NO_START = "jobs do not start there"


class Exclusion(NamedTuple):
    """Why a host is left out, for how long, and until when."""

    why: str
    seconds: int
    until: float


@dataclass
class _Host:
    """The evidence on one host.

    Attributes:
        failed: When an item last failed there.
        streak: How many batches in a row have had only failures, since ``streak_began``.
        paused_until: When it may have its next item, while it is a suspect.
        successes: How many items have succeeded there.
        succeeded_elsewhere: How many failed there, and then succeeded on another host.
        blames: How many times that has happened anew, less one for each success since.
        blamed: When it last did.
        failed_starts: When each submission first had a job fail to start there.
        term: The seconds of its last exclusion.
        readmitted: Whether that is over, and no job has started there since.
    """

    failed: float = float("-inf")
    streak: int = 0
    streak_began: float = 0.0
    paused_until: float = 0.0
    successes: int = 0
    succeeded_elsewhere: int = 0
    blames: int = 0
    blamed: float = float("-inf")
    failed_starts: dict[int, float] = field(default_factory=dict)
    term: int = 0
    readmitted: bool = False


class HostPolicy:
    """Judges hosts by how jobs start and how items end. No call takes longer with more good hosts.

    Attributes:
        excluded: The bad hosts, in the order found.
    """

    def __init__(self) -> None:
        self.excluded: dict[str, Exclusion] = {}
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)
        # Ordered by time, the latest last.
        self._started: dict[str, float] = {}
        # How many usable jobs each host has, the host whose items failed last at the end.
        self._in_use: defaultdict[Resources, OrderedDict[str, int]] = defaultdict(OrderedDict)
        # The sums over all hosts.
        self._successes = self._succeeded_elsewhere = 0

    def readmit(self, now: float) -> None:
        """End the exclusions whose time is up. Such a host is a suspect until an item succeeds."""
        for host in [host for host, exclusion in self.excluded.items() if exclusion.until <= now]:
            del self.excluded[host]
            state = self._hosts[host]
            state.streak, state.streak_began = _FAILED_BATCHES, now
            state.blames, state.readmitted = 0, True

    def exclude(self, host: str, why: str, now: float) -> None:
        """Leave a host out, for twice as long as the last time."""
        if host not in self.excluded:
            state = self._hosts[host]
            state.term = min(2 * state.term or _FIRST_TERM, _LONGEST_TERM)
            self.excluded[host] = Exclusion(why, state.term, now + state.term)

    # How jobs start.

    def job_started(self, host: str, avoided: Collection[str], now: float) -> None:
        """A job has connected. Its submission stayed off the ``avoided`` hosts, as a trial."""
        self._started.pop(host, None)
        self._started[host] = now
        self._hosts[host].failed_starts.clear()
        self._hosts[host].readmitted = False
        for suspect in () if host in avoided else sorted(avoided):
            self.exclude(suspect, _NO_START, now)

    def job_failed_to_start(self, host: str, submission: int, now: float) -> None:
        self._started.pop(host, None)
        failures = self._hosts[host].failed_starts
        failures.setdefault(submission, now)
        latest = next(self._others(reversed(self._started), host), None)
        repeated = len(failures) >= 2 and latest and self._started[latest] > min(failures.values())
        if repeated or (latest and self._hosts[host].readmitted):
            self.exclude(host, _NO_START, now)

    def to_avoid(self, failed_on: Collection[str], working: Collection[str]) -> frozenset[str]:
        """The hosts for a trial submission to stay off, after jobs kept failing to start.

        A broken node is always free, so it can catch every job and leave nothing to compare with.
        """
        suspects = frozenset(failed_on).difference(working, self.excluded)
        return suspects if len(suspects) <= _MOST_SUSPECTS else frozenset()

    # How items end.

    def count_jobs(self, shape: Resources, host: str, change: int) -> None:
        """The host has one more, or one fewer, job that takes items of this shape."""
        hosts = self._in_use[shape]
        if host not in hosts:
            hosts[host] = 0
            hosts.move_to_end(host, last=bool(self._hosts[host].streak))
        hosts[host] += change
        if not hosts[host]:
            del hosts[host]

    def items_ended(self, host: str, successes: int, failures: int, now: float) -> None:
        state = self._hosts[host]
        if failures:
            state.failed = now
            for hosts in self._in_use.values():
                if host in hosts:
                    hosts.move_to_end(host)
        if successes:
            state.streak = 0
            state.successes += successes
            self._successes += successes
            state.blames = max(0, state.blames - successes)
        elif failures:
            state.streak_began = state.streak_began if state.streak else now
            state.streak += 1
            state.paused_until = now + min(30.0, 0.02 * 2 ** min(state.streak, 20))

    def wants_comparison(self, shape: Resources, host: str) -> bool:
        """True if an item that has failed here should run on another host, retries or not.

        Nothing else can tell a bad host from a run of bad inputs.
        """
        return self._hosts[host].streak >= _FAILED_BATCHES and self._is_suspect(shape, host)

    def clear_suspicion(self, host: str) -> None:
        """An item that was run for comparison has failed on the other host too."""
        self._hosts[host].streak = self._hosts[host].blames = 0

    def blame(self, host: str, items: int, now: float) -> None:
        """So many items that failed on this host have succeeded on another."""
        state = self._hosts[host]
        state.succeeded_elsewhere += items
        self._succeeded_elsewhere += items
        # All that failed before the last blame may have met the same passing fault.
        if state.failed <= state.blamed:
            return
        state.blames, state.blamed, state.paused_until = state.blames + 1, now, now
        # Items that fail at random, on any host, also succeed at their next try.
        failures = self._succeeded_elsewhere - state.succeeded_elsewhere
        odds = min(1.0, (failures + 1) / (self._successes - state.successes + 1))
        if state.blames >= _BLAMES and odds**state.blames <= _BY_CHANCE:
            self.exclude(host, "items fail there that succeed elsewhere", now)

    def has_host_besides(self, shape: Resources, hosts: Collection[str]) -> bool:
        """True if a good host that is not among ``hosts`` takes items of this shape."""
        return any(host not in hosts and host not in self.excluded for host in self._in_use[shape])

    def has_host_outside(self, shape: Resources, prefixes: tuple[str, ...]) -> bool:
        """The same for a host whose name begins with none of the ``prefixes``."""
        outside = (host for host in self._in_use[shape] if not host.startswith(prefixes))
        return any(host not in self.excluded for host in outside)

    def most_items(self, shape: Resources, host: str, now: float) -> float:
        """How many items a batch on this host may have just now.

        Items fail quickly, so a bad host could use up a whole map. While every recent item failed
        on it and none on some other host, it gets one item at a time, with growing pauses.
        """
        if host in self.excluded:
            if self.excluded[host].until <= now:
                self.readmit(now)
            elif self.has_host_besides(shape, ()):
                return 0
        state = self._hosts[host]
        if not (state.streak and self._is_suspect(shape, host)):
            return float("inf")
        return 0 if now < state.paused_until else 1

    def _is_suspect(self, shape: Resources, host: str) -> bool:
        """True if some other host has had no failure during this one's streak."""
        best = next(self._others(self._in_use[shape], host), None)
        return best is not None and self._hosts[best].failed < self._hosts[host].streak_began

    def _others(self, hosts: Iterable[str], host: str) -> Iterator[str]:
        return (other for other in hosts if other != host and other not in self.excluded)
