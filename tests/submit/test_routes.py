"""Each route, against what the real batch system recorded."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from drmaapool.backends import Unavailable
from drmaapool.errors import ConfigError, SubmitError
from tests.submit.submitting import ROUTES, output_of
from tests.systems import wait_until

QUEUED = [route for route in ROUTES if route != "local"]


def states(submitter, ids):
    return [status.state for status in submitter.status(ids).values()]


def has_ended(submitter, job):
    return not {"pending", "running"} & set(states(submitter, [job]))


@pytest.mark.parametrize("route", ROUTES)
def test_an_array_runs_under_its_ids_and_is_cancelled_job_by_job(place, route):
    backend, via = place.use(route)
    submitter = place.open_with(backend, via)
    request = place.request(f'echo up > "{backend.shell_job_id}"; sleep 600', count=2)
    assert submitter.plan(request).route == (via or "spawn")
    assert not place.queued()

    first, second = submitter.submit(request)
    assert [place.read(first), place.read(second)] == ["up", "up"]
    assert place.record()["jobs"] == [first, second]

    submitter.cancel([first])
    wait_until(lambda: has_ended(submitter, first))
    assert states(submitter, [second]) == ["running"]

    submitter.close()
    assert not place.folder.exists()
    place.wait_until_clean()


@pytest.mark.parametrize("route", QUEUED)
def test_the_batch_system_records_the_request(place, route):
    submitter = place.open(route)
    request = place.request(cpus=2, memory=2**30, walltime=600, account="physics")
    (job,) = submitter.submit(request)
    if place.system == "sge":
        recorded = output_of("qstat", "-j", job)
        expected = ["h_rt=600", "=512M", r"range: 2\b", "account: +physics", f"name: +{place.name}"]
    else:
        recorded = output_of("scontrol", "show", "job", job)
        expected = ["TimeLimit=00:10:00", "CPUs/Task=2", "MinMemoryNode=1G", "Account=physics"]
        expected += [f"JobName={place.name}", "StdOut=/dev/null"]
    assert [pattern for pattern in expected if not re.search(pattern, recorded)] == []
    wait_until(lambda: states(submitter, [job]) == ["running"])
    assert submitter.time_limit(job) == 600


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("route", QUEUED)
def test_a_refusal_has_the_words_the_request_and_the_queues(place, route, count):
    submitter = place.open(route)
    with pytest.raises(SubmitError) as refusal:
        submitter.submit(place.request(queue="nosuch", count=count))
    assert re.search("(?i)unknown queue|invalid partition", str(refusal.value))
    assert re.search(r"The request.*nosuch.*\nQueues on offer: \w", str(refusal.value))
    assert place.record()["unanswered"] == []


@pytest.mark.parametrize("route", ["local", "sge-drmaa"])
def test_threads_submit_at_once(place, route):
    submitter = place.open(route)
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(submitter.submit, [place.request() for _ in range(4)]))
    assert len({job for (job,) in answers}) == 4
    assert place.record()["jobs"] == sorted(job for (job,) in answers)


@pytest.mark.parametrize("failure", ["exit 127", "exit 1"])
def test_grid_engine_needs_no_commands_through_drmaa(place, failure):
    submitter = place.open("sge-drmaa")
    for command in ("qsub", "qstat", "qdel"):
        place.wrap(command, failure)
    ids = submitter.submit(place.request(count=2))
    wait_until(lambda: states(submitter, ids) == ["running", "running"])
    submitter.cancel(ids[:1])
    wait_until(lambda: list(submitter.status(ids)) == ids[1:])
    with pytest.raises(Unavailable):
        submitter.time_limit(ids[1])
    submitter.close()
    place.wait_until_clean()


def test_a_request_that_drmaa_cannot_express_goes_by_the_commands(place):
    backend, _ = place.use("sge-drmaa")
    plain, odd = place.request(), place.request(native=("-ac", "note=two words"))
    submitter = place.open_with(backend, None)
    assert submitter.plan(plain).route == "drmaa"
    plan = submitter.plan(odd)
    assert plan.route == "commands"
    assert "'note=two words'" in plan.text
    assert "cannot express" in plan.note
    with pytest.raises(ConfigError, match="cannot express"):
        place.open_with(backend, "drmaa").submit(odd)


def test_another_systems_library_is_passed_over(place):
    sge = place.open("sge-drmaa")
    (library,) = [one for one in sge.libraries() if one.usable]
    place.environ["DRMAA_LIBRARY_PATH"] = library.path
    slurm = place.open("slurm-commands")
    first = slurm.libraries()[0]
    assert (first.path, first.usable) == (library.path, False)


def test_jobs_do_not_inherit_the_librarys_settings(place):
    backend, via = place.use("sge-drmaa")
    place.environ.pop("DRMAA_LIBRARY_PATH", None)
    place.environ.pop("GLIBC_TUNABLES", None)
    place.environ["MINE"] = "kept"
    body = 'echo "$MINE,$GLIBC_TUNABLES,$DRMAA_LIBRARY_PATH" > seen'
    place.open_with(backend, via).submit(place.request(body, native=("-V",)))
    assert place.read("seen") == "kept,,"
