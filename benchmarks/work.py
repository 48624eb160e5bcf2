"""The functions that the benchmarks map. Workers import this, so it stays light."""

import os
import time

MB = 10**6


def increment(number):
    return number + 1


def sleep(seconds):
    if seconds:
        time.sleep(seconds)
    return seconds


def sleep_for(seconds, _):
    time.sleep(seconds)
    return 1


def five_megabytes(number):
    import numpy

    return numpy.full(5 * MB // 8, float(number))


def array_of_ones(megabytes):
    import numpy

    return numpy.ones(megabytes * MB // 8)


def bytes_of_ones(megabytes):
    return b"\1" * (megabytes * MB)


def process_id(seconds):
    time.sleep(seconds)
    return os.getpid()


def warm_up(seconds):
    five_megabytes(0)
    return process_id(seconds)


def call(function, item):
    return function(item)


class Model:
    """A callable that carries 20 MB. No two are equal, so no tool can have one cached."""

    def __init__(self):
        import numpy

        self.weights = numpy.random.default_rng().random(20 * MB // 8)

    def __call__(self, index):
        return float(self.weights[index])
