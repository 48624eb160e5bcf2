"""What users' functions do."""

import logging
import sys

import psutil
import pytest

import drmaapool
from tests.pool import functions as f
from tests.scripts import run_script


@pytest.mark.compat
def test_arrays_and_data_frames_travel_and_stay_writable(pool):
    import numpy as np
    import pandas as pd

    def double(array):
        array *= 2
        return array

    arrays = [np.arange(5), np.ones((700, 900)).T, np.arange(10**6)[::3], np.zeros((0, 3))]
    for given, returned in zip(arrays, pool.map(double, arrays), strict=True):
        np.testing.assert_array_equal(returned, given * 2)
        assert returned.flags.writeable
    frame = pd.DataFrame({"x": np.arange(100_000), "name": ["a", "b"] * 50_000})
    returned = pool.apply(lambda frame: frame.assign(y=frame.x + 1), [frame])
    pd.testing.assert_frame_equal(returned, frame.assign(y=frame.x + 1))


def test_a_large_function_reaches_every_job_that_the_work_needs(pool, tmp_path):
    ballast = bytes(30_000_000)

    def meet(number):
        (tmp_path / str(number)).touch()
        f.wait_for(tmp_path / str(1 - number))
        return len(ballast)

    assert pool.map_async(meet, [0, 1]).get(60) == [len(ballast)] * 2


def test_a_result_of_three_gigabytes(pool):
    import numpy as np

    if psutil.virtual_memory().available < 8 * 1024**3:
        pytest.skip("needs 8 GB of free memory")

    def make(size):
        array = np.zeros(size, np.uint8)
        array[[0, 2**31 + 5, -1]] = 1, 2, 3
        return array

    array = pool.apply(make, [3 * 1024**3])
    assert array.size == 3 * 1024**3
    assert (list(array[[0, 2**31 + 5, -1]]), np.count_nonzero(array)) == ([1, 2, 3], 3)


def test_a_call_has_the_drivers_log_levels_and_recursion_limit(pool, caplog):
    chatty = logging.getLogger("chatty")
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "chatty")

    def talk():
        logging.getLogger("plain").debug("hidden")
        logging.getLogger("plain").info("at the root's level")
        chatty.debug("at its own level")
        return drmaapool.job_info().job_id, sys.getrecursionlimit()

    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + 20_000)
    try:
        job_id, limit = pool.apply(talk)
    finally:
        sys.setrecursionlimit(usual)
    log = pool.cluster.get_logs()[job_id]
    assert "at the root's level\nat its own level\n" in log
    assert ("hidden" in log, limit) == (False, usual + 20_000)


def test_what_a_call_prints_and_logs_is_in_its_jobs_log(pool):
    def talk():
        print("to stdout")
        print("to stderr", file=sys.stderr)
        logging.getLogger("mine").warning("to the logger")
        return drmaapool.job_info().job_id

    job_id = pool.apply(talk)
    assert "to stdout\nto stderr\nto the logger\n" in pool.cluster.get_logs()[job_id]


@pytest.mark.compat
def test_a_script_written_for_multiprocessing(here):
    script = """
        import concurrent.futures, enum, multiprocessing
        from drmaapool import Pool

        class Colour(enum.Enum):
            RED = 1

        class Refused(Exception):
            pass

        table = None

        def load(size):
            global table
            table = list(range(size))

        def look_up(index):
            return table[index], Colour.RED

        def square(x):
            return x * x

        def inner_pools(n):
            fork = multiprocessing.get_context("fork")
            with fork.Pool(2) as pool, concurrent.futures.ProcessPoolExecutor(2, fork) as executor:
                return sum(pool.map(square, range(n))) + sum(executor.map(square, range(n)))

        def refuse(x):
            raise Refused(x)

        with Pool(1, load, [10], backend="local") as pool:
            assert pool.map(look_up, [3, 9]) == [(3, Colour.RED), (9, Colour.RED)]
            assert pool.map(inner_pools, [4]) == [28]
            try:
                pool.map(refuse, [1])
            except Refused:
                print("caught")
    """
    assert run_script(here, script).stdout == "caught\n"


@pytest.mark.compat
def test_a_script_keeps_its_idioms(here):
    script = """
        import functools, os, sys
        from os import environ
        from random import randint, random
        from numpy.random import rand
        from drmaapool import Pool

        sys.argv[1:] = ["--fast"]
        connection = None

        class Task:
            model = None

            def run(self):
                return connection, Task.model

            def draw(self):
                return random(), randint(0, 2**60), rand()

        def set_up():
            global connection
            connection, Task.model, scale.factor = "open", "loaded", 10

        def scale(x):
            return scale.factor * x

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        @functools.singledispatch
        def kind(x):
            return "other"

        kind.register(int, lambda x: "int")

        with Pool(1, set_up, backend="local") as pool:
            assert pool.map(lambda task: task.run(), [Task()]) == [("open", "loaded")]
            assert pool.apply(lambda: Task.model) == "loaded"
            assert pool.map(scale, [2]) == [20]
            assert pool.map(fib, [80]) == [fib(80)]
            assert pool.map(kind, [1, ""]) == ["int", "other"]
            assert pool.apply(lambda: (sys.argv[1:], environ is os.environ)) == (["--fast"], True)
            draws = [pool.apply(Task().draw) for _ in range(2)]
            draws += [pool.apply(lambda task: task.draw(), [Task()]) for _ in range(2)]
            print(len({number for draw in draws for number in draw}))
    """
    assert run_script(here, script).stdout == "12\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_call_starts_a_pool_of_fresh_processes(pool, method):
    def inner():
        import multiprocessing

        with multiprocessing.get_context(method).Pool(1) as inner:
            return inner.map(f.square, range(4))

    assert pool.apply(inner) == [0, 1, 4, 9]


def test_a_forked_child_that_returns_delivers_nothing(pool):
    def fork(x):
        import os

        if child := os.fork():
            os.waitpid(child, 0)
        return x, child != 0

    assert pool.map(fork, range(5)) == [(x, True) for x in range(5)]


def test_each_map_has_the_scripts_classes_as_they_were_when_it_began(here):
    text = """
        import functools
        from drmaapool import Pool

        class Model:
            scale, uses = 1, 0

            def offset(self):
                return OFFSET

        def look(*_):
            return Model.scale, Model().offset()

        def count(_):
            Model.uses += 1
            return Model.uses

        with Pool(1, backend="local") as pool:
            OFFSET = 0
            first, second = pool.put(Model()), pool.put(Model())
            for Model.scale, OFFSET in [(2, 20), (3, 30), (2, 20), (3, 30)]:
                now = Model.scale, OFFSET
                assert pool.map(look, [first]) == [now]
                assert pool.map(functools.partial(look, second), [0]) == [now]
                assert pool.apply(look) == now
            # What a function's calls set stays, whatever runs in between.
            counts = [(pool.apply(count, [0]), pool.apply(look))[0] for _ in range(3)]
            assert counts == [1, 2, 3]
            # An attribute that no pickle holds is the same for all.
            for value in 1, 2:
                pool.apply(lambda value: setattr(Model, "new", value), [value])
                assert pool.apply(lambda: Model.new) == value
    """
    run_script(here, text)


def test_a_result_leaves_the_drivers_local_class_as_it_is(pool, tmp_path):
    class Result:
        def scaled(self):
            return scale

    method = Result.scaled
    for scale in 1, 2:
        assert pool.apply(Result).scaled() == scale
    assert Result.scaled is method
    for _ in "stored", "loaded":
        pool.map(lambda _: Result(), [0], checkpoint=tmp_path / "results")
    assert Result.scaled is method


def test_a_class_inherits_again_what_it_no_longer_overrides(pool):
    class Base:
        scale = 1

    class Model(Base):
        pass

    def look(_):
        return Model.scale

    for Model.scale in 2, 1, 2, 1, 3:
        assert pool.map(look, range(8)) == [Model.scale] * 8
    del Model.scale
    assert pool.map(lambda model: model.scale, [Model()] * 8) == [1] * 8


def test_a_subclass_is_made_only_once_in_each_process(here):
    text = """
        from drmaapool import Pool

        class Base:
            registry, scale = {}, 1

            def __init_subclass__(cls):
                Base.registry[cls.__name__] = cls

        class Models:
            class Double(Base):
                scale = 2

        def look(_):
            return Base.registry["Double"].scale

        with Pool(1, backend="local") as pool:
            assert pool.map(look, [Models.Double()]) == [2]
            pool.apply(Models.Double)
            assert look(0) == 2
    """
    run_script(here, text)


def test_a_result_does_not_get_another_class_of_its_name(here):
    text = """
        from collections import namedtuple
        from drmaapool import Pool

        Point = namedtuple("Point", "x y")
        old = Point(x=1, y=2)
        Point = namedtuple("Point", "y x")

        with Pool(1, backend="local") as pool:
            points = pool.map(lambda point: point, [old, Point(x=1, y=2)])
            assert [point.x for point in points] == [1, 1]
    """
    run_script(here, text)


def test_a_class_keeps_an_attribute_that_equals_one_of_a_base(pool):
    class Base:
        enabled = False

    class First(Base):
        pass

    class Second:
        enabled = True

    class Model(First, Second):
        enabled = True

    assert pool.apply(lambda: Model.enabled)


def test_a_class_keeps_what_the_initializer_changed_and_no_more(here):
    text = """
        import enum, types
        from drmaapool import Pool

        class Model:
            scale, loaded, tables, settings = 1, types.SimpleNamespace(size=1), {}, {}

            class Mode(enum.Enum):
                FAST = 1

            class Limits:
                most = 1

            @classmethod
            def load(cls):
                global OFFSET
                cls.scale = cls.loaded.size = cls.tables["a"] = cls.Limits.most = cls.added = 7
                OFFSET = 7

            def size(self):
                super().__init__()  # With a closure, the method's pickle holds its globals.
                return OFFSET + helper()

            def __reduce__(self):
                return getattr, (Model, "added", 0)

        def look(added):
            changed = {added, Model.scale, Model.loaded.size, Model.tables["a"], Model.Limits.most}
            return changed, Model.settings["size"], Model().size()

        OFFSET, helper = 0, lambda: 0
        with Pool(1, Model.load, backend="local") as pool:
            for size in 2, 3, 2, 2, 2:
                Model.settings["size"], helper = size, lambda size=size: size
                assert pool.map(look, [Model()]) == [({7}, size, 7 + size)]
    """
    run_script(here, text)


@pytest.mark.compat
def test_an_initializer_changes_the_global_objects_that_it_is_given(here):
    text = """
        import threading
        from drmaapool import Pool

        class Model:
            weight = None

            def load(self, state, settings):
                self.weight, self.lock = settings["weight"], threading.Lock()
                state["ready"] = True

        model, state, settings = Model(), {}, {"weight": 2}

        def look(_):
            return model.weight, state, settings["weight"]

        with Pool(1, model.load, (state, settings), backend="local") as pool:
            assert pool.map(look, [0]) == [(2, {"ready": True}, 2)]
            settings = {"weight": 3}  # The initializer only read this one.
            assert pool.map(look, [0]) == [(2, {"ready": True}, 3)]
    """
    run_script(here, text)
