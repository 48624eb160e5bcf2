import copy
import functools
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool.checkpoint.keys import Keys
from drmaapool.errors import ConfigError
from tests.checkpoint.mapping import output_of
from tests.checkpoint.version_1 import ITEMS, Plain


def key(item):
    return Keys(None).next(item)


class Node:
    def __init__(self, name):
        self.name = name
        self.neighbours = []

    @functools.cached_property
    def label(self):
        return self.name.upper()


def clique(*names):
    nodes = [Node(name) for name in names]
    for node in nodes:
        node.neighbours = list(nodes)
    return nodes[0]


def distinct_items():
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]})
    return [
        *(0, 0.0, False, "0", b"0", (), [], {}, set(), ("a", "b"), ("ab",), (("a",), "b")),
        *({"a": 1}, {"a": 2}, Plain(1), Plain(2), clique("a", "b"), clique("a", "c")),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros(4, "i8"), np.zeros(0), np.float64(1)),
        *(np.array([{"a"}, None]), np.array(["a"]), np.array(["2020"], "M8[D]"), np.str_("")),
        *(np.zeros(2, [("a", "i1"), ("b", "f8")]), np.ones(1, np.longdouble)),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[0, 0])),
        *(frame, frame[["b", "a"]], frame.set_axis([5, 6]), frame.assign(a=[1, 3]), frame["a"]),
        *(frame.astype("category"), frame.astype({"a": "Int64"}), frame.set_index(["a", "b"])),
        *(pd.date_range("2020", periods=2, tz=zone) for zone in (None, "UTC")),
        *(functools.partial(max, 1), functools.partial(max, 2), np.sin, np.cos, np.mean),
        *(lambda x: x + 1, lambda x: x - 1),
    ]


def test_different_items_have_different_keys_and_copies_the_same():
    keys = [key(item) for item in distinct_items()]
    assert len(set(keys)) == len(keys)
    assert [key(copy.deepcopy(item)) for item in distinct_items()] == keys
    assert len({key(item) for item in ITEMS}) == len(ITEMS) - 1


def test_the_key_of_an_array_or_a_frame_is_part_of_the_format():
    assert key(np.arange(3.0)).hex() == "5a9d0453047c18364769d40c4c292d37"
    assert key(pd.DataFrame(np.eye(2))).hex() == "8eb65fb3d61d4269c86a3b961a08203e"


def test_an_exception_has_one_key_before_and_after_dask_is_imported(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys
from drmaapool.checkpoint.keys import Keys
errors = KeyError("a"), OSError(2, "gone")
before = Keys(None).next(errors), "distributed" in sys.modules
import distributed
print(before == (Keys(None).next(errors), False))
""")
    assert output_of(tmp_path / "script.py") == "True"


def test_layout_and_sharing_do_not_count():
    table = np.arange(12.0).reshape(3, 4)
    assert key(table) == key(np.asfortranarray(table)) == key(table.astype(">f8"))
    assert key(table[:, ::2]) == key(table[:, ::2].copy())
    grown = pd.DataFrame({"a": [1.0]})
    grown["b"] = 2.0
    assert key(grown) == key(pd.DataFrame([[1.0, 2.0]], columns=["a", "b"]))
    shared = [1]
    assert key([shared, shared]) == key([[1], [1]])
    assert key({"a": 1, "b": 2}) == key({"b": 2, "a": 1})


def test_what_an_object_has_cached_does_not_count():
    node = Node("a")
    assert node.label == "A"
    assert key(node) == key(Node("a"))


def test_a_dense_graph_is_walked_once():
    assert key(clique(*"abcdefghijklmnopqrstuvwxyz")) != key(clique(*"abcdefghijklmnopqrstuvwxy!"))


def test_equal_items_count_separately():
    first, second = Keys(None), Keys(None)
    keys = [first.next(item) for item in "aaba"]
    assert len(set(keys)) == 4
    assert [second.next(item) for item in "baa"] == [keys[2], keys[0], keys[1]]


@pytest.mark.parametrize(
    "item",
    [
        [threading.Lock()],
        (n for n in range(3)),
        functools.reduce(lambda inner, _: [inner], range(5000), []),
    ],
    ids=["lock", "generator", "deep"],
)
def test_an_item_without_content_points_at_key(item):
    with pytest.raises(ConfigError, match=r"Checkpoint\(path, key=\.\.\.\)"):
        key(item)


values = st.recursive(
    st.none() | st.integers(-2, 300) | st.text("ab:;1", max_size=3) | st.binary(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("ab", max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None)
@given(values, values)
def test_keys_are_equal_exactly_when_items_are(one, other):
    assert (key(one) == key(other)) == (one == other)
    assert key(one) == key(copy.deepcopy(one))
