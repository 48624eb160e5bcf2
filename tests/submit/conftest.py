import pytest

from tests.submit.submitting import Place


@pytest.fixture
def place(tmp_path):
    place = Place(tmp_path)
    yield place
    for wrapper in place.bin.iterdir():
        wrapper.unlink()
    for submitter in place.submitters:
        submitter.close()
