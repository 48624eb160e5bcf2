import io
import os

import pytest

from drmaapool.system.files import read_tail, write_all, write_atomically


def test_a_file_is_replaced_whole_and_is_private(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with path.open() as reader:
        write_atomically(str(path), "new")
        assert reader.read() == "old"
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)
    assert os.listdir(tmp_path) == ["file"]


def test_a_failed_write_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(str(tmp_path / "folder"), b"data")
    assert os.listdir(tmp_path) == ["folder"]


def test_partial_writes_are_continued():
    file = io.BytesIO()
    write_all(lambda data: file.write(data[:3]), b"0123456789")
    assert file.getvalue() == b"0123456789"


@pytest.mark.parametrize(("size", "tail"), [(4, "\ufffdnd\n"), (100, "the \ufffdnd\n")])
def test_a_tail_is_text(size, tail):
    assert read_tail(io.BytesIO(b"the \xffnd\n"), size) == tail
