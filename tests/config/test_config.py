import subprocess
import sys
from pathlib import Path

import dask
import pytest

from drmaapool.config.options import load_options
from drmaapool.errors import ConfigError

SITE = """\
drmaapool:
  queue: default-queue
  name: default-name
  walltime: 12:00:00
  account: 0123
  env: {FROM_FILE: 1.10, BOTH: file}
  profiles:
    cluster-a: &a
      queue: profile-queue
      workers-per-job: 2
      processes: 500
      env: {BOTH: no}
      prologue:
        - module load python
    laptop:
      <<: *a
      queue: null
"""


def load(**given):
    return load_options(given, for_pool=True)


def in_new_process(code):
    code = f"import sys\nfrom drmaapool.config.options import load_options\n{code}"
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root).strip()


def test_an_argument_beats_a_variable_beats_the_profile_beats_the_file(configure, monkeypatch):
    configure(SITE)
    assert load().queue == "default-queue"
    monkeypatch.setenv("DRMAAPOOL_PROFILE", "cluster_a")
    assert (load().queue, load().name, load().processes) == ("profile-queue", "default-name", 500)
    assert load().sources["queue"].endswith("drmaapool.yaml, line 9 (profile cluster-a)")
    monkeypatch.setenv("DRMAAPOOL_QUEUE", "variable")
    assert (load().queue, load().sources["queue"]) == ("variable", "DRMAAPOOL_QUEUE")
    assert load(queue="mine").queue == "mine"


def test_mappings_add_up(configure):
    configure(SITE)
    env = load(profile="cluster-a", env={"MINE": "1"}).env
    assert env == {"FROM_FILE": "1.10", "BOTH": "no", "MINE": "1"}


def test_a_profile_can_build_on_another_and_take_a_default_back(configure):
    configure(SITE)
    options = load(profile="laptop")
    assert (options.queue, options.workers_per_job) == (None, 2)


def test_a_later_file_wins(configure):
    configure("drmaapool: {cpus: 1, idle-timeout: 5}", "a.yml")
    configure('{"drmaapool": {"idle_timeout": 7}, "other": 1}', "b.json")
    assert (load().cpus, load().idle_timeout) == (1, 7)


@pytest.mark.parametrize("first", ["", "import dask"])
def test_values_are_read_as_typed_whether_or_not_dask_has_read_them(configure, first):
    configure(SITE)
    shown = in_new_process(
        f"{first}\no = load_options({{'profile': 'laptop'}}, for_pool=True)\n"
        "print(o.walltime, o.account, o.env['BOTH'], 'dask' in sys.modules)"
    )
    assert shown == f"43200 0123 no {bool(first)}"


def test_dask_config_set_beats_the_files(configure):
    configure(SITE)
    changes = {"drmaapool.walltime": "1h", "drmaapool.profiles.new": {"cpus": 3}}
    with dask.config.set(changes):
        options = load(profile="new")
    assert (options.walltime, options.cpus, options.account) == (3600, 3, "0123")


def test_dasks_own_variables_count(configure, monkeypatch):
    monkeypatch.setenv("DASK_DRMAAPOOL__WORKERS_PER_JOB", "4")
    assert in_new_process("print(load_options({}, for_pool=True).workers_per_job)") == "4"


@pytest.mark.parametrize(
    "saved",
    [SITE.replace("\n", "\r\n"), SITE.replace("\n", "\r"), "\ufeff" + SITE, SITE.rstrip()],
    ids=["crlf", "cr", "byte-order mark", "no last newline"],
)
def test_however_it_was_saved(configure, saved):
    configure(SITE)
    expected = load(profile="cluster-a")
    configure(saved)
    assert load(profile="cluster-a") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("drmaapool:\n  walltime: 10:30", r"line 2: walltime='10:30' is ambiguous"),
        ("drmaapool:\n  memory: 4096", r"line 2: .*no unit"),
        ("drmaapool:\n  cpus: 1\n  qeue: a", r"line 3: .*Did you mean `queue`"),
        ("drmaapool:\n  profils: {}", r"line 2: .*Did you mean `profiles`"),
        ("drmaapool:\n  job-extra-directives: []", r"line 2: .*`native`"),
        ("drmaapool:\n  cpus: 1\n  cpus: 2", r"line 3: `cpus` is given twice"),
        ("drmaapool:\n\tcpus: 1", r"(?s)line 2: this is not valid YAML.*not tabs"),
        ("drmaapool:\n  cpus:\xa01\n  gpus: 1", r"in line 2, not tabs or no-break spaces"),
        ("drmaapool:\n  queue: [a\n  cpus: 1", r"line 3: this is not valid YAML"),
        ("drmaapool:\n  queue: \u201ca\u201d", r"line 2: .*curly quotes"),
        ("drmaapool:\n\xa0\xa0cpus: 1", r"line 2: .*outside `drmaapool:`"),
        ("drmaapool:\n  cpus: 1\nqueue: a", r"line 3: 'queue' is outside"),
        ("drmaapool:\n  prologue:\n  - echo a: b", r"line 2: .*not {'echo a': 'b'}.*quotes"),
        ("drmaapool:\n  prologue:\n    export A=1\n    module load b", r"line 2: YAML joins"),
        ("drmaapool:\n  profiles: [a]", r"line 2: `profiles` must hold"),
        ("drmaapool:\n  profile: ab\n  profiles: {abc: {}}", r"line 2.*Did you mean `abc`"),
        ("queue: a", r"has no `drmaapool:` section"),
        ("drmaapool:\n  name: \xe9".encode("latin-1"), r"line 2: this is not UTF-8"),
        ("drmaapool: {}".encode("utf-16"), r"Save it as UTF-8"),
    ],
)
def test_a_mistake_is_shown_where_it_is(configure, text, message):
    configure(text)
    with pytest.raises(ConfigError, match=message) as caught:
        load()
    assert "drmaapool.yaml" in str(caught.value)


@pytest.mark.parametrize("text", ["", "# drmaapool:\n#   cpus: 2\n", "drmaapool:\n"])
def test_an_empty_file_sets_nothing(configure, text):
    configure(text)
    assert set(load().sources.values()) == {"default"}
