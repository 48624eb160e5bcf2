"""What a call did, in a form that can be compared."""

import drmaapool
from tests.systems import is_alive


def outcome(function, *arguments, **keywords):
    try:
        return "returned", function(*arguments, **keywords)
    except drmaapool.ConfigError as error:
        return ValueError, str(error)
    except Exception as error:
        return type(error), str(error)


def alive(pids):
    """Those of the processes that have not ended."""
    return list(filter(is_alive, map(int, pids)))
