"""The content of NumPy's and pandas' values, whatever their layout in memory."""

from __future__ import annotations

import sys
from typing import Any


def array_content(value: Any) -> tuple[object, ...] | None:
    """Plain values that represent an array or a table; ``None`` for anything else."""
    # A library that is not loaded has no instances, so neither is imported here.
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _numpy_content(value, numpy)
    return _pandas_content(value, pandas, numpy) if pandas else None


def _numpy_content(value: Any, numpy: Any) -> tuple[object, ...]:
    array = numpy.asarray(value)
    if type(value) is not numpy.ndarray and not isinstance(value, numpy.generic | numpy.memmap):
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            return "masked", numpy.ma.filled(value), numpy.ma.getmaskarray(value)
        # A subclass may keep its meaning, such as a unit, in attributes.
        return "subarray", type(value), array, getattr(value, "__dict__", None)
    dtype = array.dtype
    if dtype.names:  # The padding between fields holds whatever was in memory.
        return "records", array.shape, [(name, array[name]) for name in dtype.names]
    if dtype.hasobject or dtype.kind == "T":
        return "objects", array.shape, array.ravel().tolist()
    if dtype.char in "gG":  # So does the padding of a long double.
        return "long", array.shape, [str(number) for number in array.ravel()]
    flat = numpy.ascontiguousarray(array, dtype.newbyteorder("<")).reshape(-1)
    return "array", flat.dtype.str, array.shape, memoryview(flat.view("u1"))


def _pandas_content(value: Any, pandas: Any, numpy: Any) -> tuple[object, ...] | None:
    if isinstance(value, pandas.DataFrame):
        columns = [_column(column, numpy) for _, column in value.items()]
        return "frame", value.columns, value.index, columns, value.attrs
    if isinstance(value, pandas.Series):
        return "series", value.name, value.index, _column(value, numpy), value.attrs
    if isinstance(value, pandas.Index):
        levels = [_column(value.get_level_values(n), numpy) for n in range(value.nlevels)]
        return "index", list(value.names), levels
    if isinstance(value, pandas.Categorical):
        return "categorical", value.categories, value.codes, bool(value.ordered)
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return "extension", str(value.dtype), list(value)
    return None


def _column(column: Any, numpy: Any) -> object:
    return column.to_numpy() if isinstance(column.dtype, numpy.dtype) else column.array
