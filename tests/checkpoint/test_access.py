"""Only a checkpoint's owner can write it, and nothing is loaded from one that others could."""

import grp
import os
import subprocess
from pathlib import Path

import pytest

from drmaapool.checkpoint import Checkpoint, access
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import first_release_copy, opened, recorded_warnings, run
from tests.formats import maps


@pytest.fixture(params=[0, 0o002], ids=oct)
def _umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def group_of(monkeypatch, *others):
    user = access.pwd.getpwuid(os.geteuid())
    group = grp.struct_group((user.pw_name, "x", user.pw_gid, list(others)))
    monkeypatch.setattr(grp, "getgrgid", lambda gid: group)


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def trap(path):
    with opened(path) as store:
        store.add([store.key(1)], [Trap(path.with_name("loaded"))])
    return path.with_name("loaded")


def refusals(path):
    reads = Checkpoint(path).results, Checkpoint(path).failures
    for use in (lambda: run(Checkpoint(path, reuse_changed=True), [1]), *reads):
        with pytest.raises(ConfigError) as caught:
            use()
        yield str(caught.value)


@pytest.mark.usefixtures("_umask")
@pytest.mark.filterwarnings("ignore:The checkpoint.*was deleted")
def test_nothing_that_is_made_can_be_written_by_others(tmp_path):
    def open_to_others():
        made = list(tmp_path.rglob("*"))
        assert len(made) == 5
        return [each for each in made if each.stat().st_mode & 0o022]

    path = tmp_path / "a" / "b" / "file"
    with opened(path) as store:
        assert open_to_others() == []
        path.unlink()
        store._writer.check()
        assert open_to_others() == []


@pytest.mark.usefixtures("_umask")
def test_an_empty_file_and_an_old_claim_folder_are_closed_to_others(path):
    folder = Path(f"{path}.claim")
    path.touch()
    folder.mkdir()
    with opened(path):
        assert not (path.stat().st_mode | folder.stat().st_mode) & 0o022


@pytest.mark.parametrize("mode", [0o666, 0o646, 0o664], ids=oct)
def test_a_file_that_others_can_write_is_refused_until_the_named_fix(path, trap, monkeypatch, mode):
    group_of(monkeypatch, "colleague")
    path.chmod(mode)
    (message,) = set(refusals(path))
    assert not trap.exists()
    subprocess.run(message.partition("run: ")[2], shell=True, check=True)
    assert run(path, [1])[1] == []
    assert trap.exists()


@pytest.mark.skipif(os.geteuid() == 0, reason="root's files are trusted")
def test_another_users_file_is_refused(path, trap, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    (message,) = set(refusals(path))
    assert "belongs to another user" in message
    assert "use a copy of your own" in message
    assert not trap.exists()


@pytest.mark.parametrize("others", [[], ["colleague"]])
def test_the_first_releases_file_under_umask_002_opens(path, monkeypatch, others):
    group_of(monkeypatch, *others)
    first_release_copy("decorated", path)
    path.chmod(0o664)
    with recorded_warnings() as caught:
        assert len(list(Checkpoint(path).results())) == 3
        assert run(path, [1, 2, 2], maps.decorated) == ([1, 2, 2], [])
    assert ["chmod go-w" in str(each.message) for each in caught] == [True, True] * len(others)
    assert path.stat().st_mode & 0o777 == 0o644


def test_the_first_releases_file_under_umask_0_is_refused(path):
    first_release_copy("decorated", path)
    path.chmod(0o666)
    assert all("chmod go-w" in message for message in refusals(path))
