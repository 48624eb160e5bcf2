"""Nothing is run or unpickled from a place where another user could have replaced it."""

import grp
import json
import os
import pwd
import shutil
import struct

import pytest

import drmaapool
from drmaapool import ConfigError
from drmaapool.cli import main
from drmaapool.config.options import load_options
from drmaapool.jobs import demand
from drmaapool.jobs.folder import Folder, find_private
from drmaapool.system.ownership import exposure
from tests.formats.test_release_1 import queued_run  # noqa: F401
from tests.systems import command


@pytest.fixture
def home(here, monkeypatch):
    (here / "home").mkdir(0o700)
    monkeypatch.setenv("HOME", str(here / "home"))
    return here / "home"


def folder_with(mode, path):
    path.mkdir()
    path.chmod(mode)
    return path


@pytest.fixture
def give_away(monkeypatch):
    """Make a file look like another user's, which only root could really do."""
    given = set()

    def disguised(real):
        def stat(*arguments, **keywords):
            found = real(*arguments, **keywords)
            if (found.st_dev, found.st_ino) not in given:
                return found
            return os.stat_result((*found[:4], 54321, *found[5:]))

        return stat

    def give(path):
        given.add((os.lstat(path).st_dev, os.lstat(path).st_ino))

    for name in ("lstat", "fstat"):
        monkeypatch.setattr(os, name, disguised(getattr(os, name)))
    return give


@pytest.mark.parametrize("mode", [0o700, 0o755, 0o1777, 0o3770])
def test_a_closed_or_sticky_folder_is_used(here, home, caplog, mode):
    shared = folder_with(mode, here / "scratch")
    assert Folder(str(shared), "pool").path == str(shared / "pool")
    assert not caplog.messages


def test_the_folders_on_the_way_are_made_private_under_any_umask(here, home):
    before = os.umask(0)
    try:
        assert Folder(str(here / "a/b/c"), "pool").path == str(here / "a/b/c/pool")
    finally:
        os.umask(before)


@pytest.mark.parametrize("mode", [0o770, 0o2775, 0o757, "another's", "another's, sticky"])
@pytest.mark.parametrize("way", ["itself", "parent", "link to it", "link in it", "link through it"])
def test_an_open_folder_anywhere_on_the_way_is_avoided(here, home, caplog, give_away, mode, way):
    bits = {"another's": 0o755, "another's, sticky": 0o1777}.get(mode, mode)
    opened, safe = folder_with(bits, here / "open"), folder_with(0o700, here / "safe")
    if isinstance(mode, str):
        give_away(opened)
    (here / "to").symlink_to("open/mine")
    (here / "through").symlink_to("open/link")
    (opened / "link").symlink_to("../safe")
    (opened / "mine").mkdir(0o700)
    shared = {
        "itself": opened,
        "parent": opened / "mine",
        "link to it": here / "to",
        "link in it": opened / "link",
        "link through it": here / "through",
    }[way]
    folder = Folder(str(shared), "pool")
    assert (folder.path, os.listdir(safe)) == (str(home / ".drmaapool/pool"), [])
    (warning,) = caplog.messages
    assert str(opened) in warning.partition("since")[2]
    assert find_private(str(shared), "*/file") == []
    assert [folder.write("file", "")] == find_private(str(shared), "*/file")


def test_anothers_entry_in_a_sticky_folder_is_not_trusted(here, give_away):
    sticky = folder_with(0o1777, here / "tmp")
    (sticky / "link").symlink_to(here)
    assert exposure(str(sticky / "link")) is None
    give_away(sticky / "link")
    assert exposure(str(sticky / "link")) == f"{sticky}/link belongs to user 54321"


def test_a_loop_of_links_is_an_error(here):
    (here / "loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"):
        exposure(str(here / "loop"))


def test_a_group_of_the_user_alone_may_write_unless_an_access_list_names_others(here, monkeypatch):
    path = folder_with(0o775, here / "mine")
    user = pwd.getpwuid(os.geteuid())
    for members, trusted in ((["colleague"], False), ([], True)):
        group = grp.struct_group((user.pw_name, "", user.pw_gid, members))
        monkeypatch.setattr(grp, "getgrgid", lambda _, group=group: group)
        assert (exposure(str(path)) is None) == trusted
    # The owner, a named user, the group, the mask and the rest.
    entries = [(1, 7, -1), (2, 7, 54321), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", listed)
    except OSError:
        pytest.skip("this file system has no access lists")
    assert exposure(str(path)) == f"its group can write to {path}"


def test_with_no_safe_place_the_error_names_the_folder_and_the_fix(here, home):
    home.chmod(0o777)
    folder_with(0o777, here / "shared")
    with pytest.raises(ConfigError, match=f"everyone can write to {here}/shared.*chmod go-w"):
        drmaapool.Pool(1, backend="local")


def test_a_projects_scratch_folder_works_and_so_do_jobs_and_connect(here, home, capsys):
    project = folder_with(0o2770, here / "shared")
    with drmaapool.Cluster(1, backend="local") as cluster:
        cluster.write_connection_file(project / "cluster.json")
        for way in (project / "cluster.json", cluster.scheduler_address):
            with drmaapool.connect(way) as client:
                assert client.submit(abs, -1).result() == 1
        assert os.listdir(project) == ["cluster.json"]
        assert main(["jobs", "--json"]) == 0
        assert len(json.loads(capsys.readouterr().out)["pools"]) == 1
    assert os.listdir(home / ".drmaapool") == []


def test_a_connection_file_or_keys_that_could_be_anothers_are_refused(here, give_away):
    path = here / "cluster.json"
    with drmaapool.Cluster(backend="local") as cluster:
        cluster.write_connection_file(path)
        path.chmod(0o666)
        with pytest.raises(ConfigError, match=f"everyone can write to {path}"):
            drmaapool.connect(path)
        path.chmod(0o600)
        (certificate,) = here.glob("shared/*/cert.pem")
        give_away(certificate)
        with pytest.raises(ConfigError, match=f"{certificate} belongs to"):
            drmaapool.connect(path)
        give_away(path)
        with pytest.raises(ConfigError, match=f"{path} belongs to"):
            drmaapool.connect(path)
        give_away(certificate.with_name("contact.json"))
        with pytest.raises(ConfigError, match="No cluster in"):
            drmaapool.connect(cluster.scheduler_address)


def test_no_job_is_submitted_once_the_folder_could_be_replaced(here, monkeypatch):
    monkeypatch.setattr(demand, "_PATIENCE_SECONDS", 0)
    with drmaapool.Pool(1, backend="local") as pool:
        (here / "shared").chmod(0o777)
        with pytest.raises(drmaapool.SubmitError, match=f"everyone can write to {here}/shared"):
            pool.map(abs, [-1])
        assert pool.cluster.jobs() == []


def test_a_job_reads_nothing_from_a_link_in_its_folders_place(here):
    with drmaapool.Cluster(backend="local", prologue="touch ran; exit") as cluster:
        (here / "job.sh").write_text(cluster.job_script())
        (private,) = here.glob("shared/*")
        shutil.copytree(private, here / "copy")
    private.symlink_to(here / "copy")
    environ = os.environ | {"DRMAAPOOL_JOB_ID": "1"}
    assert command("bash", "job.sh", environ=environ).returncode == 1
    assert os.listdir(here / "copy/records") == []


@pytest.mark.parametrize("opened", ["shared", "shared/run-*", "shared/run-*/errand.json"])
def test_clean_unpickles_nothing_that_could_be_anothers(here, home, queued_run, caplog, opened):  # noqa: F811
    (queued_run / "backend.pickle").write_bytes(b"cos\nmkdir\n(Vunpickled\ntR.")
    next(here.glob(opened)).chmod(0o777)
    assert main(["clean"]) == 0
    assert (queued_run.exists(), (here / "unpickled").exists()) == (True, False)
    assert "errand.json is ignored, since everyone can write to" in caplog.text


@pytest.mark.parametrize("opened", ["shared", "shared/*", "shared/*/jobs.json"])
def test_jobs_and_clean_believe_no_record_that_could_be_anothers(here, home, caplog, opened):
    from drmaapool.cli.pools import find_pools

    folder = Folder(str(here / "shared"), "pool")
    driver = {"host": "elsewhere", "pid_namespace": ""}
    folder.write("jobs.json", json.dumps({"format": 1, "driver": driver}))
    assert len(find_pools(str(here / "shared"))) == 1
    next(here.glob(opened)).chmod(0o777)
    assert find_pools(str(here / "shared")) == []
    assert "jobs.json is ignored" in caplog.text


@pytest.mark.parametrize("fault", ["file", "folder", "owner", "link"])
def test_a_configuration_file_that_could_be_anothers_is_refused(
    here, home, monkeypatch, give_away, fault
):
    folder = folder_with(0o755, here / "config")
    monkeypatch.setenv("DASK_CONFIG", str(folder))
    path = folder / "team.yaml"
    path.write_text("drmaapool:\n  prologue: echo hello\n")
    path.chmod(0o644)
    assert list(load_options({}, for_pool=True).prologue) == ["echo hello"]
    if fault == "link":
        path.symlink_to(path.rename(folder_with(0o777, here / "open") / "team.yaml"))
    elif fault == "owner":
        give_away(path)
    else:
        (path if fault == "file" else folder).chmod(0o777)
    with pytest.raises(ConfigError, match=f"Another user could put commands .* in {path}, since"):
        load_options({}, for_pool=True)
    path.write_text("array:\n  chunk-size: 1MB\n")
    assert not load_options({}, for_pool=True).prologue
