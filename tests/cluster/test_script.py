"""The job script, whole, so that a change to it is seen in review."""

from pathlib import Path

from drmaapool.backends import choose_backend
from drmaapool.jobs.script import job_script

GOLDEN = Path(__file__).with_name("golden_job.sh")


def script():
    return job_script(
        choose_backend("slurm", {}),
        folder="/home/user/.drmaapool/pool",
        logs="/home/user/my work/drmaapool-logs",
        workdir="/home/user/my work",
        umask=0o027,
        prologue=["module load python"],
        command=["/opt/it's here/python", "start.py", "spec.json"],
    )


def test_the_script_is_the_golden_one():
    assert script() == GOLDEN.read_text()
