"""A libdrmaa that crashes, hangs or lies costs neither the driver nor the cleaning."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from drmaapool.backends import Backend, Unavailable
from drmaapool.backends.slurm import Slurm
from drmaapool.errors import ConfigError, SubmitError
from tests.systems import wait_until


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("no C compiler to build the stub libdrmaa with")
    path = tmp_path_factory.mktemp("stub") / "libdrmaa.so"
    source = Path(__file__).with_name("stub_libdrmaa.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    return str(path)


@pytest.fixture
def open_stub(place, stub):
    """Open a submitter whose only library is the stub: on Slurm, or on a system with no jobs."""

    class Stubbed:
        drmaa_arrays = False

        def owns_library(self, drms_info, implementation):
            return drms_info == "Stub"

    class OnSlurm(Stubbed, Slurm):
        pass

    class Alone(Stubbed, Backend):
        name = "stub"

        def native_specification(self, request):
            return ""

        def submit_command(self, request):
            return ["no-such-qsub"]

        def drmaa_refusal(self, message):
            return SubmitError(message)

        def status(self, ids, run):
            raise Unavailable("no qstat")

        def cancel(self, ids, run):
            raise Unavailable("no qdel")

    def open_stub(fault, via=None, slurm=False, **timeouts):
        place.environ.update(DRMAA_LIBRARY_PATH=stub, STUB_FAULT=fault)
        if slurm:
            place.use("slurm-commands")
            place.environ["STUB_SUBMIT"] = f"sbatch -o /dev/null -J {place.name}"
        return place.open_with(OnSlurm() if slurm else Alone(), via, **timeouts)

    return open_stub


@pytest.mark.parametrize(
    ("fault", "verdict", "timeouts"),
    [
        ("crash-on-init", "crashed in initialize: it was killed by SIGSEGV", {}),
        ("hang-on-init", "hung for 2 s", {"library": 2}),
        ("no-native", "would drop every resource", {}),
    ],
)
def test_insisting_on_a_bad_library_says_what_was_tried(
    place, stub, open_stub, fault, verdict, timeouts
):
    submitter = open_stub(fault, "drmaa", **timeouts)
    with pytest.raises(ConfigError, match=f"{stub}: .*{verdict}"):
        submitter.submit(place.request())
    assert submitter.libraries()[0][:2] == (stub, False)
    submitter.close()
    place.wait_until_clean()


def test_a_library_of_another_system_is_not_used(place, stub):
    place.environ["DRMAA_LIBRARY_PATH"] = stub
    first = place.open("slurm-commands").libraries()[0]
    assert first == (stub, False, "it is for 'Stub', not for slurm")


def test_with_neither_library_nor_commands_the_error_names_both(place, open_stub):
    with pytest.raises(ConfigError, match=r"(?s)`no-such-qsub` is not on PATH.*SIGSEGV"):
        open_stub("crash-on-init").plan(place.request())


def test_a_wrong_library_path_is_reported_and_the_search_goes_on(place):
    place.environ["DRMAA_LIBRARY_PATH"] = "/nowhere/libdrmaa.so"
    libraries = place.open("sge-drmaa").libraries()
    assert "No such file" in libraries[0].verdict
    assert libraries[-1].usable


@pytest.mark.parametrize(
    ("fault", "note"), [("crash-on-init", "SIGSEGV"), ("no-event-client", "event client")]
)
def test_the_commands_take_over_when_no_session_opens(place, open_stub, fault, note):
    submitter = open_stub(fault, slurm=True)
    assert note in submitter.plan(place.request()).note
    assert submitter.submit(place.request()) == place.queued()


def test_a_crash_on_submit_leaves_no_stray_and_the_commands_take_over(place, open_stub):
    submitter = open_stub("abort-on-submit", slurm=True)
    request = place.request()
    with pytest.raises(Unavailable, match="SIGABRT"):
        submitter.submit(request)
    ids = submitter.submit(request)
    wait_until(lambda: len(place.record()["jobs"]) == 2 and place.queued() == ids)
    assert "SIGABRT" in submitter.plan(request).note


def test_crashes_on_submit_end_in_an_error_when_drmaa_is_insisted_on(place, open_stub):
    submitter = open_stub("abort-on-submit", "drmaa")
    for _ in range(3):
        with pytest.raises(Unavailable):
            submitter.submit(place.request())
    with pytest.raises(ConfigError, match="SIGABRT"):
        submitter.submit(place.request())


@pytest.mark.parametrize(("fault", "in_doubt"), [("refuse-third", 0), ("abort-on-third", 1)])
def test_the_jobs_accepted_before_a_failure_are_returned(place, open_stub, fault, in_doubt):
    assert open_stub(fault).submit(place.request(count=5)) == ["stub1", "stub2"]
    assert len(place.record()["unanswered"]) == in_doubt


def test_an_empty_id_is_a_lost_answer(place, open_stub):
    with pytest.raises(Unavailable, match="no job id"):
        open_stub("empty-id").submit(place.request())


def test_close_does_not_wait_for_a_hung_library(place, open_stub):
    submitter = open_stub("hang-on-submit", slurm=True, library=600, answer=1)
    with ThreadPoolExecutor(1) as threads:
        hung = threads.submit(submitter.submit, place.request())
        wait_until(place.queued)
        submitter.close()
        assert isinstance(hung.exception(), Unavailable)
    assert not place.key.exists()
    place.wait_until_clean()
