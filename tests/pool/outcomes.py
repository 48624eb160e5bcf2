"""What a call did, in a form that can be compared."""

import psutil

import drmaapool


def outcome(function, *arguments, **keywords):
    try:
        return "returned", function(*arguments, **keywords)
    except drmaapool.ConfigError as error:
        return ValueError, str(error)
    except Exception as error:
        return type(error), str(error)


def alive(pids):
    """Those of the processes that have not ended."""
    living = []
    for pid in map(int, pids):
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                living.append(pid)
        except psutil.NoSuchProcess:
            pass
    return living
