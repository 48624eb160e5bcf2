"""Whatever happens, in whatever order, the ledger keeps its promises."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from drmaapool import Resources, SubmitError, WorkerStartError
from drmaapool.backends.values import ArrayTooLarge, JobStatus, QueueFull, Unavailable
from drmaapool.jobs.folder import JobRecord
from drmaapool.jobs.job import FINAL_STATES
from drmaapool.jobs.ledger import Ledger

pytestmark = pytest.mark.compat

SHAPES = [Resources(), Resources(gpus=1)]
shapes = st.sampled_from(SHAPES)
hosts = st.sampled_from(["n1", "n2", "n3", "n4", "n5"])
picks = st.integers(0, 30)
refusals = st.sampled_from([SubmitError("no"), QueueFull(""), ArrayTooLarge(""), Unavailable("")])
statuses = st.sampled_from(
    [
        None,
        JobStatus("pending", "Priority"),
        JobStatus("pending", "PartitionTimeLimit", hopeless=True),
        JobStatus("running"),
        JobStatus("unknown"),
        JobStatus("failed", ended_by="node"),
        JobStatus("cancelled", ended_by="cancel"),
    ]
)
with_jobs = precondition(lambda self: self.ledger.jobs)


class Chaos(RuleBasedStateMachine):
    @initialize(can_exclude=st.booleans(), want=st.integers(1, 4))
    def begin(self, can_exclude, want):
        self.ledger = Ledger(str, can_exclude)
        self.ledger.want(SHAPES[0], want, want)
        self.now = 1.0
        self.cancelled = []
        self.ended = {}

    def pick(self, number):
        """An open job, or the latest of all, which may have ended."""
        ids = [*self.ledger.open, next(reversed(self.ledger.jobs))]
        return ids[number % len(ids)]

    @rule(shape=shapes, want=st.integers(0, 6), keep=st.integers(0, 6))
    def want(self, shape, want, keep):
        self.ledger.want(shape, want, keep)

    @rule(shape=shapes)
    def forgive(self, shape):
        self.ledger.forgive(shape)

    @rule(seconds=st.sampled_from([0, 1, 5, 130, 1000]), answer=st.none() | refusals)
    def step(self, seconds, answer):
        """One turn of the manager's thread."""
        ledger = self.ledger
        self.now += seconds
        working = {entry.id for entry in ledger.open.values() if entry.phase == "connected"}
        self.cancelled += ledger.advance(self.now)
        assert working <= set(ledger.open)
        assert sorted(self.cancelled) == sorted(set(ledger.jobs) - set(ledger.open))
        due = ledger.next_submission(self.now)
        assert (due is not None) == (ledger.next_submission_time() <= self.now)
        if due is None:
            return
        shape, count, _ = due
        assert 0 < count <= ledger.demands[shape].want - len(ledger.active(shape))
        if answer is not None:
            ledger.turned_down(shape, count, answer, self.now)
            return
        ids = [f"{ledger.submissions + 1}_{index}" for index in range(count)]
        ledger.submitted(shape, ids, 1, 600, self.now)

    @with_jobs
    @rule(number=picks, host=hosts, completes=st.booleans())
    def call(self, number, host, completes):
        job = self.pick(number)
        expected = self.ledger.jobs[job].phase == "queued"
        assert self.ledger.started(job, host, 1, None, self.now) == expected
        if completes:
            expected |= self.ledger.jobs[job].phase == "connected"  # As after a broken connection.
            assert self.ledger.connected(job, self.now) == expected

    @with_jobs
    @rule(number=picks, host=hosts, status=st.sampled_from([None, 0, 1]))
    def record(self, number, host, status):
        self.ledger.read({self.pick(number): JobRecord(host, status)}, self.now)

    @with_jobs
    @rule(number=picks)
    def disconnect(self, number):
        self.ledger.disconnected(self.pick(number), self.now)

    @with_jobs
    @rule(number=picks)
    def expire(self, number):
        self.ledger.expire(self.pick(number))

    @with_jobs
    @rule(number=picks)
    def lose(self, number):
        self.ledger.lost(self.pick(number), None, "ended", self.now)

    @with_jobs
    @rule(number=picks)
    def release(self, number):
        self.ledger.release(self.pick(number), "it was idle", self.now)

    @with_jobs
    @rule(status=statuses, age=st.sampled_from([0, 10]))
    def answer(self, status, age):
        asked = list(self.ledger.jobs)
        entries = self.ledger.open.values()
        working = [e for e in entries if e.phase == "connected" and not e.unreachable]
        listed = dict.fromkeys(asked, status) if status else {}
        self.ledger.observe(asked, listed, self.now - age, self.now)
        assert all(entry.phase == "connected" for entry in working)

    def run_on(self, fate):
        """Give every waiting job and every new one the same fate, until the ledger is still."""
        for _ in range(40):
            self.step(130, None)
            for entry in list(self.ledger.open.values()):
                if entry.phase == "queued":
                    fate(entry.id)
        self.step(130, None)

    @rule()
    def a_healthy_cluster_meets_every_wish(self):
        def connect(job):
            self.ledger.started(job, "good", 0, None, self.now)
            self.ledger.connected(job, self.now)

        for shape in SHAPES:
            self.ledger.forgive(shape)
        self.run_on(connect)
        for shape, demand in self.ledger.demands.items():
            assert demand.error is None
            assert len(self.ledger.active(shape)) >= demand.want

    @rule(host=st.none() | hosts)
    def a_broken_cluster_ends_in_an_error(self, host):
        for job in list(self.ledger.open):
            self.ledger.lost(job, None, "ended", self.now)
        self.run_on(lambda job: self.ledger.read({job: JobRecord(host or job, 1)}, self.now))
        assert not self.ledger.open
        for demand in self.ledger.demands.values():
            assert not demand.want or isinstance(demand.error, SubmitError | WorkerStartError)

    @invariant()
    def an_end_is_final(self):
        for job, entry in self.ledger.jobs.items():
            assert (entry.phase == "ended") == (job not in self.ledger.open)
            if entry.phase == "ended":
                assert entry.state in FINAL_STATES
                self.ended.setdefault(job, (entry.state, entry.reason))
            assert self.ended.get(job) in (None, (entry.state, entry.reason))

    @invariant()
    def there_is_no_error_while_a_job_could_do_the_work(self):
        for shape, demand in self.ledger.demands.items():
            assert not (demand.error and self.ledger.active(shape))

    @invariant()
    def the_counts_agree_with_the_entries(self):
        entries = self.ledger.open.values()
        for shape in SHAPES:
            assert self.ledger.count_active(shape) == sum(
                e.active for e in entries if e.shape == shape
            )
        in_doubt = {
            e.id for e in entries if e.phase != "released" and (e.unreachable or not e.connected)
        }
        assert set(self.ledger.in_doubt()) == in_doubt

    @invariant()
    def a_connected_job_knows_its_end(self):
        for entry in self.ledger.open.values():
            assert entry.phase != "connected" or entry.time_left(self.now) < 600


TestChaos = Chaos.TestCase
TestChaos.settings = settings(max_examples=60, stateful_step_count=40)
