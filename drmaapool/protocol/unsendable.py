"""Objects that cannot go to another process: which variable holds one, and what to do instead."""

from __future__ import annotations

import contextlib
import functools
import gc
import pickle
import reprlib
import sys
import types
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

CHECKED = ("Connection", "Token", "BufferWrapper", "DisableOnWriteError", "CDLL", "PyDLL", "Future")
"""The names of the classes that `check` may refuse."""

# The search for a variable gives up after so many objects.
_MOST_OBJECTS = 200_000
_MOST_STEPS_SHOWN = 8
# A single call travels as its function's number, its arguments and its keywords.
_CALL_FORMS = ([int, tuple, dict], [int, list, dict])

_RETURN_VALUES = "Return values, and combine them in the driver."
_MAKE_IT_THERE = "Make it in the function, or once for each worker in the pool's `initializer`."
_DRAW_IN_DRIVER = (
    "A worker cannot draw the driver's bar. Pass `progress=True` to the map, or update the bar in "
    "a loop over `imap`."
)
# By the start of a class's full name. The first that fits is used.
_ADVICE = {
    ("tqdm.",): _DRAW_IN_DRIVER,
    ("multiprocessing.managers.",): (
        f"A Manager serves only its own machine, and workers run on others. {_RETURN_VALUES} "
        "`imap_unordered` and callbacks give each as it comes."
    ),
    ("multiprocessing.synchronize.", "_thread.lock", "_thread.RLock", "threading.Condition"): (
        "Workers cannot share a lock. Make one in the pool's `initializer` for a worker's own "
        "threads. To take turns at a file, use a file lock, or let the driver write."
    ),
    ("multiprocessing.", "queue.", "_queue."): f"Workers share no memory or pipe. {_RETURN_VALUES}",
    ("_io.", "gzip.", "tempfile.", "_csv.", "h5py."): (
        "Pass the file's path and open it in the function, or let the driver write the results."
    ),
    ("concurrent.futures._base.Future",): (
        "A future arrives as its value only from the arguments of `Executor.submit`. Pass it "
        "there, or use its `result()`."
    ),
    ("builtins.generator",): "Make a list of it.",
}


def check(value: Any) -> None:
    """Refuse what pickle would take, but would be broken or do harm in another process."""
    kind = _full_name(type(value))
    if kind == "multiprocessing.connection.Connection":
        raise TypeError("cannot pickle an end of a multiprocessing.Pipe")
    if kind == "multiprocessing.heap.BufferWrapper":
        raise TypeError("cannot pickle multiprocessing's shared memory")
    if kind == "multiprocessing.managers.Token" and isinstance(value.address, str):
        raise TypeError(f"cannot pickle a multiprocessing Manager's {value.typeid}")
    if kind in ("ctypes.CDLL", "ctypes.PyDLL"):
        raise TypeError("cannot pickle a library that ctypes has loaded")
    if kind == "tqdm.utils.DisableOnWriteError":
        raise TypeError("cannot pickle a tqdm bar")
    if kind in ("concurrent.futures._base.Future", "drmaapool.pool.executor.Future"):
        raise TypeError("cannot pickle a future")


def warn_if_shared(array: Any) -> None:
    """A forked worker writes through such a global array to the driver. Ours have a copy."""
    base = array
    while (inner := getattr(base, "base", getattr(base, "obj", None))) is not None:
        base = inner
    writes_through = array.flags.writeable and getattr(array, "mode", None) != "c"
    if writes_through and (type(base).__name__ == "mmap" or hasattr(base, "_wrapper")):
        _warn(
            f"The array{_global_name(array)} is in shared memory or a mapped file, but each worker "
            f"gets a copy, and the driver will not see what it writes there. {_RETURN_VALUES} If "
            "workers only read it, set its `flags.writeable` to False."
        )


def bar_class(value: object) -> type | None:
    """tqdm's base class, if the value is a bar with a stream to draw on."""
    base = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return base if base and issubclass(type(value), base) and "fp" in vars(value) else None


def warn_of_bar(bar: object) -> None:
    _warn(f"Workers get a hidden copy of the tqdm bar{_global_name(bar)}. {_DRAW_IN_DRIVER}")


def _global_name(value: object) -> str:
    script = vars(sys.modules["__main__"]).copy()
    return next((f" `{name}`" for name, each in script.items() if each is value), "")


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=1)


def manager_note(error: BaseException) -> str:
    """For the traceback of a call that a Manager on the network has turned away."""
    if _full_name(type(error)) != "multiprocessing.context.AuthenticationError":
        return ""
    return (
        "A worker does not inherit the key of a multiprocessing Manager. Set "
        "`multiprocessing.current_process().authkey` in the pool's `initializer`.\n"
    )


def explain_function(error: BaseException, function: object, pickler: type[Any]) -> None:
    """Add to the error's message where in a function it arose."""
    name = getattr(getattr(function, "func", function), "__name__", "function")
    text = _explanation(function, name, pickler)
    if text and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0].rstrip('.')}. {text}",)
    else:
        _add_note(error, text)


def explain_item(error: BaseException, items: Any, pickler: type[Any]) -> None:
    """Add a note on a batch of one item. The message stays what multiprocessing would give."""
    item = items[0]
    is_call = type(item) is tuple and [*map(type, item)] in _CALL_FORMS
    roots = {"args": item[1], "kwargs": item[2]} if is_call else {"item": item}
    for name, root in roots.items():
        _add_note(error, _explanation(root, name, pickler))


def explain_result(error: BaseException, result: object, pickler: type[Any]) -> None:
    _add_note(error, _explanation(result, "result", pickler, advise=False))


def explain_value(error: BaseException, value: object, pickler: type[Any]) -> None:
    _add_note(error, _explanation(value, "value", pickler))


def _add_note(error: BaseException, text: str) -> None:
    notes = vars(error).get("__notes__", [])
    if text and text not in notes:
        # From Python 3.14 on, pickle notes the way too, but through our own wrappers.
        others = (note for note in notes if not str(note).startswith("when serializing "))
        vars(error)["__notes__"] = [*others, text]
        if sys.version_info < (3, 11):  # Its tracebacks show no notes.
            BaseException.__setattr__(error, "__cause__", pickle.PicklingError(text))


def _explanation(root: object, name: str, pickler: type[Any], *, advise: bool = True) -> str:
    """Empty if ``root`` can be pickled, or if the object at fault cannot be found."""
    # The search runs the user's code, and must not put an error of its own in the first's place.
    with contextlib.suppress(Exception):
        met = _met_before_failure(root, pickler)
        if not (path := met and _path(root, name, met)):
            return ""
        # The user knows a queue or a bar, and not the lock inside it.
        known = (
            (at, advice) for at, (_, value) in enumerate(path) if (advice := _advice(type(value)))
        )
        end, advice = next(known, (len(path) - 1, _MAKE_IT_THERE))
        kind = _full_name(type(path[end][1])).removeprefix("builtins.")
        return f"{_spell(path[: end + 1])} is of type {kind}. {advice if advise else ''}".rstrip()
    return ""


def _met_before_failure(root: object, pickler: type[Any]) -> list[object]:
    """Pickle again. If that fails, return the last objects met that are not plain data."""
    met: deque[object] = deque(maxlen=16)

    class RecordingPickler(pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            met.append(obj)
            return super().reducer_override(obj)

    try:
        RecordingPickler(types.SimpleNamespace(write=id), protocol=5).dump(root)
    except Exception as error:
        # The last object of a pickle that is too deep is not at fault.
        return [] if RecursionError in (type(error), type(error.__cause__)) else list(met)
    return []


def _path(root: object, name: str, met: list[object]) -> list[tuple[str, object]]:
    """The shortest way to the last of ``met`` that ``root`` holds; others were made for pickle."""
    came_from: dict[int, tuple[str, object, object]] = {id(root): (name, root, None)}
    waiting = deque([root])
    while waiting and id(met[-1]) not in came_from and len(came_from) < _MOST_OBJECTS:
        holder = waiting.popleft()
        for step, value in _parts(holder):
            if type(value) not in (str, bytes, int, float) and id(value) not in came_from:
                came_from[id(value)] = step, value, holder
                waiting.append(value)
                if len(came_from) >= _MOST_OBJECTS:
                    break
    last = next((each for each in reversed(met) if id(each) in came_from), None)
    if last is not met[-1] and isinstance(last, type | types.FunctionType):
        return []
    path = []
    while last is not None:
        step, value, last = came_from[id(last)]
        path.append((step, value))
    return path[::-1]


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """What travels with a value. Each step is ``.name``, ``[key]``, a variable, or empty."""
    kind = type(value)
    if issubclass(kind, types.ModuleType) or (
        issubclass(kind, type | types.FunctionType) and travels_by_name(value)
    ):
        return
    if kind is types.FunctionType:
        code, used = value.__code__, names_used(value.__code__)
        yield from ((name, each) for name, each in value.__globals__.copy().items() if name in used)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            yield from ((name, each) for each in gc.get_referents(cell))
        parameters = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(parameters, reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
    elif kind is types.MethodType:
        yield from (("self", value.__self__), ("", value.__func__))
    elif kind is functools.partial:
        yield from (("", value.func), ("args", value.args), *value.keywords.items())
    elif _full_name(kind) == "drmaapool.protocol.snapshots.FutureValue":
        yield "future.result()", getattr(value, "copy", None)
    elif issubclass(kind, dict):
        yield from ((f"[{reprlib.repr(key)}]", each) for key, each in dict.items(value))
    elif issubclass(kind, list | tuple):
        yield from ((f"[{at}]", each) for at, each in enumerate(value))
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f".{name}", each) for name, each in list(attributes.items()))
    if issubclass(kind, type):
        yield from ((base.__name__, base) for base in value.__bases__)
    elif kind is not types.FunctionType:
        for name, slot in vars(kind).items():
            if type(slot) is types.MemberDescriptorType and hasattr(value, name):
                yield f".{name}", getattr(value, name)
        yield kind.__name__, kind
        yield from (("", each) for each in gc.get_referents(value))


def travels_by_name(value: Any) -> bool:
    return value.__module__ != "__main__" and "<" not in value.__qualname__


def names_used(code: types.CodeType) -> set[str]:
    inner = (names_used(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _spell(path: list[tuple[str, object]]) -> str:
    """As "`model.lock`, which `predict` uses,"."""
    steps: list[str] = []
    user = ""
    for at, (step, _) in enumerate(path):
        if step[:1] not in ("", ".", "["):
            holder = path[at - 1][1] if at else None
            function = getattr(holder, "func", holder) if callable(holder) else None
            user, steps = getattr(function, "__qualname__", user), []
        steps.append(step)
    if len(steps) > _MOST_STEPS_SHOWN:
        steps[_MOST_STEPS_SHOWN - 1 : -1] = ["..."]
    return f"`{''.join(steps)}`" + (f", which `{user.rpartition('>.')[2]}` uses," if user else "")


def _advice(kind: type) -> str:
    names = [_full_name(base) for base in kind.__mro__]
    fitting = (text for starts, text in _ADVICE.items() if any(n.startswith(starts) for n in names))
    return next(fitting, "")


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
