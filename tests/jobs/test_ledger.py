"""The ledger's decisions, on a clock of the test's own."""

import itertools
import logging

import pytest

from drmaapool import Resources, SubmitError, WorkerStartError
from drmaapool.backends.values import ArrayTooLarge, JobStatus, QueueFull, Unavailable
from drmaapool.jobs.folder import FolderError, JobRecord
from drmaapool.jobs.ledger import Ledger

pytestmark = pytest.mark.compat

SHAPE = Resources()
PENDING = JobStatus("pending", "Priority")


class Desk:
    """Does by hand what the job manager's thread does."""

    def __init__(self, want, can_exclude=True):
        self.ledger = Ledger(lambda job_id: f"<log of {job_id}>", can_exclude)
        self.ledger.want(SHAPE, want, want)
        self.demand = self.ledger.demands[SHAPE]
        self.now = 1000.0
        self.cancelled = []
        self.avoided = ()
        self._ids = map(str, itertools.count(1))

    def wait(self, seconds=0.0):
        self.now += seconds
        self.cancelled += self.ledger.advance(self.now)

    def due(self):
        """Wait for the next submission, and return its size; 0 if none will come."""
        self.wait()
        if (when := self.ledger.next_submission_time()) == float("inf"):
            return 0
        self.now = max(self.now, when)
        _, count, self.avoided = self.ledger.next_submission(self.now)
        return count

    def submit(self, limit=None):
        ids = list(itertools.islice(self._ids, self.due()))
        assert ids
        self.ledger.submitted(SHAPE, ids, 1, limit, self.now)
        return ids

    def turn_down(self, answer):
        count = self.due()
        self.ledger.turned_down(SHAPE, count, answer, self.now)
        return count

    def connect(self, job_id, host="n9"):
        self.now += 0.1
        assert self.ledger.started(job_id, host, 0, None, self.now)
        assert self.ledger.connected(job_id, self.now)

    def fail(self, job_id, host="n1"):
        self.now += 0.1
        self.ledger.read({job_id: JobRecord(host, 127)}, self.now)

    def lose(self, job_id):
        self.ledger.lost(job_id, None, "ended without a word", self.now)

    def answer(self, statuses):
        self.now += 0.1
        self.ledger.observe(self.ledger.in_doubt(), statuses, self.now, self.now)

    def warnings(self):
        return [text for level, text in self.ledger.notes if level == logging.WARNING]


def test_only_what_is_missing_is_submitted_and_only_jobs_in_doubt_are_asked_about():
    desk = Desk(3)
    first, *rest = desk.submit()
    desk.connect(first)
    assert (desk.due(), desk.ledger.in_doubt()) == (0, rest)
    desk.lose(first)
    assert desk.due() == 1
    desk.wait(4)
    assert desk.cancelled == [first]


def test_waiting_jobs_go_before_starting_ones_and_connected_ones_stay():
    desk = Desk(4)
    connected, older, newer, starting = desk.submit()
    desk.connect(connected)
    desk.ledger.read({starting: JobRecord("n1", None)}, desk.now)
    desk.ledger.want(SHAPE, 0, 0)
    desk.wait()
    assert desk.cancelled == [newer, older, starting]


def test_a_job_is_gone_only_when_two_answers_in_a_row_omit_it():
    desk = Desk(1)
    (job,) = desk.submit()
    for statuses in ({}, {job: JobStatus("unknown")}, {}):
        desk.answer(statuses)
        assert job in desk.ledger.open
    desk.answer({})
    assert desk.ledger.jobs[job].reason == "left the queue"


def test_an_answer_from_before_a_jobs_call_does_not_erase_its_start():
    desk = Desk(1)
    (job,) = desk.submit(limit=600)
    desk.ledger.started(job, "n1", 0, None, desk.now + 1)
    desk.ledger.observe([job], {job: PENDING}, desk.now, desk.now + 2)
    desk.ledger.connected(job, desk.now + 3)
    assert desk.ledger.jobs[job].time_left(desk.now + 3) < 600


def test_a_job_requeued_while_starting_waits_again_in_spite_of_its_record():
    desk = Desk(1)
    (job,) = desk.submit()
    desk.ledger.read({job: JobRecord("n1", None)}, desk.now)
    desk.answer({job: PENDING})
    desk.ledger.read({job: JobRecord("n1", None)}, desk.now)
    desk.wait(3600)
    assert desk.ledger.open[job].reason == "Priority"
    desk.connect(job, "n2")


def test_a_job_that_starts_and_never_calls_is_replaced():
    desk = Desk(1)
    (job,) = desk.submit()
    desk.answer({job: JobStatus("running")})
    desk.wait(901)
    assert (desk.cancelled, desk.due()) == ([job], 1)


def test_a_job_that_ends_at_its_walltime_is_no_trouble():
    desk = Desk(1)
    (job,) = desk.submit(limit=60)
    desk.connect(job)
    desk.wait(60)
    desk.lose(job)
    assert (desk.ledger.jobs[job].state, desk.ledger.troubled) == ("done", False)


def test_failing_starts_back_off_and_then_raise():
    desk = Desk(2, can_exclude=False)
    gaps = []
    for _ in range(3):
        before, ids = desk.now, desk.submit()
        gaps.append(desk.now - before)
        for job in ids:
            desk.fail(job)
    assert gaps[0] < gaps[1] < gaps[2]
    assert desk.due() == 0
    assert isinstance(desk.demand.error, WorkerStartError)
    assert "Job 6 exited with status 127 on n1. <log of 6>" in str(desk.demand.error)
    desk.ledger.forgive(SHAPE)
    assert desk.due() == 2


def test_failing_starts_raise_though_other_jobs_always_wait():
    desk = Desk(3)
    waiting = desk.submit()
    for number in range(20):
        desk.fail(waiting.pop(0), f"n{number}")
        desk.wait(600)
        if desk.demand.error:
            break
        waiting += desk.submit()
    assert isinstance(desk.demand.error, WorkerStartError)
    assert not desk.ledger.open


def fail_three_rounds(desk):
    for _ in range(3):
        desk.fail(*desk.submit())


@pytest.mark.parametrize("with_a_working_job", [False, True])
def test_a_node_that_catches_every_job_is_excluded_once_another_works(with_a_working_job):
    desk = Desk(1)
    if with_a_working_job:
        desk.connect(*desk.submit())
        desk.ledger.want(SHAPE, 2, 2)
    fail_three_rounds(desk)
    (job,) = desk.submit()
    assert (desk.avoided, list(desk.ledger.excluded)) == (("n1",), [])
    desk.connect(job, "n2")
    assert list(desk.ledger.excluded) == ["n1"]


def test_an_excluded_node_gets_further_chances_at_growing_intervals():
    desk = Desk(1)
    fail_three_rounds(desk)
    desk.connect(job := desk.submit()[0], "n2")
    desk.lose(job)
    for term in (300, 600):
        (waiting,) = desk.submit()
        desk.wait(term - 5)
        assert (desk.avoided, waiting in desk.cancelled) == (("n1",), False)
        desk.wait(5)
        (job,) = desk.submit()
        assert (desk.avoided, waiting in desk.cancelled) == ((), True)
        desk.fail(job)
    assert list(desk.ledger.excluded) == ["n1"]


def test_a_folder_that_cannot_be_written_is_an_error_only_with_no_job_and_after_a_minute():
    desk, full = Desk(1), FolderError("Cannot write in /scratch/pool: Disk quota exceeded.")
    desk.turn_down(full)
    desk.connect(*desk.submit())
    desk.ledger.want(SHAPE, 2, 2)
    assert all(desk.turn_down(full) for _ in range(500))
    desk.lose("1")
    began = desk.now
    while desk.due():
        desk.turn_down(full)
    assert (str(desk.demand.error), desk.demand.error.cause) == (str(full), "folder")
    assert 60 < desk.now - began < 65


@pytest.mark.parametrize("outcome", ["refused", "waits", "hopeless", "fails there again"])
def test_without_another_node_the_error_is_the_failed_start(outcome):
    desk = Desk(1)
    fail_three_rounds(desk)
    if outcome == "refused":
        desk.turn_down(SubmitError("Requested node configuration is not available"))
    elif outcome == "fails there again":
        desk.fail(*desk.submit())
    else:
        desk.answer({desk.submit()[0]: JobStatus("pending", "", hopeless=outcome == "hopeless")})
    desk.wait(60)
    assert isinstance(desk.demand.error, WorkerStartError)
    assert not desk.ledger.excluded


def test_a_passing_fault_on_every_node_excludes_none():
    desk = Desk(6)
    first, *ids = desk.submit()
    desk.connect(first)
    for _ in range(5):
        for number, job in enumerate(ids):
            desk.fail(job, f"n{number}")
        ids = desk.submit()
    desk.connect(ids[0], "n0")
    assert not desk.ledger.excluded
    assert desk.demand.error is None


def test_failures_from_while_a_job_worked_are_not_the_verdict_when_it_goes():
    desk = Desk(1, can_exclude=False)
    (job,) = desk.submit()
    desk.connect(job)
    desk.ledger.want(SHAPE, 2, 2)
    fail_three_rounds(desk)
    desk.wait()
    desk.lose(job)
    assert desk.due() == 2


def test_a_refusal_is_final_at_once_unless_the_request_has_worked():
    desk = Desk(1)
    desk.turn_down(refusal := SubmitError("no"))
    desk.wait()
    assert desk.demand.error is refusal
    desk.ledger.forgive(SHAPE)
    desk.connect(*desk.submit())
    desk.lose("1")
    began = desk.now
    while desk.due():
        desk.turn_down(refusal)
    assert desk.demand.error is refusal
    assert 60 < desk.now - began < 180


def test_an_outage_is_an_error_only_if_the_batch_system_never_answered():
    desk = Desk(1)
    while desk.due():
        desk.turn_down(Unavailable("down"))
    assert "does not answer: down" in str(desk.demand.error)
    desk.ledger.forgive(SHAPE)
    desk.connect(*desk.submit())
    desk.lose("1")
    began = desk.now
    assert all(desk.turn_down(Unavailable("down")) for _ in range(100))
    assert desk.now - began > 3600


def test_the_array_limit_is_found_and_remembered():
    desk = Desk(40)
    assert [desk.turn_down(ArrayTooLarge("")) for _ in range(2)] == [40, 20]
    assert [len(desk.submit()) for _ in range(4)] == [10] * 4


def test_at_the_job_limit_each_retry_is_two_commands_and_the_user_is_warned_once():
    desk = Desk(8)
    assert [desk.turn_down(QueueFull("full")) for _ in range(8)] == [8, 4, 2, 1, 8, 1, 8, 1]
    desk.turn_down(QueueFull("full"))
    (job,) = desk.submit()
    while desk.ledger.next_submission_time() < desk.now + 30:
        desk.turn_down(QueueFull("full"))
    desk.ledger.release(job, "it was idle", desk.now)
    assert desk.ledger.next_submission_time() < desk.now + 5
    assert desk.warnings() == ["Cannot submit: your job limit is reached (full)."]


@pytest.mark.parametrize(
    ("record", "status", "cause"),
    [
        (JobRecord("n1", 127), None, "exited"),
        (JobRecord("n1", 1, unreachable=True), None, "unreachable"),
        (None, None, "vanished"),
        (None, JobStatus("failed"), "vanished"),
        (None, JobStatus("cancelled"), "cancelled"),
        (JobRecord("n1", None), JobStatus("running"), "timeout"),
    ],
)
def test_a_failed_start_has_its_cause(record, status, cause):
    desk = Desk(1)
    (job,) = desk.submit()
    desk.ledger.read({job: record} if record else {}, desk.now)
    for _ in range(2):
        desk.wait(100)
        desk.answer({job: status} if status else {})
    desk.wait(1000)
    entry = desk.ledger.jobs[job]
    error = entry.start_error("")
    assert (entry.state, error.cause, error.job) == ("failed", cause, job)
    assert error.exit_code == (record and record.status)
