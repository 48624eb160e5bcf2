import functools
import importlib
import runpy
import sys

import pytest

from drmaapool.checkpoint.fingerprint import differences, fingerprint, fingerprints
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import output_of, run

pytestmark = pytest.mark.compat

SCRIPT = """\
import contextlib, dataclasses, functools, logging, re, threading
import survey_tools
from drmaapool.needs import resources

SCALE = 2
UNUSED = 1
PATTERN = re.compile("a+")
lock, log = threading.Lock(), logging.getLogger("analysis")

@functools.lru_cache
def helper(x):
    return helper(x - 1) if x else SCALE

@contextlib.contextmanager
def guard():
    yield "guarded"

@dataclasses.dataclass
class Model:
    weight: float = 0.5
    LIMIT = 10

    def predict(self, x, step, power=3):
        import survey_late
        with lock, guard():
            log.debug(PATTERN)
            return [helper(x) * self.weight + step(x) for _ in "ab"], survey_tools.clean(x)

def shifter(by):
    return lambda x: x + by

function = functools.partial(Model(0.25).predict, step=shifter(7))
"""
FILES = {
    "script.py": SCRIPT,
    "survey_tools.py": "def clean(x):\n    return abs(x)\ndef other():\n    return 'other'\n",
    "survey_late.py": "LATE = 'late'\n",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Return a function that edits the user's files, runs them, and returns their callable."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        sys.modules.pop("survey_tools", None)
        importlib.invalidate_caches()
        return runpy.run_path(str(tmp_path / "script.py"), run_name="analysis")["function"]

    yield load
    sys.modules.pop("survey_tools", None)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("* self.weight", "// self.weight", "the code of `Model.predict`"),
        ("power=3", "power=33", "defaults"),
        ("Model(0.25)", "Model(0.125)", "bound arguments"),
        ("shifter(7)", "shifter(77)", "`by`"),
        ("x + by", "x ** by", "<lambda>"),
        ("SCALE = 2", "SCALE = 22", "`SCALE`"),
        ('"a+"', '"ab+"', "`PATTERN`"),
        ("x - 1", "x - 11", "the code of `helper`"),
        ('"guarded"', '"open"', "the code of `guard`"),
        ("LIMIT = 10", "LIMIT = 100", "the class `Model`"),
        ("abs(x)", "round(x)", "the code of `clean`"),
        ("'late'", "'later'", "the module `survey_late`"),
    ],
)
def test_a_change_is_noticed_and_named(load, old, new, named):
    before = fingerprint(load())
    (change,) = differences(before, fingerprint(load(old, new)))
    assert named in change


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("SCALE = 2", "# A comment.\n\n\nSCALE = 2"),
        ("def helper(x):", 'def helper(x: int) -> int:\n    """Help."""'),
        ("helper(x - 1) if x else SCALE", "(\n helper(x - 1)\n if x\n else SCALE)"),
        ("    def predict", "    @resources(cpus=4)\n    def predict"),
        ("@functools.lru_cache", "@resources(cpus=4)\n@functools.lru_cache"),
        ("function = ", "function = resources(gpus=1)(lambda: 0) and "),
        ("step=shifter(7))", "step=shifter(7))\nfunction = resources(gpus=1)(function)"),
        ("UNUSED = 1", "UNUSED = 11"),
        ("'other'", "'another'"),
        ("LATE = ", "# A comment.\nLATE = "),
    ],
)
def test_what_cannot_change_a_result_is_no_change(load, old, new):
    before = fingerprints(load())
    assert list(map(differences, before, fingerprints(load(old, new)))) == [[], []]


def test_the_code_that_runs_counts_and_not_a_file_edited_since(load):
    running = load()
    edited = fingerprint(load("* self.weight", "// self.weight"))
    assert differences(edited, fingerprint(running)) == ["the code of `Model.predict`"]


def test_code_without_source_is_compared_too():
    def compiled(source):
        namespace = {}
        exec(source, namespace)
        return fingerprint(namespace["f"])

    before = compiled("def f(x):\n return x + 1")
    assert not differences(before, compiled("\ndef f(x):\n 'Add.'\n return x + 1  # One."))
    assert differences(before, compiled("def f(x):\n return x + 2"))


def test_library_callables():
    import json
    import math

    import numpy as np

    callables = [math.sin, math.cos, json.dumps, np.mean, np.sum, int, str.upper, "a".join]
    callables += ["b".join, functools.partial(pow, 2), functools.partial(pow, 3), np.load]
    for one in callables:
        same = [f for f in callables if not differences(fingerprint(one), fingerprint(f))]
        assert same == [one]


def test_a_result_coming_back_from_a_worker_changes_nothing(tmp_path):
    # cloudpickle then replaces the methods of the script's class by copies, helpers and all.
    script = tmp_path / "script.py"
    script.write_text("""
import cloudpickle, dataclasses, enum, typing
from drmaapool.checkpoint.fingerprint import differences, fingerprint

def helper():
    return 1

@dataclasses.dataclass
class Result:
    value: int = 0
    def more(self):
        return helper()

class Pair(typing.NamedTuple):
    left: int = 0

class Colour(enum.Enum):
    RED = 1

def work(item):
    return Result(helper()), Pair(), Colour.RED

before = fingerprint(work)
cloudpickle.loads(cloudpickle.dumps(work(0)))
print(differences(before, fingerprint(work)))
""")
    assert output_of(script) == "[]"


@pytest.mark.parametrize("template", ["def f(): return {}", "N = {}\ndef f(): return N"])
def test_functions_of_one_name_are_told_apart(template):
    def named_f(source):
        namespace = {}
        exec(template.format(source), namespace)
        return namespace["f"]

    one, two = named_f(1), named_f(2)
    pairs = [(one, one), (one, two), (two, one), (two, two), (one, two, one), (one, two, two)]
    prints = [fingerprint(functools.partial(print, *pair)) for pair in pairs]
    assert [sum(not differences(a, b) for b in prints) for a in prints] == [1] * len(pairs)


def test_the_state_of_the_global_generators_is_no_change():
    from random import random

    from numpy.random import normal

    def draw():
        return random() + normal()

    before = fingerprint(draw)
    draw()
    assert differences(before, fingerprint(draw)) == []


DATACLASS = "@dataclasses.dataclass\nclass C:\n  v: int = 0\n"
DESCRIPTOR = "class P:\n  def __get__(s, o, t): return NUMBER\n  def __set__(s, o, v): pass\n"


@pytest.mark.parametrize(
    "text",
    [
        DATACLASS + "C.v = NUMBER\nf = lambda x: C.v",
        DATACLASS + "C.DEFAULT = C(NUMBER)\nf = lambda x: C.DEFAULT.v",
        DESCRIPTOR + "class C: v = P()\nf = lambda x: C().v",
        "class M(type):\n  def v(c): return NUMBER\nclass C(metaclass=M): pass\n"
        "f = lambda x: C.v()",
        "class C: v = staticmethod([0, statistics.mean, statistics.median][NUMBER])\n"
        "f = lambda x: C.v([1, 2, 9])",
        "E = enum.Enum('E', [('A', 1), ('B', 2)][:: 3 - 2 * NUMBER])\nf = lambda x: [*E][0].value",
        "def f(x):\n  import survey_outer\n  return survey_outer.value()",
        "import survey_inner\nf = functools.partial(lambda m, x: m.value(), survey_inner)",
        "import survey_inner\nf = lambda x: getattr(survey_inner, 'val' + 'ue')()",
    ],
)
def test_what_the_first_release_overlooked_is_a_change(tmp_path, monkeypatch, text):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def computed(number):
        (tmp_path / "survey_outer.py").write_text("from survey_inner import value")
        (tmp_path / "survey_inner.py").write_text(f"def value(): return {number}")
        script = f"import dataclasses, enum, functools, statistics\n{text}"
        (tmp_path / "script.py").write_text(script.replace("NUMBER", str(number)))
        importlib.invalidate_caches()
        try:
            function = runpy.run_path(str(tmp_path / "script.py"), run_name="analysis")["f"]
            return run(tmp_path / "stored", [0], function)[1]
        finally:
            for name in "survey_outer", "survey_inner":
                sys.modules.pop(name, None)

    assert (computed(1), computed(1)) == ([0], [])
    with pytest.raises(ConfigError, match="What changed"):
        computed(2)
