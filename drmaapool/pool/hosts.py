"""Telling a bad node from bad items."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

_BLAMES = 3
_STREAK = 6


@dataclass
class _Host:
    succeeded: float = float("-inf")
    failed: float = float("-inf")
    streak: int = 0
    streak_began: float = 0.0
    blames: int = 0


class HostHealth:
    """What has become of batches on each host."""

    def __init__(self) -> None:
        self._hosts: defaultdict[str, _Host] = defaultdict(_Host)

    def record(self, host: str, successes: int, failures: int, now: float) -> None:
        state = self._hosts[host]
        if failures:
            state.failed = now
        if successes:
            state.succeeded, state.streak = now, 0
            state.blames = max(0, state.blames - successes)
        elif failures:
            state.streak_began = state.streak_began if state.streak else now
            state.streak += 1

    def blame(self, host: str, items: int) -> None:
        """So many items that failed on this host have succeeded on another."""
        self._hosts[host].blames += items

    def suspect(self, host: str, hosts: Collection[str]) -> bool:
        """Whether all fails there of late, while nothing does on the other ``hosts``."""
        state = self._hosts[host]
        if not state.streak:
            return False
        others = [self._hosts[other] for other in hosts if other != host]
        return any(other.failed < state.streak_began for other in others)

    def resting(self, host: str, now: float) -> bool:
        """Whether a suspect should wait. Items fail quickly, so it could eat a whole map."""
        state = self._hosts[host]
        return now < state.failed + min(30.0, 0.02 * 2 ** min(state.streak, 20))

    def verdict(self, host: str, hosts: Collection[str]) -> str | None:
        """Why the host should be left out, if it should."""
        state = self._hosts[host]
        if not (state.blames or state.streak):
            return None
        others = [self._hosts[other] for other in hosts if other != host]
        if state.blames >= _BLAMES and others:
            return "items fail there that succeed elsewhere"
        if state.streak >= _STREAK and any(
            other.failed < state.streak_began < other.succeeded for other in others
        ):
            return "every item fails there, and none elsewhere"
        return None
