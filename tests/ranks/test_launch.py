"""Calls that span ranks."""

import contextlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys

import psutil
import pytest

import drmaapool
from drmaapool import ConfigError, ItemTimeout, Pool, Resources, WorkerStartError, launch, resources
from tests.inside_jobs import living
from tests.routes import LOCAL, SGE, SLURM, on
from tests.systems import wait_until

pytestmark = pytest.mark.usefixtures("nodes_on_this_machine")

DESCRIBE = """
import dataclasses, json, os, drmaapool
facts = dataclasses.asdict(drmaapool.job_info())
print(json.dumps(facts | {"threads": os.environ["OMP_NUM_THREADS"]}))
"""
ALL_REDUCE = """
import drmaapool
from mpi4py import MPI
job, world = drmaapool.job_info(), MPI.COMM_WORLD
assert (job.rank, job.world_size) == (world.rank, world.size)
print(world.allreduce(world.rank + 1), job.host)
"""
MEET = """
import socket, time, drmaapool
job = drmaapool.job_info()
place = job.main_address, job.main_port
if job.rank == 0:
    with socket.create_server(place) as server:
        print(sum(server.accept()[0].recv(1)[0] for _ in range(job.world_size - 1)))
else:
    while (link := socket.socket()).connect_ex(place):
        time.sleep(0.05)
    link.send(bytes([job.rank]))
"""
# Every rank ignores SIGTERM and has a child in a session of its own. Then the last one misbehaves.
MISBEHAVE = """
trap '' TERM
setsid sleep 600 &
echo $$ $! $PPID > "$1/.$RANK"; mv "$1/.$RANK" "$1/$RANK"
until [ $(ls "$1" | wc -l) = $WORLD_SIZE ]; do sleep 0.1; done
[ $RANK != $((WORLD_SIZE - 1)) ] || eval "$2"
wait
"""


@pytest.fixture(scope="module")
def pool(route):
    queue = "multi" if route.backend == "slurm" else None
    with Pool(1, queue=queue, **route.options) as pool:
        yield pool


@pytest.fixture(scope="module")
def needs(route):
    return {"ranks": 4, "nodes": 2 if route.backend == "slurm" else None}


@pytest.fixture
def run(pool, needs):
    """`launch`, on a worker that has four ranks."""

    def run(args, **keywords):
        keywords = {"capture_output": True, "text": True, **keywords}
        return pool.apply(resources(**needs)(launch), (args,), keywords)

    return run


def python(code):
    return [sys.executable, "-c", code]


def described(result):
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda facts: facts["rank"])


def pids_in(folder):
    pids = [int(word) for path in folder.iterdir() for word in path.read_text().split()]
    assert len(pids) == 12
    return pids


everywhere = on(LOCAL, SGE, SLURM)
both_ways = pytest.mark.parametrize("through_mpi", [None, False], ids=["mpiexec", "direct"])


@everywhere
@both_ways
def test_each_rank_knows_its_place(route, pool, run, through_mpi):
    ranks = described(run(python(DESCRIBE), mpi=through_mpi))
    assert [(r["rank"], r["world_size"]) for r in ranks] == [(n, 4) for n in range(4)]
    assert {r["job_id"] for r in ranks} == {pool.cluster.jobs()[-1].id}
    assert {r["threads"] for r in ranks} == {"1"}
    if route.backend == "slurm":
        first, second = ranks[0]["hosts"]
        assert [r["host"] for r in ranks] == [first, first, second, second]


@on(LOCAL, SLURM)
def test_ranks_meet_at_the_main_address(run):
    assert run(python(MEET), mpi=False, timeout=120).stdout == "6\n"


@everywhere
def test_all_reduce(route, run, mpi):
    result = run(python(ALL_REDUCE), timeout=120)
    assert result.returncode == 0, result.stderr
    sums, hosts = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert sums == ("10",) * 4
    assert len(set(hosts)) == (2 if route.backend == "slurm" else 1)


@on(LOCAL, SLURM)
@both_ways
def test_a_crash_stops_the_others_and_the_job_goes_on(pool, run, tmp_path, through_mpi):
    crash = ["bash", "-c", MISBEHAVE, "bash", tmp_path, "ulimit -c 0; kill -SEGV $$"]
    result = run(crash, mpi=through_mpi)
    assert result.returncode == -11
    assert "rank 3 of 4" in result.stderr
    assert not living(pids_in(tmp_path))
    jobs = pool.cluster.jobs()
    assert run(["echo", "next"], mpi=through_mpi).stdout == "next\n" * 4
    assert len(pool.cluster.jobs()) == len(jobs)


@on(SLURM)
def test_a_hang_ends_at_the_timeout(run, tmp_path):
    with pytest.raises(subprocess.TimeoutExpired) as caught:
        run(["bash", "-c", MISBEHAVE, "bash", tmp_path, "echo stuck"], timeout=15)
    assert caught.value.output == "stuck\n"
    assert not living(pids_in(tmp_path))


@on(SLURM)
@both_ways
def test_ranks_do_not_outlive_a_function_that_is_killed(pool, needs, run, tmp_path, through_mpi):
    @resources(**needs)
    def hang(folder):
        launch(["bash", "-c", MISBEHAVE, "bash", folder, ":"], mpi=through_mpi)

    with pytest.raises(ItemTimeout):
        pool.map(hang, [tmp_path], item_timeout=15)
    wait_until(lambda: not living(pids_in(tmp_path)))
    assert run(["echo", "next"], mpi=through_mpi).stdout == "next\n" * 4


@on(SLURM)
def test_mpi_abort_gives_its_status(run, mpi):
    code = "from mpi4py import MPI; w = MPI.COMM_WORLD; w.Abort(7) if w.rank == 2 else w.barrier()"
    assert run(python(code), timeout=120).returncode == 7


@on(LOCAL, SLURM)
def test_the_keywords_of_subprocess_run(run, tmp_path):
    odd = 'it\'s "$HOME"; `a`\n*'
    folder = tmp_path / "a b"
    folder.mkdir()
    code = (
        "import json, os, sys; e = os.environ; print(json.dumps({'rank': int(e['RANK']), 'seen': "
        "[sys.argv[1], e['ODD'], e.get('UCX_TLS'), os.getcwd(), sys.stdin.read()]}))"
    )
    ranks = described(run([*python(code), odd], cwd=folder, env={"ODD": odd}, input="hello"))
    expected = [[odd, odd, None, str(folder), given] for given in ("hello", "", "", "")]
    assert [r["seen"] for r in ranks] == expected


@on(LOCAL)
@pytest.mark.compat
def test_long_output_keeps_its_lines(run):
    code = "import os\nfor _ in range(3000): print(os.environ['RANK'] * 100)"
    lines = run(python(code), text=False).stdout.splitlines()
    assert sorted(lines) == [b"%d" % rank * 100 for rank in range(4) for _ in range(3000)]


@on(LOCAL)
def test_errors(pool, run):
    with pytest.raises(subprocess.CalledProcessError, match="exit status 3"):
        run(["sh", "-c", "exit 3"], check=True)
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        run(["no-such-program"])
    with pytest.raises(ConfigError, match="list of words"):
        run("echo hello")
    with pytest.raises(WorkerStartError, match=r"(?s)0 of 4 ranks.*no licence"):
        run(["true"], mpi=["sh", "-c", "echo no licence; exit 1"])
    with pytest.raises(ConfigError, match=r"@resources\(ranks=N\)"):
        launch(["true"])
    with pytest.raises(ConfigError, match="no `ranks`"):
        pool.apply(resources(launcher=Resources(cpus=1))(os.getpid))


@on(SLURM)
def test_a_launcher_has_cpus_of_its_own(route, pool, needs, mpi):
    @resources(**needs, launcher=Resources(cpus=3))
    def reduce():
        output = launch(python(ALL_REDUCE), capture_output=True, text=True, check=True).stdout
        ranks = described(launch(python(DESCRIBE), capture_output=True, text=True))
        threads = [os.environ["OMP_NUM_THREADS"], *(r["threads"] for r in ranks)]
        return output, threads, drmaapool.job_info()

    output, threads, job = pool.apply(reduce)
    assert sorted(output.splitlines()) == sorted(f"10 {host}" for host in job.hosts * 2)
    assert len(job.hosts) == 2
    assert job.cpus == 2 + 3
    assert threads == ["3", "1", "1", "1", "1"]


def coordinator_listeners(folder):
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or ())
        if "drmaapool.ranks.coordinator" in words and str(folder) in words:
            found = (getattr(process, "net_connections", None) or process.connections)("tcp")
            return [tuple(each.laddr) for each in found if each.status == psutil.CONN_LISTEN]
    return None


@on(SLURM)
def test_a_launch_over_nodes_is_closed_to_strangers_and_outlasts_its_folder(route, needs, here):
    wait = ["sh", "-c", "touch up-$RANK; until [ -e go ]; do sleep 0.05; done"]
    solve = resources(**needs)(launch)
    with Pool(1, queue="multi", port="19300-19340", **route.options) as pool:
        result = pool.apply_async(solve, [wait], {"mpi": False})
        wait_until(lambda: len(list(here.glob("up-*"))) == 4 or result.ready())
        ((address, port),) = coordinator_listeners(here)
        assert (address, 19300 <= port <= 19340) == ("127.0.0.1", True)
        (folder,) = (here / "shared").iterdir()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(folder / "cert.pem")
        # It shows the pool's certificate, and hangs up on a caller that has none.
        stranger = context.wrap_socket(socket.create_connection((address, port), 30))
        with stranger, contextlib.suppress(ssl.SSLError, ConnectionError):
            assert stranger.recv(1) == b""
        shutil.rmtree(folder, ignore_errors=True)
        (here / "go").touch()
        assert result.get(60).returncode == 0
        shutil.rmtree(folder, ignore_errors=True)
        assert pool.apply(solve, [["true"]], {"mpi": False}).returncode == 0


@on(LOCAL)
def test_without_tls_and_with_the_only_port_taken_ranks_on_one_node_start(route):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Pool(1, security=False, port=port, **route.options) as pool:
        assert pool.apply(resources(ranks=2)(launch), [["true"]], {"mpi": False}).returncode == 0


@on(LOCAL)
def test_gpus_are_divided(route, monkeypatch):
    def devices():
        ranks = described(launch(python(DESCRIBE), capture_output=True, text=True))
        return drmaapool.job_info().gpu_ids, ["".join(r["gpu_ids"]) for r in ranks]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    shared = resources(ranks=2, gpus=2)(devices)
    with Pool(1, **route.options) as pool:
        assert pool.apply(shared) == (("3", "4"), ["34", "56"])
        apart = resources(launcher=Resources(gpus=1))(shared)
        assert pool.apply(apart) == (("3",), ["45", "67"])
