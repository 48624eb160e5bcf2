"""A map that stays under way for as long as a test needs."""

import os
import time


def gated_square(x):
    """Wait at every tenth item, for a file named after it."""
    if x and x % 10 == 0:
        open(f"at-{x}", "w").close()
        while not (os.path.exists(f"pass-{x}") or os.path.exists("pass-all")):
            time.sleep(0.05)
    return x * x


def squares(count):
    return [x * x for x in range(count)]
