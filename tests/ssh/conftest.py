import contextlib

import pytest

from tests.drivers import Driver


@pytest.fixture
def start_driver(here):
    """Start a script beside the test. It is ended after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda text: stack.enter_context(contextlib.closing(Driver(here, text)))
