"""A call sees the settings that a forked worker would have inherited from the script."""

import warnings

import pytest

import drmaapool
from tests.scripts import run_script, write_script

# Each call's outcome must be that under multiprocessing, and not that of an untouched interpreter.
COMPARE = """
import multiprocessing, drmaapool

def outcome(call):
    try:
        return repr(call())
    except Exception as error:
        return type(error).__name__

def by_name(name):
    return outcome(CALLS[name])

untouched = multiprocessing.get_context("fork").Pool(1)
change_settings()
with untouched, multiprocessing.get_context("fork").Pool(1) as forked:
    before, expected = untouched.map(by_name, CALLS), forked.map(by_name, CALLS)
with drmaapool.Pool(1, backend="local") as pool:
    mapped = pool.map(outcome, CALLS.values())
    applied = [pool.apply(outcome, [call]) for call in CALLS.values()]
for name, old, new, *ours in zip(CALLS, before, expected, mapped, applied):
    assert old != new and ours == [new, new], (name, old, new, ours)
"""

STANDARD = """
import csv, decimal, locale, logging, os, socket, sys, warnings
import numpy as np
import noisy

class Mine(UserWarning):
    pass

def level(name):
    return logging.getLogger(name).getEffectiveLevel()

CALLS = {
    "error": lambda: warnings.warn("careful"),
    "the script's category": lambda: (warnings.warn("", Mine), outcome(CALLS["error"])),
    "a module's category": lambda: warnings.warn("", noisy.Noise),
    "seterr": lambda: np.ones(1) / 0,
    "print options": lambda: str(np.array([1 / 3])),
    "decimal": lambda: decimal.Decimal(2) / 3,
    "digits": lambda: len(str(10**5000)),
    "csv": lambda: len(next(csv.reader(["x" * 200_000]))[0]),
    "sockets": lambda: socket.getdefaulttimeout(),
    "locale": lambda: locale.setlocale(locale.LC_TIME),
    "logger": lambda: level("some.library"),
    "disable": lambda: logging.getLogger().isEnabledFor(logging.WARNING),
    "variable": lambda: os.environ.get("FROM_THE_SCRIPT"),
    "umask": lambda: os.umask(0o027),
    "recursion": lambda: sys.getrecursionlimit(),
}

def change_settings():
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", Mine)
    warnings.filterwarnings("ignore", ".*fork")
    np.seterr(divide="raise")
    np.set_printoptions(precision=2)
    decimal.setcontext(decimal.Context(prec=5, rounding=decimal.ROUND_DOWN))
    sys.set_int_max_str_digits(0)
    csv.field_size_limit(10**6)
    socket.setdefaulttimeout(77)
    locale.setlocale(locale.LC_TIME, "C.UTF-8")
    logging.getLogger("some").setLevel(logging.DEBUG)
    logging.disable(logging.WARNING)
    os.environ["FROM_THE_SCRIPT"] = "yes"
    os.umask(0o027)
    sys.setrecursionlimit(5000)
"""

# Importing it must neither fail under "error", nor undo that filter.
NOISY = """
    import warnings

    class Noise(UserWarning):
        pass

    warnings.warn("this module is old")
    warnings.simplefilter("ignore", Noise)
"""

LIBRARIES = """
import matplotlib, pandas as pd, scipy.special, sklearn
from PIL import Image

CALLS = {
    "pandas": lambda: str(pd.Series([1 / 3])),
    "backend": lambda: matplotlib.get_backend(),
    "rcParams": lambda: matplotlib.rcParams["figure.dpi"],
    "scipy": lambda: scipy.special.gammaln(0),
    "sklearn": lambda: sklearn.get_config()["assume_finite"],
    "pillow": lambda: Image.MAX_IMAGE_PIXELS,
}

def change_settings():
    pd.options.display.float_format = lambda x: f"{x:.1f}"
    matplotlib.use("svg")
    matplotlib.rcParams["figure.dpi"] = 33
    scipy.special.seterr(all="raise")
    sklearn.set_config(assume_finite=True)
    Image.MAX_IMAGE_PIXELS = None
"""


@pytest.mark.compat
def test_settings_of_the_interpreter_and_numpy(here):
    write_script(here, NOISY, "noisy.py")
    run_script(here, STANDARD + COMPARE)


def test_settings_of_libraries(here):
    for name in ("matplotlib", "sklearn", "PIL"):
        pytest.importorskip(name)
    run_script(here, LIBRARIES + COMPARE)


@pytest.mark.compat
def test_a_submodule_that_only_inner_code_names_is_imported(here):
    script = """
        import drmaapool, xml.dom.minidom

        def tags(texts):
            return list(xml.dom.minidom.parseString(t).firstChild.tagName for t in texts)

        def make():
            import email.mime.text

            return lambda ts: list(map(lambda t: email.mime.text.MIMEText(t).get_payload(), ts))

        with drmaapool.Pool(1, backend="local") as pool:
            assert pool.map(tags, [["<a/>", "<b/>"]]) == [["a", "b"]]
            assert pool.apply(make(), (["c"],)) == ["c"]
    """
    run_script(here, script)


@pytest.mark.compat
def test_a_library_makes_its_own_logger_and_the_scripts_level_holds(here):
    library = """
        import logging

        class Own(logging.Logger):
            def prepare(self):
                self.setLevel(logging.INFO)

        logging.setLoggerClass(Own)
        log = logging.getLogger("library")
        logging.setLoggerClass(logging.Logger)
        log.prepare()
        logging.getLogger("library.plain").setLevel(logging.INFO)
    """
    script = """
        import logging, drmaapool
        from library import log

        def levels():
            return type(log).__name__, log.level, logging.getLogger("library.plain").level

        log.setLevel(logging.ERROR)
        logging.getLogger("library.plain").setLevel(logging.DEBUG)
        with drmaapool.Pool(1, backend="local") as pool:
            print(*pool.apply(levels))
    """
    write_script(here, library, "library.py")
    assert run_script(here, script).stdout == "Own 40 10\n"


def test_the_initializer_has_the_last_word_and_unused_libraries_stay_out(here, caplog):
    import threading

    import numpy as np
    import pandas as pd

    def set_up():
        warnings.simplefilter("ignore")

    def loaded():
        import sys

        return {"numpy", "pandas"} & set(sys.modules)

    def divide():
        import numpy

        return numpy.ones(1) / 0

    lock = threading.Lock()
    with warnings.catch_warnings(), np.errstate(divide="raise", call=lambda *_: lock):
        warnings.simplefilter("error", pd.errors.PerformanceWarning)
        warnings.simplefilter("error", UserWarning)
        pool = drmaapool.Pool(1, set_up, backend="local")
    with pool:
        assert pool.apply(warnings.warn, ["careful"]) is None
        assert pool.apply(loaded) == set()
        with pytest.raises(FloatingPointError):
            pool.apply(divide)
    assert "cannot take on NumPy's error callback" in caplog.text


@pytest.mark.compat
def test_cached_properties_and_the_scripts_own_reducers(here):
    script = """
        import copyreg, functools, struct, drmaapool

        class Circle:
            def __init__(self, radius):
                self.radius = radius

            @functools.cached_property
            def area(self):
                return 3 * self.radius**2

        def measure(radius):
            circle = Circle(radius)
            return circle.area, circle

        copyreg.pickle(struct.Struct, lambda packer: (struct.Struct, (packer.format,)))
        with drmaapool.Pool(1, backend="local") as pool:
            for _ in range(2):
                ((area, circle),) = pool.map(measure, [2], checkpoint="stored")
                assert (area, vars(circle), type(circle)) == (12, {"radius": 2, "area": 12}, Circle)
            assert pool.report().done == 1
            assert pool.map(lambda circle: circle.area, [Circle(1)]) == [3]
            assert pool.apply(struct.Struct, ["q"]).size == 8
    """
    run_script(here, script)
