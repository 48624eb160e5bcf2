"""Input past a limit is refused at once, in little memory. What users bring is within them."""

import datetime
import itertools
import json
import math
import os
import resource
import subprocess
import sys

import pytest

from drmaapool import Cluster, ConfigError, Pool, limits
from drmaapool.cli.map.items import read_items
from drmaapool.config.options import load_options
from tests.cli.running import COMMAND
from tests.config.conftest import configure  # noqa: F401
from tests.product.pages import CHECKOUT
from tests.scripts import run_script

# Prints what each call raises, and its CPU time.
ATTEMPTS = """
import datetime, fractions, functools, json, os, sys, time
from drmaapool import ConfigError, Pool, Resources

def doubled(value, times):
    return functools.reduce(lambda value, _: [value, value], range(times), value)

def from_file(name):
    os.environ["DASK_CONFIG"] = name
    Pool()

circle = []
circle.append(circle)
for call in sys.argv[1:]:
    began = time.process_time()
    try:
        eval(call)
    except ConfigError as error:
        print(json.dumps([str(error), time.process_time() - began]))
    else:
        sys.exit(f"{call} was accepted")
"""

OPTIONS = {
    'Pool(walltime="99999999999 days")': "20,000 days",
    "Pool(walltime=datetime.timedelta.max)": "20,000 days",
    'Pool(idle_timeout="1e99 days")': "20,000 days",
    'Resources(duration="999999999-00")': "20,000 days",
    "Pool(item_timeout=10**400)": "item_timeout holds a number of more than 30 digits",
    "Pool(item_timeout=fractions.Fraction(1, 10**5000))": "30 digits",
    "Pool(1 << 10**8)": "30 digits",
    "Pool(retries=10**20)": "more than the limit",
    'Pool(memory="1001PB")': "1000PB",
    "Pool(workers_per_job=10**9)": "10,000,000",
    "Resources(cpus=10_000_001)": "10,000,000",
    'Pool(queue="q" * 4097)': "4,096 characters",
    'Pool(walltime="1s" * 60_000 + "!")': "4,096 characters",
    'Pool(env={"A": "a" * 128_001})': "128,000 characters",
    'Pool(prologue=["a" * 100_000] * 11)': "1,000,000 characters",
    'Pool(native=["-V"] * 10**7)': "20,000 values",
    'Pool(prologue=doubled("a", 30))': "20,000 values",
    "Pool(env=circle)": "32 levels",
    "Resources(memory=doubled(1, 1000))": "32 levels",
    "Pool(port=range(10**5000))": "30 digits",
}


def aliases(template, levels=9):
    lines = [
        f"a{at}: &a{at} " + template.replace("*", f"*a{at - 1}") for at in range(1, levels + 1)
    ]
    return "\n".join(["a0: &a0 {x: y}", *lines, f"drmaapool: {{env: *a{levels}}}"])


FILES = {
    aliases("[*, *, *, *, *, *, *, *, *]"): "20,000 values",
    aliases("{a: *, b: *, c: *, d: *, e: *, f: *}"): "20,000 values",
    aliases("{<<: [*, *, *, *, *, *, *, *, *]}"): "20,000 values",
    aliases("[*]", 2000): "32 levels",
    "drmaapool: &a {env: *a}": "inside its own definition",
    "drmaapool: " + "[" * 900_000: "32 levels",
    "drmaapool: [" + "1," * 400_000: "20,000 values",
    "drmaapool: {queue: " + "q" * 900_000 + "}": "128,000 characters",
    "drmaapool: {cpus: " + "9" * 100_000 + "}": "digits",
}


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (1024**3,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def sparse(path, size):
    with open(path, "wb") as file:
        file.truncate(size)


def assert_refused(here, cases):
    lines = run_script(here, ATTEMPTS, *cases, preexec_fn=cap).stdout.splitlines()
    for (call, expected), line in zip(cases.items(), lines, strict=True):
        message, seconds = json.loads(line)
        assert (expected in message, len(message) < 1000, seconds < 3) == (True,) * 3, (call, line)


def test_options_past_a_limit(here):
    assert_refused(here, OPTIONS)


def test_files_past_a_limit(here):
    cases = {'from_file("drmaapool.yaml")': "1,000,000 bytes"}
    sparse(here / "drmaapool.yaml", 8 * 1024**3)
    for number, (text, expected) in enumerate(FILES.items()):
        (here / f"{number}.yaml").write_text(text)
        cases[f'from_file("{number}.yaml")'] = expected
    assert_refused(here, cases)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('yes | "$@" map echo', "20,000,000 items"),
        ('yes $(printf %0999d 0) | "$@" map echo', "512 MB"),
        ('"$@" map --null --items /dev/zero echo', "20,000,000 items"),
        ('"$@" map --items /dev/zero echo', "zero bytes"),
        ("""yes | tr -d '\\n' | "$@" map echo""", "item 1 is longer than 131,071 bytes"),
        ("""printf 'a\\n%0131072d\\nb' 0 | "$@" map echo""", "item 2 is longer"),
        ('"$@" run data.h5', "64 MB"),
    ],
)
def test_command_lines_past_a_limit(here, monkeypatch, line, expected):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", "local")
    sparse(here / "data.h5", 8 * 1024**3)
    words = ["bash", "-c", line, "bash", *COMMAND]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, preexec_fn=cap)
    assert result.returncode and expected in result.stderr and "Traceback" not in result.stderr


def test_large_but_real_input_is_accepted(here, configure):  # noqa: F811
    profiles = "".join(f"    p{at}: {{<<: *base, queue: q{at}}}\n" for at in range(200))
    variables = ", ".join(f"V{at}: x" for at in range(20))
    configure(f"base: &base {{env: {{{variables}}}}}\ndrmaapool:\n  profiles:\n{profiles}")
    hosts = ",".join(f"node{at}" for at in range(10_000))
    given = {
        "profile": "p199",
        "processes": sys.maxsize,
        "walltime": "3650 days",
        "memory": "64TB",
        "item_timeout": datetime.timedelta.max,
        "idle_timeout": sys.maxsize,
        "native": f"--exclude={hosts}",
        "env": {**dict.fromkeys(map("W{}".format, range(5000)), "x"), "PATH": "/bin:" * 10_000},
    }
    options = load_options(given, for_pool=True)
    assert (options.queue, len(options.env)) == ("q199", 5021)
    assert (options.item_timeout, options.idle_timeout) == (None, math.inf)
    (here / "list").write_text("x" * 131_071 + "\n" + "sample.fastq\n" * 200_000)
    assert len(read_items("list", null=False)) == 200_001


def test_a_pool_outlives_what_is_past_a_limit(here):
    def nested(depth):
        value = []
        for _ in range(depth):
            value = [value]
        return value

    with Pool(1, backend="local") as pool:
        with pytest.raises(ConfigError, match="30 digits"):
            pool.map(abs, [1], item_timeout=10**400)
        for keep in pool.cluster.scale, pool.cluster.adapt, lambda n: Cluster(n, backend="local"):
            with pytest.raises(ConfigError, match=r"1,000,000.*`pool.resize"):
                keep(10**9)
        for function, item in (len, nested(200_000)), (nested, 200_000):
            (error,) = pool.map(function, [item], errors="return")
            assert "recursion" in repr(error).lower()
        with pytest.raises(ConfigError, match="nested too deeply"):
            pool.map(len, [nested(200_000)], checkpoint="stored")
        assert pool.map(len, [nested(100)], checkpoint="stored") == [1]
        assert pool.map(abs, [-1, -2], 10**400, item_timeout=sys.maxsize) == [1, 2]
        pool.resize(10**9)
        assert next(pool.imap(abs, itertools.count(1))) == 1
        assert len(pool.cluster.jobs()) <= os.cpu_count()


def test_the_manual_has_the_limits_on_options():
    page = (CHECKOUT / "docs/limits.md").read_text()
    values = {value for name, value in vars(limits).items() if name.startswith(("MOST", "LONG"))}
    values -= {sys.maxsize, 1000 * 1024**5, 256 * 1024**2}  # The page has these in words.
    assert [value for value in values if f"| {value:,} " not in page] == []
