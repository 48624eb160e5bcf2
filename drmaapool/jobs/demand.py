"""How many jobs of one shape are wanted, and when and in what portions to submit them."""

from __future__ import annotations

from dataclasses import dataclass, field

from drmaapool.backends.values import ArrayTooLarge, QueueFull
from drmaapool.errors import Error, SubmitError
from drmaapool.jobs.folder import FolderError
from drmaapool.jobs.starts import Streak

_GAP = 0.5
_LONGEST_BACK_OFF = 120.0
_LONGEST_STALL = 60.0
_PATIENCE_SECONDS = 60.0
_WRITE_AGAIN_AFTER = 1.0


@dataclass
class Demand:
    """How many jobs of one shape are wanted, and the back-off after submitting them failed.

    Attributes:
        want: Jobs are submitted up to this number.
        keep: Queued jobs are cancelled down to this number.
        proven: Whether a job of this shape has ever connected.
        error: Why no such job can be had. Nothing is submitted until it is forgiven.
        obstacle: Why nothing can be submitted just now.
        refusal: A refusal that stands, and is the error once no job is left.
        streak: The jobs that have failed to start of late.
        counted: The latest submission whose failure has been counted.
        not_before: When the next submission may go.
    """

    want: int = 0
    keep: int = 0
    proven: bool = False
    error: Error | None = None
    obstacle: str = ""
    refusal: Error | None = None
    streak: Streak = field(default_factory=Streak)
    counted: int = 0
    not_before: float = 0.0
    _refusals: list[float] = field(default_factory=list)
    _stalls: list[float] = field(default_factory=list)
    _unwritable_since: float | None = None
    _portion: int | None = None
    _array_limit: int | None = None

    @property
    def unwritable(self) -> bool:
        """Whether submissions fail because their files cannot be written."""
        return self._unwritable_since is not None

    def portion(self, active: int) -> int:
        """How many jobs the next submission is for, when so many are queued or running."""
        missing = max(0, self.want - active)
        if self.error or self.streak.giving_up:
            return 0
        return min(missing, self._portion or missing, self._array_limit or missing)

    def accepted(self, count: int, now: float) -> None:
        split = count in (self._portion, self._array_limit)
        self.not_before = now if split else now + _GAP
        self._stalls, self.obstacle, self.refusal = [], "", None
        self._unwritable_since = None
        self._portion = self._portion and min(self._portion * 2, self.want + 1)

    def turned_down(self, count: int, answer: Exception, now: float, *, first: bool) -> None:
        """Take in why a submission failed. ``first`` says that none has ever gone in."""
        if isinstance(answer, FolderError):
            self._cannot_write(str(answer), now)
        elif isinstance(answer, Error):
            self.refused(answer, now)
        elif isinstance(answer, ArrayTooLarge) and count > 1:
            self._array_limit = count // 2
        elif isinstance(answer, ArrayTooLarge):
            self.refused(SubmitError(str(answer)), now)
        elif isinstance(answer, QueueFull) and count > 1:
            self._portion = 1 if self._stalls else count // 2
        elif isinstance(answer, QueueFull):
            # The next try is for all again, since some systems count an array as one job.
            self._portion = None
            self._stall(f"your job limit is reached ({_one_line(answer)})", now)
        else:
            self._stall(f"the batch system does not answer ({_one_line(answer)})", now)
            if first and now - self._stalls[0] > _PATIENCE_SECONDS:
                text = f"The batch system does not answer: {answer}"
                self.refused(SubmitError(text, cause="unavailable"), now)

    def refused(self, error: Error, now: float) -> None:
        """The batch system refuses the jobs, or says that they can never run."""
        if self.streak.avoid:
            self.streak.end_trial()
            return
        self._refusals.append(now)
        self.back_off(len(self._refusals), now)
        self.obstacle = str(error).partition("\n")[0]
        # If the same request has worked before, the batch system may just be having a bad minute.
        if not self.proven or now - self._refusals[0] > _PATIENCE_SECONDS:
            self.refusal = error

    def back_off(self, failures: int, now: float) -> None:
        self.not_before = now + min(_LONGEST_BACK_OFF, _GAP * 2 ** min(failures - 1, 10))

    def make_room(self, now: float) -> None:
        """A job has ended, which may have freed a place under the user's limit."""
        if self._stalls:
            self.not_before = min(self.not_before, now + 4 * _GAP)

    def start_over(self) -> None:
        """Forget the failures, though not the site's limits or an outage."""
        if self._refusals or self.streak.rounds or self.unwritable:
            self.not_before, self.obstacle = 0.0, ""
        self.streak, self.refusal, self._refusals = Streak(), None, []
        self._unwritable_since = None

    def forgive(self) -> None:
        self.start_over()
        self.error, self._stalls = None, []

    def _cannot_write(self, text: str, now: float) -> None:
        self.not_before, self.obstacle = now + _WRITE_AGAIN_AFTER, text.partition("\n")[0]
        if self._unwritable_since is None:
            self._unwritable_since = now
        elif now - self._unwritable_since > _PATIENCE_SECONDS:
            self.refusal = SubmitError(text, cause="folder")

    def _stall(self, obstacle: str, now: float) -> None:
        self.not_before = now + min(_LONGEST_STALL, 1.5 ** min(len(self._stalls), 20))
        self._stalls.append(now)
        self.obstacle = obstacle


def _one_line(answer: Exception) -> str:
    return "; ".join(dict.fromkeys(filter(None, map(str.strip, str(answer).splitlines()))))
