import dataclasses
import functools
import inspect
import math
import pickle

import cloudpickle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool.errors import ConfigError
from drmaapool.needs import Resources, _Needs, merge, needs_of, resources
from drmaapool.units import Duration, Size

TWO = Resources(cpus=2)


@resources(cpus=2)
def declared(x, factor=2, *, offset=0):
    """Scale."""
    return x * factor + offset


def plain(x):
    return x * 2


def rebound(x):
    return x * 2


rebound = resources(cpus=2)(rebound)


@resources(cpus=2)
@functools.lru_cache
def cached(x):
    return x * 2


@functools.wraps(declared)
def wrapper(x):
    return declared(x)


class Model:
    @resources(cpus=2)
    def method(self, x):
        return x * 2

    @resources(cpus=2)
    def __call__(self, x):
        return x * 2

    @resources(cpus=2)
    @staticmethod
    def static(x):
        return x * 2

    @resources(cpus=2)
    @classmethod
    def of_class(cls, x):
        return x * 2

    borrowed = resources(cpus=2)(lambda self, x: x * 2)


@resources(cpus=2)
class Step:
    def __call__(self, x):
        return x * 2


CALLABLES = {
    "function": declared,
    "second name": resources(cpus=2)(plain),
    "same name again": rebound,
    "lru_cache": cached,
    "partial of it": functools.partial(declared, factor=2),
    "on a partial": resources(cpus=2)(functools.partial(plain)),
    "builtin": resources(cpus=2)((2).__mul__),
    "method": Model().method,
    "static method": Model.static,
    "class method": Model.of_class,
    "instance": Model(),
    "instance of a decorated class": Step(),
}


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
@pytest.mark.parametrize("name", CALLABLES)
def test_a_callable_keeps_its_needs_and_its_behaviour(name, pickler):
    for function in (CALLABLES[name], pickle.loads(pickler.dumps(CALLABLES[name]))):
        assert (function(4), needs_of(function)) == (8, TWO)


def test_needs_are_found_through_wrappers():
    assert needs_of(wrapper) == needs_of(Model().borrowed) == TWO
    assert needs_of(plain) is needs_of(len) is needs_of(int) is None


def test_the_function_stays_ordinary():
    assert inspect.isfunction(declared)
    assert (declared.__name__, declared.__doc__) == ("declared", "Scale.")
    assert str(inspect.signature(declared)) == "(x, factor=2, *, offset=0)"
    assert cached.cache_info().maxsize == 128


def test_decorating_changes_no_other_name():
    def local():
        return 1

    small = resources(memory="1GB", cpus=2)(local)
    large = resources(memory="8GB")(small)
    assert needs_of(local) is None
    assert needs_of(small) == Resources(cpus=2, memory="1GB")
    assert needs_of(large) == Resources(cpus=2, memory="8GB")
    assert needs_of(resources(local)) == Resources()


def test_resources_is_a_value():
    needs = Resources(memory="4GB", duration="2h", launcher=TWO)
    assert (needs.memory, needs.duration) == (4 << 30, 7200)
    assert repr(needs) == "Resources(memory='4GB', duration='2h', launcher=Resources(cpus=2))"
    assert {needs, pickle.loads(pickle.dumps(needs))} == {needs}
    assert dataclasses.replace(needs, cpus=3).memory == Resources(memory=needs.memory).memory
    with pytest.raises(dataclasses.FrozenInstanceError):
        needs.cpus = 1


def test_the_decorator_takes_every_field():
    assert list(_Needs.__annotations__) == [field.name for field in dataclasses.fields(Resources)]


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"memory": 4096}, "no unit"),
        ({"duration": 90}, "no unit"),
        ({"cpus": 0}, "at least 1"),
        ({"cpus": 1.5}, "whole number"),
        ({"gpus": True}, "whole number"),
        ({"nodes": 2}, "needs `ranks`"),
        ({"ranks": 3, "nodes": 2}, "evenly"),
        ({"launcher": 1}, "must be a Resources"),
        ({"launcher": Resources(ranks=2)}, "one process"),
        ({"memroy": "1GB"}, "Did you mean `memory`"),
        ({"walltime": "1h"}, "Did you mean `duration`"),
    ],
)
def test_bad_needs_are_refused(needs, message):
    with pytest.raises(ConfigError, match=message):
        resources(**needs)


def test_a_positional_amount_is_refused():
    with pytest.raises(ConfigError, match="by keyword"):
        resources(4)


sizes = st.none() | st.integers(1, 2**40).map(Size)
any_needs = st.builds(
    Resources,
    cpus=st.none() | st.integers(1, 64),
    gpus=st.none() | st.integers(0, 4),
    memory=sizes,
    disk=sizes,
    shared_memory=sizes,
    duration=st.none() | st.integers(1, 10**6).map(Duration),
    queue=st.sampled_from([None, "a", "z"]),
)


@settings(derandomize=True, deadline=None, database=None)
@given(any_needs, any_needs, any_needs)
def test_merging(pool, function, call):
    merged = merge(pool, function, call)
    for name in ("cpus", "gpus", "memory", "disk", "shared_memory", "duration"):
        stated = [n for n in (getattr(pool, name), getattr(function, name)) if n is not None]
        own = getattr(call, name)
        assert getattr(merged, name) == (max(stated, default=None) if own is None else own)
    assert merged.queue == (call.queue or function.queue or pool.queue)
    assert merge(pool, Resources(), Resources()) == merge(pool, None, None) == pool
    assert merge(merged, merged, None) == merged


def test_ranks_survive_merging():
    spread = Resources(ranks=8, nodes=2, launcher=TWO)
    merged = merge(Resources(memory="1GB"), spread, Resources(ranks=4))
    assert merged == Resources(memory="1GB", ranks=4, nodes=2, launcher=TWO)


def test_a_builtin_does_not_become_a_method():
    class Holder:
        root = resources(cpus=2)(math.sqrt)

    assert Holder().root(9) == 3
