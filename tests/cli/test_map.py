"""``drmaapool map`` from end to end."""

import os
import signal

import psutil
import pytest

from tests.cli.running import COMMAND, drmaapool, flags, running
from tests.routes import SGE, SLURM, on
from tests.systems import is_alive, wait_until

MAP = ["map", "--backend=local", "--processes=1"]


def test_outputs_are_whole_and_in_order(here):
    # The first item cannot end until the last has.
    command = "echo {} begins; [ {} != 0 ] || until [ -e 99 ]; do sleep .05; done; echo ends; >{}"
    items = "".join(f"{number}\n" for number in range(100))
    result = drmaapool(*MAP, "--processes=2", "--workers-per-job=2", command, input=items)
    assert result.stdout == "".join(f"{number} begins\nends\n" for number in range(100))
    assert (result.returncode, result.stderr) == (0, "")
    assert not (here / "drmaapool-logs").exists()


@on(SLURM)
def test_a_list_from_windows_runs_in_a_job(here, route):
    (here / "list.txt").write_bytes("a b\r\n\r\n$(id)\r\nZoë".encode("utf-16"))
    command = "printf '%s \\377<%s>' ${SLURM_JOB_NAME} {}"
    words = ["map", *flags(route), "-P1", "--name=mine", "--items=list.txt", command]
    result = drmaapool(*words, text=False, input=b"")
    expected = [b"mine \xff<%b>" % item.encode() for item in ("a b", "$(id)", "Zoë")]
    assert (result.returncode, result.stdout) == (0, b"".join(expected))


@pytest.mark.compat
def test_failures_are_retried_and_summed_up(here):
    command = """
        echo out {}; echo err {} >&2
        case {} in bad*) exit 3;; slow) sleep 600;; flaky) [ -e tried ] || ! touch tried;; esac
    """
    items = ["good", "bad 1", "flaky", "slow", "bad2"]
    result = drmaapool(*MAP, "--retries=1", "--item-timeout=5", command, *items)
    assert result.returncode == 1
    assert result.stdout == "out good\nout bad 1\nout flaky\nout bad2\n"
    assert result.stderr.startswith("err good\nerr bad 1\nerr flaky\ndrmaapool: Item 3 was stopped")
    assert result.stderr.endswith(
        "drmaapool: 3 of 5 items failed\n  exit status 3: 'bad 1' bad2\n  timed out: slow\n"
    )


def test_a_checkpoint_leaves_only_the_failures_to_run(here):
    words = [*MAP, "--checkpoint=done", "echo {} >> ran; cat {}", "a", "b"]
    (here / "a").write_text("A\n")
    assert drmaapool(*words).returncode == 1
    (here / "b").write_text("B\n")
    result = drmaapool(*words)
    assert (result.returncode, result.stdout) == (0, "A\nB\n")
    assert (here / "ran").read_text() == "a\nb\nb\n"
    assert drmaapool(*MAP, "--checkpoint=done", "echo other", "a").stdout == "other a\n"


def test_a_rerun_and_a_dry_run_follow_the_files(here):
    command = "cp {} {.}.out && echo {/.} >> ran"
    plain = [*MAP, "--path-placeholders", "--checkpoint=done", command, "a.in", "b.in", "c.in"]
    words = [*plain, "--inputs={}", "--outputs", "{.}.out"]
    for name in "abc":
        (here / f"{name}.in").write_text(name)
    assert drmaapool(*words, "--dry-run").stdout.count("cp ") == 3
    assert len(list(here.iterdir())) == 3
    assert drmaapool(*words).stderr == ""

    (here / "a.in").write_text("edited")
    os.utime(here / "a.in", (2**32, 2**32))
    (here / "c.out").unlink()
    assert "older than a.in" in drmaapool(*plain, "--dry-run").stderr
    dry = drmaapool(*words, "--dry-run")
    assert dry.stdout == "cp a.in a.out && echo a >> ran\ncp c.in c.out && echo c >> ran\n"
    assert (dry.returncode, dry.stderr) == (0, "drmaapool: 2 of 3 items would run\n")
    assert drmaapool(*words).returncode == 0
    assert (here / "ran").read_text().split() == ["a", "b", "c", "a", "c"]
    assert (here / "a.out").read_text() == "edited"
    # Without the flag, the same text is another command.
    other = drmaapool(*MAP, "--checkpoint=done", "--dry-run", command, "b.in")
    assert other.stdout == "cp b.in {.}.out && echo {/.} >> ran\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--inputs={}"], "Add --checkpoint"),
        (["--checkpoint=done", "--outputs={.}.gz"], "needs --path-placeholders"),
        (["--checkpoint=done", "--inputs="], "needs a path"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(here, words, message):
    result = drmaapool(*MAP, *words, "touch", "a")
    assert (result.returncode, message in result.stderr) == (2, True)
    assert list(here.iterdir()) == []


@on(SGE)
def test_a_jvm_that_cannot_reserve_its_memory_is_explained(here, route):
    result = drmaapool("map", *flags(route), "--memory=1GB", "java -Xmx2g", "--", "-version")
    assert result.returncode == 1
    assert "address space" in result.stderr.partition("1 of 1 items failed")[2]


@pytest.mark.parametrize("flag", ["--profile=absent", "--backend=absent"])
def test_a_dry_run_finds_a_wrong_setting(here, flag):
    result = drmaapool(*MAP, "--dry-run", flag, "touch", "a")
    assert (result.returncode, result.stdout, "absent" in result.stderr) == (2, "", True)


def test_no_items_need_no_job(here):
    result = drmaapool(*MAP, "false", input="\n")
    assert (result.returncode, result.stdout) == (0, "")
    assert "no items" in result.stderr
    assert list(here.iterdir()) == []


def test_ctrl_c_stops_the_commands(here):
    command = "echo $$ > {}.pid; echo {}; exec sleep {}"
    with running(*COMMAND, *MAP, command, "0", "600") as process:
        assert process.stdout.readline() == "0\n"
        pid = here / "600.pid"
        sleeper = psutil.Process(int(wait_until(lambda: pid.exists() and pid.read_text())))
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=100) == ("", "drmaapool: interrupted\n")
    assert process.returncode == 130
    wait_until(lambda: not is_alive(sleeper.pid))
    assert list((here / "shared").iterdir()) == []


def test_a_reader_that_leaves_ends_the_map_quietly(here):
    with running(*COMMAND, *MAP, "seq {}", *["100000"] * 50) as process:
        assert process.stdout.readline() == "1\n"
        process.stdout.close()
        assert process.wait(100) == 141
        assert process.stderr.read() == ""
    assert list((here / "shared").iterdir()) == []


def test_output_that_cannot_be_written_is_an_error(here):
    with running("sh", "-c", 'exec "$@" > /dev/full', "sh", *COMMAND, *MAP, "echo", "a") as process:
        said = process.communicate(timeout=150)[1]
    assert said == "drmaapool: Cannot write the output: No space left on device.\n"
    assert process.returncode == 1


@pytest.mark.parametrize("ending", ["", "; exit 1"], ids=["succeeding", "failing"])
def test_large_outputs_take_bounded_memory(here, ending):
    items = list(map(str, range(400)))
    words = [*COMMAND, *MAP, f": {{}}; head -c 2000000 /dev/zero{ending}", *items]
    with running(*words) as process:
        driver, peak = psutil.Process(process.pid), 0
        for _ in items:
            peak = max(peak, driver.memory_info().rss)
            assert len(process.stdout.buffer.read(2_000_000)) == 2_000_000
        assert process.wait(60) == bool(ending)
    assert peak < 550 * 1024**2


def test_max_failures_stops_the_run_and_prints_what_had_arrived(here):
    command = "case {} in slow) sleep 600;; bad*) echo no {} >&2; exit 3;; *) echo {};; esac"
    words = ["--processes=2", "--workers-per-job=2", "--max-failures=2", command]
    result = drmaapool(*MAP, *words, "slow", "good", "bad1", "bad2", "slow")
    assert (result.returncode, result.stdout) == (1, "good\n")
    assert result.stderr.splitlines() == [
        *("no bad1", "no bad2", "drmaapool: 2 of 5 items failed", "  exit status 3: bad1 bad2"),
        "Stopped by --max-failures, with 2 items unfinished.",
    ]
