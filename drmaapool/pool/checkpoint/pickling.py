"""Results as bytes that a later run can read."""

from __future__ import annotations

import io
import pickle
import sys
from types import FunctionType
from typing import Any

from drmaapool.needs import has_its_name

_PROTOCOL = 5
# Bytecode from another Python version can crash the interpreter, so what holds any is marked.
_HOLDS_CODE = b"C"
_THIS_PYTHON = _HOLDS_CODE + bytes(sys.version_info[:2])


def dumps(value: object) -> bytes:
    """Pickle a result. What has a name is stored by it, to come back as the later run's own."""
    try:
        return pickle.dumps(value, _PROTOCOL)
    except Exception:
        return _THIS_PYTHON + _dumps_with_code(value)


def loads(data: bytes) -> Any:
    """Read what `dumps` wrote."""
    if data.startswith(_HOLDS_CODE) and not data.startswith(_THIS_PYTHON):
        raise pickle.UnpicklingError("it holds code compiled by another version of Python")
    return pickle.loads(data.removeprefix(_THIS_PYTHON))


def _dumps_with_code(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: object) -> Any:
            # cloudpickle would copy the script's classes too.
            if isinstance(obj, type | FunctionType) and has_its_name(obj):
                return NotImplemented
            return super().reducer_override(obj)

    buffer = io.BytesIO()
    Pickler(buffer, _PROTOCOL).dump(value)
    return buffer.getvalue()
