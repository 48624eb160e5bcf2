"""What tests/run and tests/ranks do on Slurm and Grid Engine, for systems that have pbsdsh."""

import json
import subprocess
import sys

from tests.routes import PBS, TORQUE, on
from tests.scripts import write_script

DRIVER = """
    import json, os, pathlib, sys, time, psutil, drmaapool

    def where(item):
        pathlib.Path(f"item-{item}").touch()
        while len(list(pathlib.Path().glob("item-*"))) < 3:
            time.sleep(0.05)
        return drmaapool.job_info().job_id, os.getpid()

    @drmaapool.resources(ranks=2)
    def ranks():
        words = [sys.executable, "-c", "import drmaapool; print(drmaapool.job_info().rank)"]
        return drmaapool.launch(words, mpi=False, capture_output=True, text=True, check=True).stdout

    with drmaapool.Pool(backend="allocation") as pool:
        jobs, pids = zip(*pool.map(where, range(3), chunksize=1, item_timeout=60))
        children = [child.name() for child in psutil.Process().children(recursive=True)]
        seen = {
            "in this job": set(jobs) == {drmaapool.job_info().job_id},
            "workers": len(set(pids)),
            "by pbsdsh": "pbsdsh" in children,
            "ranks": sorted(pool.apply(ranks).split()),
        }
    pathlib.Path("seen.json").write_text(json.dumps(seen))
"""


@on(TORQUE, PBS)
def test_a_submitted_driver_fills_its_job_through_pbsdsh(route, here):
    words = [
        "run",
        "--follow",
        "--backend",
        route.backend,
        "--via",
        route.via,
        "--cpus",
        "3",
        "--walltime",
        "3min",
    ]
    script = write_script(here, DRIVER).name
    result = subprocess.run(
        [sys.executable, "-m", "drmaapool", *words, script],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    seen = json.loads((here / "seen.json").read_text())
    assert seen == {"in this job": True, "workers": 3, "by pbsdsh": True, "ranks": ["0", "1"]}
