"""The option `ship`, on workers that lack the driver's files and on those that share them."""

import os
import sys

import pytest

from drmaapool import ConfigError, Pool
from drmaapool.sources.ship import pack, read_shipment
from drmaapool.sources.ship.contents import Contents
from tests.dask_clusters import local_cluster
from tests.sources.projects import write
from tests.systems import wait_until

LIBRARY = {
    "../site-packages/library/__init__.py": """
        import importlib.metadata
        VERSION = importlib.metadata.version("a-library")
    """,
    "../site-packages/library/words.txt": "words",
    "../site-packages/a_library-1.5.dist-info/METADATA": "Name: a-library\nVersion: 1.5\n",
    "../site-packages/a_library-1.5.dist-info/RECORD": "library/__init__.py,,\n",
}
ODD_NAME = "data/-a b\n'é\udcff$(x)"


@pytest.mark.compat
def test_what_is_shipped_is_where_it_is_in_the_driver(laptop):
    files = LIBRARY | {
        ODD_NAME: "odd",
        "data/.git/config": "",
        "data/changed.txt": "laptop",
        "tool.sh": '#!/bin/sh\ncat "$1"',
        "both.txt": "laptop",
        "inputs/one.txt": "one",
        "../beside/table.csv": "beside",
        "../far/genome.fa": "far",
        "../src/own/__init__.py": "",
        "../src/own/table.txt": "table",
        "../src/space/data.txt": "space",
        "helper.py": """
            import pathlib

            def read():
                return (pathlib.Path(__file__).parent / "both.txt").read_text()
        """,
    }
    at_site = {"both.txt": "site", "inputs/two.txt": "two", "results/kept": "", "data/x": "site"}
    laptop.write_at_site(at_site)
    script = """
        import importlib.resources, subprocess, helper, drmaapool
        from pathlib import Path

        sys.path += map(os.path.abspath, ["../site-packages", "../src"])
        os.chmod("tool.sh", 0o755)
        os.mkdir("data/empty")
        os.symlink("../../beside/table.csv", "data/link")
        os.symlink(".", "data/loop")
        os.symlink("nothing", "data/dangling")
        os.mkfifo("data/pipe")
        import own

        def read(path):
            return subprocess.check_output(["./tool.sh", f"./{path}"], text=True)

        def modules():
            import library, space

            data = [(library, "words.txt"), (own, "table.txt"), (space, "data.txt")]
            texts = [importlib.resources.files(m).joinpath(name).read_text() for m, name in data]
            child = [sys.executable, "-c", "import library; print(library.VERSION, end='')"]
            texts += library.VERSION, subprocess.check_output(child, text=True)
            return *texts, helper.read(), Path(__file__).with_name("both.txt").read_text()

        def write(path):
            Path(path).write_text("output")
            return os.getcwd()

        ship = ["data", "tool.sh", Path("both.txt"), "inputs/*.txt", "../beside/table.csv"]
        ship += [os.path.abspath("../far/genome.fa"), "library", own, "space"]
        with drmaapool.Pool(2, workers_per_job=2, ship=ship, **OPTIONS) as pool:
            expected = {
                sys.argv[1]: "odd", "both.txt": "laptop", "data/loop/link": "beside",
                "inputs/one.txt": "one", "inputs/two.txt": "two", "../beside/table.csv": "beside",
                "../far/genome.fa": "far", "genome.fa": "far",
            }
            assert pool.map(read, expected) == list(expected.values())
            names = {sys.argv[1][5:], "changed.txt", "empty", "link", "loop"}
            assert set(pool.apply(os.listdir, ["data"])) == names
            assert not pool.apply(os.access, ["both.txt", os.X_OK])
            found = pool.apply(modules)
            assert found == ("words", "table", "space", "1.5", "1.5", "laptop", "laptop"), found
            try:
                pool.apply(open, [os.path.abspath("both.txt")])
            except OSError as error:
                print(str(error.__cause__).strip().splitlines()[-1])
            edit("both.txt", old="laptop", new="edited")
            outputs = ["new.txt", "results/new.txt", "data/changed.txt", "data/x", "both.txt"]
            (workdir,) = set(pool.map(write, outputs))
        print(workdir)
    """
    result = laptop.run(files, script, ODD_NAME)
    *note, workdir = result.stdout.splitlines()
    assert "goes by the relative path 'both.txt'" in "".join(note)
    assert "both.txt has changed since the pool was opened" in result.stderr
    assert laptop.shell(f"test -e {workdir} || echo gone") == "gone\n"
    outputs = ["new.txt", "results/new.txt", "data/changed.txt", "aside/data/x", "aside/both.txt"]
    assert laptop.files_at_site() == at_site | dict.fromkeys(outputs, "output")
    assert (laptop.project / "data/changed.txt").read_text() == "laptop"
    assert not (laptop.project / "new.txt").exists()


def test_an_output_that_is_written_anew_replaces_the_old_one(laptop):
    laptop.write_at_site(dict.fromkeys(["atomic", "results/a", "renamed", "removed"], "old"))
    script = """
        import drmaapool

        steps = "printf new >draft; mv draft atomic; rm -r results removed; mkdir results; "
        steps += "printf new >results/a; mv renamed backup; printf new >renamed"
        with drmaapool.Pool(1, ship="a.txt", **OPTIONS) as pool:
            assert pool.apply(os.system, [steps]) == 0
    """
    laptop.run({"a.txt": ""}, script)
    new, old = ["atomic", "results/a", "aside/renamed"], ["renamed", "backup", "removed"]
    assert laptop.files_at_site() == dict.fromkeys(new, "new") | dict.fromkeys(old, "old")


def test_a_cluster_ships_too(laptop):
    script = """
        import drmaapool

        sys.path.append(os.path.abspath("../site-packages"))
        import tasks

        with drmaapool.Cluster(1, ship=["library", "tasks", "a.txt"], **OPTIONS) as cluster:
            with cluster.get_client() as client:
                print(*client.submit(tasks.read, "a.txt").result())
    """
    task = "import library\ndef read(path): return library.VERSION, open(path).read()"
    files = LIBRARY | {"../site-packages/tasks.py": task, "a.txt": "text"}
    assert laptop.run(files, script).stdout == "1.5 text\n"
    assert laptop.files_at_site() == {}


def test_workers_that_share_the_working_directory_use_the_real_files(here, monkeypatch):
    write(here, {"a.txt": "a", "b c.txt": "b"})
    monkeypatch.setenv("DRMAAPOOL_SHIP", "a.txt 'b c.txt'")
    with Pool(1, backend="local") as pool:
        assert pool.map(os.path.realpath, ["a.txt"]) == [str(here / "a.txt")]
        assert not list(here.glob("shared/*/shipped*"))


def test_a_dask_worker_in_another_directory_keeps_only_the_outputs(here, monkeypatch):
    write(here, {"driver/a.txt": "text", "worker/own.txt": ""})
    monkeypatch.chdir(here / "worker")
    with local_cluster(1, local_directory=here / "dask") as cluster:
        monkeypatch.chdir(here / "driver")
        with Pool(cluster=cluster, ship="a.txt") as pool:
            assert pool.apply(os.system, ["cp -p a.txt b.txt"]) == 0
        wait_until(lambda: not list(here.glob("dask/**/drmaapool-*")))
    assert sorted(os.listdir(here / "worker")) == ["b.txt", "own.txt"]
    assert (here / "worker/b.txt").read_text() == "text"
    assert os.listdir(here / "driver") == ["a.txt"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("missing.txt", "'missing.txt', and there is no such module, file or folder"),
        ("pytest.missing", "no such module"),
        ("*.missing", "no such module"),
        ("json", "every worker has"),
        ("dangling", "dangling: it is a link to nothing"),
        ("pipe", "neither a regular file nor a folder"),
        ("closed", "cannot read .*closed/file: Permission denied"),
        ("large", "With 'large', `ship` holds more than 256 MB"),
        ("many", "more than 3 files and folders"),
        ("", "must be a module, its name or a path"),
        (len, "must be a module, its name or a path"),
    ],
)
def test_what_cannot_be_shipped_is_refused_before_anything_starts(
    here, monkeypatch, entry, message
):
    write(here, dict.fromkeys(["closed/file", "large", *(f"many/{n}" for n in range(3))], ""))
    os.symlink("nothing", "dangling")
    os.mkfifo("pipe")
    os.chmod("closed/file", 0)
    os.truncate("large", 2**40)
    monkeypatch.setattr(pack, "MOST_SHIPPED_FILES", 3)
    with pytest.raises(ConfigError, match=message):
        Pool(1, backend="local", ship=[entry])
    assert not (here / "shared").exists()


def test_the_same_files_give_the_same_bytes(here):
    write(here, {"data/a": "a", "data/b": "b", "c": "c"})
    first = read_shipment(["data", "c"]).frames
    os.utime("data/a", (0, 0))
    assert read_shipment(["c", "data/b", "data"]).frames[1] == first[1] == b"cab"


def test_a_module_brings_its_package_but_not_its_neighbours_in_a_namespace(here, monkeypatch):
    names = ["space/one/__init__.py", "space/one/inner.py", "space/two.py"]
    write(here / "src", dict.fromkeys(names, ""))
    monkeypatch.syspath_prepend(here / "src")
    contents = Contents.decode(read_shipment(["space.one.inner"]).frames[0])
    assert [path for path, _, _ in contents.files] == [f"{here}/src/{n}" for n in names[:2]]
    assert "space" not in sys.modules
