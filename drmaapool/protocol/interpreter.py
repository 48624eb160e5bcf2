"""The settings of the driver's interpreter and libraries, which a forked worker would inherit.

They are read once, in the thread that opens the pool. A runner takes them on before its initializer
runs, and a library's only if it imports that library.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from drmaapool.protocol import warning_filters
from drmaapool.protocol.packing import describe, dumps

_LOCALE_PARTS = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")
_FILE_BACKENDS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


class _Accessor(NamedTuple):
    """How to get a value from a module, and how to put it into the same module elsewhere."""

    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def _accessors(module: str, getter: str, setter: str, *, keywords: bool = False) -> _Accessor:
    def write(loaded: Any, value: Any) -> None:
        if keywords:
            getattr(loaded, setter)(**value)
        else:
            getattr(loaded, setter)(value)

    return _Accessor(module, lambda loaded: getattr(loaded, getter, lambda: None)(), write)


def _attribute(module: str, name: str) -> _Accessor:
    return _Accessor(
        module,
        lambda loaded: [getattr(loaded, name)],
        lambda loaded, value: setattr(loaded, name, *value),
    )


def _read_locale(locale: Any) -> dict[str, str]:
    # These stay "C" unless the script has called `setlocale`.
    names = {part: locale.setlocale(getattr(locale, part)) for part in _LOCALE_PARTS}
    return {part: name for part, name in names.items() if name != "C"}


def _write_locale(locale: Any, names: Mapping[str, str]) -> None:
    for part, name in names.items():
        locale.setlocale(getattr(locale, part), name)


def _read_levels(logging: Any) -> tuple[int, list[tuple[str, int, str]]]:
    """The level of `logging.disable`, and each logger's name, level and the module of its class."""
    manager = logging.root.manager
    loggers = [each for each in manager.loggerDict.copy().values() if getattr(each, "level", 0)]
    return manager.disable, [(each.name, each.level, type(each).__module__) for each in loggers]


def _write_levels(logging: Any, value: tuple[int, list[tuple[str, int, str]]]) -> None:
    def set_level(name: str, level: int, origin: str) -> None:
        # A library with a logger of its own class, such as Astropy, must be the one to make it.
        exists = isinstance(logging.root.manager.loggerDict.get(name), logging.Logger)
        if exists or origin in ("logging", "__main__"):
            logging.getLogger(name).setLevel(level)

    logging.disable(value[0])
    for name, level, origin in value[1]:
        step = functools.partial(set_level, name, level, origin)
        step()
        # Again after the library is imported, since it may set a level then.
        for module in {name.partition(".")[0], origin} - sys.modules.keys():
            _later.steps.setdefault(module, []).append(step)


def _read_reducers(copyreg: Any) -> dict[type, Any]:
    table = copyreg.dispatch_table.copy()
    return {kind: f for kind, f in table.items() if getattr(f, "__module__", "") == "__main__"}


def _flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if type(value) is dict:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _read_pandas(pandas: Any) -> dict[str, Any]:
    return dict(_flattened(pandas.options.d))  # `get_option` would warn of each deprecated one.


def _write_pandas(pandas: Any, options: Mapping[str, Any]) -> None:
    for name, own in _read_pandas(pandas).items():
        if options.get(name, own) != own:
            pandas.set_option(name, options[name])


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    # As plain dicts, or asking for the backend would choose one.
    usual = dict(dict.items(matplotlib.rcParamsDefault))
    changed = {k: v for k, v in dict.items(matplotlib.rcParams) if v != usual.get(k)}
    if str(changed.get("backend")).lower() not in _FILE_BACKENDS:  # A worker has no screen.
        changed.pop("backend", None)
    changed.pop("interactive", None)
    return changed


_SETTINGS = {
    "the limit on an integer's digits": _accessors(
        "sys", "get_int_max_str_digits", "set_int_max_str_digits"
    ),
    "the levels of loggers": _Accessor("logging", _read_levels, _write_levels),
    "the locale": _Accessor("locale", _read_locale, _write_locale),
    "the decimal context": _accessors("decimal", "getcontext", "setcontext"),
    "the default timeout of sockets": _accessors(
        "socket", "getdefaulttimeout", "setdefaulttimeout"
    ),
    "csv's limit on a field's size": _accessors("csv", "field_size_limit", "field_size_limit"),
    "the script's copyreg functions": _Accessor(
        "copyreg", _read_reducers, lambda copyreg, table: copyreg.dispatch_table.update(table)
    ),
    "NumPy's error callback": _accessors("numpy", "geterrcall", "seterrcall"),
    "NumPy's error handling": _accessors("numpy", "geterr", "seterr", keywords=True),
    "NumPy's print options": _accessors(
        "numpy", "get_printoptions", "set_printoptions", keywords=True
    ),
    "SciPy's error handling": _accessors("scipy.special", "geterr", "seterr", keywords=True),
    "pandas' options": _Accessor("pandas", _read_pandas, _write_pandas),
    "Matplotlib's rcParams": _Accessor(
        "matplotlib", _read_matplotlib, lambda matplotlib, rc: matplotlib.rcParams.update(rc)
    ),
    "scikit-learn's settings": _accessors("sklearn", "get_config", "set_config", keywords=True),
    "Pillow's limit on pixels": _attribute("PIL.Image", "MAX_IMAGE_PIXELS"),
    "Pillow's reading of truncated images": _attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
}


def capture() -> bytes:
    """The state of this thread and process, for `take_on`."""
    values = {}
    for name, setting in _SETTINGS.items():
        if (module := sys.modules.get(setting.module)) is not None:
            try:
                if (value := setting.read(module)) not in (None, {}):
                    values[name] = dumps(value)
            except Exception as error:
                _warn(name, error)
    try:
        return dumps((warning_filters.capture(), values))
    except Exception as error:
        _warn("the warnings filters", error)
        return dumps((None, values))


@functools.cache
def take_on(state: bytes) -> None:
    """In a runner, set what `capture` gave. Only the first call for a state does anything."""
    filters, values = pickle.loads(state)
    for name, value in values.items():
        module, write = _SETTINGS[name].module, functools.partial(_write, name, value)
        if module in sys.modules:
            write()
        elif module == "locale":  # Compiled code follows the locale without this module.
            importlib.import_module(module)
            write()
        else:
            _later.steps.setdefault(module, []).append(write)
    sys.meta_path.insert(0, _later)
    if filters is not None:
        warning_filters.take_on(*filters)


def _write(name: str, value: bytes) -> None:
    setting = _SETTINGS[name]
    try:
        with warnings.catch_warnings():  # The driver has shown those of deprecated options.
            warnings.simplefilter("ignore")
            setting.write(sys.modules[setting.module], pickle.loads(value))
    except Exception as error:
        _warn(name, error)


def _warn(name: str, error: Exception) -> None:
    logging.getLogger("drmaapool").warning(
        f"Workers cannot take on {name} from the driver ({describe(error)}). "
        "Set that in the pool's `initializer`."
    )


class _AfterImport:
    """An import hook that finds nothing itself, and runs steps once their module is imported."""

    def __init__(self) -> None:
        self.steps: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if (steps := self.steps.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.steps[name] = steps  # The caller may only be asking whether the module exists.
        if spec is not None and spec.loader is not None:
            spec.loader = _AfterImportLoader(spec.loader, steps)  # type: ignore[assignment]
        return spec


_later = _AfterImport()


class _AfterImportLoader:
    def __init__(self, loader: Any, steps: list[Callable[[], None]]) -> None:
        self._loader = loader
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        while self._steps:
            self._steps.pop(0)()
