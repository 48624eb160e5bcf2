"""Jobs that are processes on this machine."""

import sys
import threading

import pytest

from drmaapool.backends import JobStatus
from drmaapool.backends.local import Local
from drmaapool.errors import ConfigError, SubmitError
from tests.submit.submitting import Place
from tests.systems import is_alive, wait_until


def ending(submitter, job):
    wait_until(lambda: submitter.status([job])[job].state != "running")
    return submitter.status([job])[job]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("true", JobStatus("done", "exited with status 0")),
        ("exit 3", JobStatus("failed", "exited with status 3")),
        ("kill -TERM $$", JobStatus("failed", "was killed by SIGTERM")),
    ],
)
def test_status_says_how_the_script_ended_until_it_is_forgotten(place, body, expected):
    submitter = place.open("local")
    (job,) = submitter.submit(place.request(body))
    assert ending(submitter, job) == expected
    assert submitter.time_limit(job) is None
    submitter.forget([job])
    assert submitter.status([job]) == {}
    assert place.record()["jobs"] == []


def test_only_an_array_has_indices_and_pools_share_no_id(place):
    other = Place(place.root / "other")
    body = 'echo "${DRMAAPOOL_ARRAY_INDEX-none}" > "$DRMAAPOOL_JOB_ID"'
    array = place.open("local").submit(place.request(body, count=2))
    submitter = other.open("local")
    place.submitters.append(submitter)
    (single,) = submitter.submit(other.request(body))
    assert [place.read(job) for job in array] == ["1", "2"]
    assert other.read(single) == "none"
    assert single not in array


def test_cancel_warns_and_then_kills_every_descendant(place):
    submitter = place.open("local")
    body = """
        trap 'echo TERM > warned' TERM
        setsid bash -c 'trap "" TERM; echo $$ > escaped; sleep 600' &
        while :; do sleep 1 & wait $!; done
    """
    (job,) = submitter.submit(place.request(body))
    escaped = int(place.read("escaped"))
    submitter.cancel([job])
    assert ending(submitter, job).state == "cancelled"
    assert place.read("warned") == "TERM"
    assert not is_alive(escaped)
    assert not place.queued()


def test_leftovers_die_with_the_script(place):
    submitter = place.open("local")
    (job,) = submitter.submit(place.request("sleep 600 & echo $! > leftover"))
    assert ending(submitter, job).state == "done"
    assert not is_alive(int(place.read("leftover")))


def test_a_job_forgotten_too_early_does_not_outlive_the_pool(place):
    submitter = place.open("local")
    submitter.forget(submitter.submit(place.request()))
    submitter.close()
    place.wait_until_clean()


def test_drmaa_cannot_be_insisted_on(place):
    with pytest.raises(ConfigError, match="has no queue"):
        place.open_with(Local(), "drmaa").plan(place.request())


def test_a_command_that_cannot_start_is_a_refusal(place):
    class Missing(Local):
        def spawn_command(self, request, index):
            return ["no-such-launcher", request.script]

    with pytest.raises(SubmitError, match=r"no-such-launcher.*could not start"):
        place.open_with(Missing(), None).submit(place.request())


def test_a_sites_backend_loads_from_the_drivers_path(place, monkeypatch):
    (place.root / "our_site.py").write_text(
        "from drmaapool.backends.local import Local\n"
        "class Ours(Local):\n"
        "    def spawn_command(self, request, index): return ['nice', request.script]\n"
    )
    monkeypatch.syspath_prepend(place.root)
    (place.logs / "pickle.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(place.logs)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    place.environ.pop("PYTHONPATH", None)
    backend = __import__("our_site").Ours()
    assert place.open_with(backend, None).plan(place.request()).text.startswith("nice ")


def test_a_backend_that_cannot_be_copied_is_named(place):
    class Unloadable(Local):
        def __reduce__(self):
            return int, ("not a number",)

    locked = Local()
    locked.lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be pickled"):
        place.open_with(locked, None)
    submitter = place.open_with(Unloadable(), None)
    with pytest.raises(ConfigError, match=r"(?s)could not be loaded.*not a number"):
        submitter.submit(place.request())
    submitter.close()
    place.wait_until_clean()


def test_a_helper_that_cannot_start_is_an_error_and_leaves_no_key(place):
    place.environ["PYTHONHOME"] = str(place.root / "nowhere")
    submitter = place.open("local")
    with pytest.raises(SubmitError, match="The process that submits jobs exited with status 1"):
        submitter.submit(place.request())
    submitter.close()
    place.wait_until_clean()
