"""What Python 3.14 added to the executors."""

import time
from concurrent.futures.process import BrokenProcessPool

import pytest

from drmaapool import Executor
from tests.routes import LOCAL
from tests.systems import wait_until

pytestmark = pytest.mark.compat


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_ending_the_workers_breaks_running_calls_and_cancels_the_rest(method, here):
    with Executor(1, backend="local") as executor:
        running = executor.submit(lambda: ((here / "began").touch(), time.sleep(600)))
        wait_until((here / "began").exists)
        waiting = executor.submit(int)
        (job,) = executor.cluster.jobs()
        getattr(executor, method)()
        assert isinstance(running.exception(30), BrokenProcessPool)
        assert waiting.cancelled()
        assert not LOCAL.is_live(job.id)
        with pytest.raises(RuntimeError):
            executor.submit(int)
