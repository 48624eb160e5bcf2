"""The user's modules and files, at a site whose user cannot read them."""

import json
from pathlib import Path

import pytest

import drmaapool
from drmaapool.cli import main
from tests.sources.projects import run_project, write

VERSIONED = "from importlib.metadata import version\nVERSION = version({!r})"


def test_editable_installs_know_their_version_and_what_is_missing_is_explained(ssh_site, here):
    origin = json.dumps({"url": "file:///checkout", "dir_info": {"editable": True}})
    files = {
        "new/modern.py": VERSIONED.format("Modern-Name"),
        "site-packages/modern_name-1.2.dist-info/METADATA": "Name: Modern-Name\nVersion: 1.2\n",
        "site-packages/modern_name-1.2.dist-info/direct_url.json": origin,
        "old/developed.py": VERSIONED.format("developed"),
        "old/developed.egg-info/PKG-INFO": "Name: developed\nVersion: 0.3\n",
        "site-packages/installed.py": "",
    }
    script = """
        import drmaapool

        sys.path += map(os.path.abspath, ["new", "old", "site-packages"])
        import modern

        def versions():
            import developed

            return modern.VERSION, developed.VERSION

        with drmaapool.Pool(1, ssh=sys.argv[1], backend="local") as pool:
            print(*pool.apply(versions))
            for function, argument in [(open, __file__), (__import__, "installed")]:
                try:
                    pool.apply(function, [argument])
                except Exception as error:
                    print(str(error.__cause__).splitlines()[-1])
    """
    versions, of_file, of_module = run_project(
        here, files, script, ssh_site.alias
    ).stdout.splitlines()
    assert versions == "1.2 0.3"
    assert "name it or its package in `ship`" in of_file
    assert "run `drmaapool sync`" in of_module


def test_a_cluster_ships_the_driver_s_file_and_not_the_site_s(ssh_site, here):
    write(here, {"a.txt": "laptop"})
    ssh_site.write("a.txt", "site")
    options = {"ssh": ssh_site.alias, "backend": "local", "ship": "a.txt"}
    with drmaapool.Cluster(1, **options) as cluster, cluster.get_client() as client:
        assert client.submit(Path("a.txt").read_text).result() == "laptop"


def test_the_site_s_own_python_setting_and_the_driver_s_ship_stay_out(ssh_site, here, capsys):
    """Jobs must run the interpreter whose packages were checked."""
    write(here, {"a.txt": "laptop"})
    ssh_site.write(".config/dask/drmaapool.yaml", "drmaapool:\n  python: /bin/false\n")
    status = main(["doctor", "--ssh", ssh_site.alias, "--backend", "local", "--ship", "a.txt"])
    assert status == 0, capsys.readouterr().out


def test_a_program_that_is_no_python_is_blamed_and_not_the_login(ssh_site, here):
    with pytest.raises(drmaapool.Error, match="logged in, but no Python started there"):
        drmaapool.Pool(1, ssh=ssh_site.alias, python="/bin/true")
