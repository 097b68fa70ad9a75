"""Saving and restoring a Python rule's `frame.state`."""

import math
from collections import Counter, defaultdict, deque

import numpy as np
import pytest

from tests.conftest import ROOT
from videoinfer.errors import UnreadableState, UnsavableState
from videoinfer.util.saved_state import restore_state, save_state, wrap

KEYS = [None, True, 0, -(2**63), 2**63, -(2**200), 1.5, math.inf, "", "é\udcff", b"\xff"]
KEYS += [(), (1, ("a", b"")), frozenset({1}), np.int8(3), np.float32(0.1), np.str_("n")]
VALUES = [*KEYS, 1.0, -0.0, math.nan, [1, [2.0]], {1, 2}, deque([1, (2,)], maxlen=3), deque()]
VALUES += [Counter(b=2, a=-1), dict.fromkeys(KEYS), np.bool_(True), np.float64(2), np.str_("")]
VALUES += [np.arange(6, dtype=">u2").reshape(2, 3).T, np.zeros((0, 4), np.float16), np.array(1j)]
VALUES += [np.datetime64("2020-01-01"), np.ones(2, [("box", "f4", (4,)), ("at", [("x", "i1")])])]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:30])
def test_a_value_comes_back_exactly(value):
    restored = restore_state(save_state({"key": value}))["key"]
    assert (type(restored), repr(restored)) == (type(value), repr(value))
    if isinstance(value, np.ndarray):
        assert restored.flags.writeable and restored.tobytes() == value.tobytes()


def test_format_1_still_opens():
    expected = {"plain": [None, True, 1, 1.0, "é", b"\xff", 2**70], (1,): {2}, "n": np.int8(3)}
    expected |= {"d": deque([Counter(a=1)], 2), "f": frozenset(), "a": np.eye(2, dtype="f4")}
    assert repr(restore_state((ROOT / "tests/stored/state-1.msgpack").read_bytes())) == repr(
        expected
    )


def test_what_is_shared_stays_shared():
    state = {"pair": ([], np.zeros(2))}
    state["pair"][0].extend([state, state["pair"]])
    state["array"] = state["pair"][1]
    restored = restore_state(save_state(state))
    inner, array = restored["pair"]
    assert inner[0] is restored and inner[1] is restored["pair"] and array is restored["array"]


@pytest.mark.parametrize("kind", [list, tuple])
def test_depth_is_no_limit(kind):
    value = None
    for _ in range(20_000):
        value = kind([value])
    value, depth = restore_state(save_state({"deep": value}))["deep"], 0
    while value:
        value, depth = value[0], depth + 1
    assert depth == 20_000


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (len, "builtin_function_or_method"),
        ([{"a": (object(),)}], "object"),
        (defaultdict(list), "defaultdict"),
        (np.array([None]), "ndarray of object"),
        (np.ma.array([1]), "MaskedArray"),
    ],
)
def test_anything_else_is_named(value, name):
    with pytest.raises(UnsavableState, match=rf"^frame\.state\['bad'\] .* type {name},"):
        save_state({"good": [1], "bad": value})


def test_damaged_bytes_are_refused():
    saved = save_state({"a": [1, "two", np.ones(2)]})
    damaged = [saved[:size] for size in range(len(saved))]
    damaged += [saved[:at] + bytes([saved[at] ^ 1]) + saved[at + 1 :] for at in range(len(saved))]
    wrong = [("tuple", [(1,)]), ("array", [b'"O"', bytes(8), 1]), ("array", [b'"f4"', b"", 9])]
    wrong += [("list", [(7,)]), ("set", [(0,)]), ("code", [])]
    damaged += [wrap("Python", [("dict", ["a", (1,)]), item]) for item in wrong]
    for data in [*damaged, wrap("Python", []), wrap("Lua", [("dict", [])])]:
        with pytest.raises(UnreadableState):
            restore_state(data)
