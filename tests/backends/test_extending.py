"""The examples in docs/extending.md, taken from the page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import drmaapool
from tests.backends.replay import Player, request

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
OVERRIDE, NEW_BACKEND = re.findall(r"```python\n(.*?)```", PAGE, re.S)
GROUP, ENTRY = re.search(r'entry-points\."(.*)"\]\n(.*)', PAGE).groups()

TINY = """#!/bin/bash
cd "$(dirname "$0")"
case $1 in
submit)
    for n in $(seq "${2#--count=}"); do
        TINY_JOB=$$.$n setsid sh -c '"$0"; rm -f "$TINY_JOB.job"' "${@: -1}" >/dev/null 2>&1 &
        echo $! > $$.$n.job; echo $$.$n
    done ;;
list) echo ID STATE; shopt -s nullglob; for job in *.job; do echo "${job%.job} RUN"; done ;;
cancel)
    for job in "${@:2}"; do [ ! -e $job.job ] || kill -- -$(cat $job.job); rm -f $job.job; done ;;
esac
"""


@pytest.fixture
def python(tmp_path):
    """Runs a program with a package of these entry points installed, and no other system."""
    nowhere = ("SGE_ROOT", "SLURM_CONF", "PBS_CONF_FILE", "PBS_SERVER_HOME", "LSF_ENVDIR")
    environ = {
        **{name: value for name, value in os.environ.items() if name != "DRMAAPOOL_BACKEND"},
        **dict.fromkeys(nowhere, str(tmp_path / "absent")),
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "PYTHONPATH": f"{tmp_path}:{Path(drmaapool.__file__).parents[1]}",
        "DRMAAPOOL_HOST": "127.0.0.1",
    }
    (tmp_path / "qstat").symlink_to("/bin/false")
    metadata = tmp_path / "site-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: site\nVersion: 1\n")

    def run(entry, program, **variables):
        (metadata / "entry_points.txt").write_text(f"[{GROUP}]\n{entry}\n")
        command = [sys.executable, "-c", program]
        done = subprocess.run(
            command, env=environ | variables, cwd=tmp_path, capture_output=True, text=True
        )
        return done.stdout, done.stderr

    return run


CHOOSE = "import os, drmaapool.backends as b; print(b.choose_backend({!r}, os.environ).name)"


def test_overriding_one_method():
    namespace = {}
    exec(OVERRIDE, namespace)
    slurm = namespace["OurSlurm"]()
    assert "--partition=gpu" in slurm.submit_command(slurm.resolve(request(gpus=1), Player({})))
    assert slurm.resolve(request(), Player({})).queue is None


def test_a_registered_subclass_is_detected_in_its_parents_place(python, tmp_path):
    (tmp_path / "ours.py").write_text(f"{OVERRIDE}\n    name = 'ours'\n")
    stdout, stderr = python("ours = ours:OurSlurm", CHOOSE.format(None), SLURM_CONF=__file__)
    assert stdout == "ours\n", stderr


def test_a_broken_backend_harms_only_those_who_name_it(python):
    stdout, stderr = python("bad = missing:Bad", CHOOSE.format(None))
    assert stdout == "local\n" and "RuntimeWarning" in stderr
    assert "ConfigError: The backend 'bad'" in python("bad = missing:Bad", CHOOSE.format("bad"))[1]


def test_a_whole_new_backend(python, tmp_path):
    (tmp_path / "drmaapool_tiny.py").write_text(NEW_BACKEND)
    (tmp_path / "tiny").write_text(TINY)
    (tmp_path / "tiny").chmod(0o700)
    program = (
        "import drmaapool\n"
        "with drmaapool.Pool(2) as pool:\n"
        "    print(pool.map(lambda n: (n * n, drmaapool.job_info().backend), [2, 3]))"
    )
    stdout, stderr = python(ENTRY.replace('"', ""), program)
    assert stdout == "[(4, 'tiny'), (9, 'tiny')]\n", stderr
    assert not list(tmp_path.glob("*.job"))
