"""``drmaapool cluster``."""

import signal

from drmaapool import connect, job_info
from tests.cli.running import COMMAND, drmaapool, flags, running
from tests.routes import SLURM, on


@on(SLURM)
def test_it_serves_clients_until_it_is_told_to_end(here, route):
    words = ["cluster", *flags(route), "--max-workers=1", "--connection-file=mine.json"]
    with running(*COMMAND, *words) as process:
        assert any("mine.json" in line for line in process.stdout), process.stderr.read()
        with connect(here / "mine.json", set_as_default=False) as client:
            job = client.submit(job_info).result(timeout=120)
        assert route.is_live(job.job_id)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(100), process.stderr.read()) == (0, "")
    assert not route.is_live(job.job_id)
    assert [path.name for path in here.rglob("*")] == ["shared"]


@on(SLURM)
def test_it_ends_if_no_job_can_start(here, route):
    result = drmaapool("cluster", *flags(route), "--queue=nowhere")
    assert result.returncode == 1
    assert "nowhere" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (here / "drmaapool-cluster.json").exists()


def test_it_ends_when_a_client_shuts_it_down(here):
    words = ["cluster", "--backend=local", "--workers=0", "--connection-file=mine.json"]
    with running(*COMMAND, *words) as process:
        assert any("mine.json" in line for line in process.stdout), process.stderr.read()
        with connect(here / "mine.json", set_as_default=False) as client:
            client.shutdown()
        assert (process.wait(100), process.stderr.read()) == (0, "")
        assert "has been shut down" in process.stdout.read()
    assert [path.name for path in here.rglob("*")] == ["shared"]
