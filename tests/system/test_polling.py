import asyncio

import pytest

from drmaapool.system.polling import back_off, wait_until, wait_until_async


@pytest.mark.parametrize("wait", [wait_until, lambda *args: asyncio.run(wait_until_async(*args))])
def test_a_wait_returns_the_conditions_last_value(wait):
    assert wait(iter([None, 0, "found"]).__next__) == "found"
    assert wait(list, 0.02) == []
    assert wait(iter(["asked once"]).__next__, -1) == "asked once"


def test_pauses_grow_to_their_limit():
    pause = 0
    assert [pause := back_off(pause, first=1, longest=5) for _ in range(5)] == [1, 2, 4, 5, 5]
