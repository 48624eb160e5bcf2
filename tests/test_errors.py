"""Errors keep their fields when they are copied or sent."""

import copy
import pickle

import pytest

from drmaapool import ItemCrashed, ItemTimeout, SubmitError, WorkerStartError


@pytest.mark.parametrize(
    "error",
    [
        SubmitError("no", cause="never_runs", job="7"),
        WorkerStartError("no", cause="exited", job="7", host="n1", exit_code=0),
        ItemCrashed("no", 3, signal=9),
        ItemTimeout("no", 3),
    ],
    ids=lambda error: type(error).__name__,
)
def test_fields_survive(error):
    assert vars(error)
    for other in (copy.copy(error), copy.deepcopy(error), pickle.loads(pickle.dumps(error))):
        assert (type(other), str(other), vars(other)) == (type(error), "no", vars(error))


def test_an_error_without_fields_pickles_as_in_the_first_release():
    for kind in (SubmitError, WorkerStartError):
        assert kind("no").__reduce__() == (kind, ("no",))
