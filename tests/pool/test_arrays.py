"""Arrays of every size arrive aligned and writable, in both directions."""

import numpy as np
import pytest

import drmaapool
from drmaapool.protocol.packing import pack, unpack
from tests.dask_clusters import local_cluster

SIZES = [1, 1000, 8191, 8192, 10_000, 32_000, 33_000, 300_000, 1_100_000]


def check(pool, **options):
    def make(size, writable):
        array = np.arange(size, dtype=float)
        array.flags.writeable = writable
        # An odd number of bytes before it shifts whatever is packed together.
        return np.ones(65_537, np.uint8), array

    def is_fit(pair):
        return pair[1].flags.aligned and pair[1].flags.writeable and pair[1][-1] == len(pair[1]) - 1

    cases = [(size, writable) for size in SIZES for writable in (True, False)]
    assert [*map(is_fit, pool.starmap(make, cases, **options))] == [True] * len(cases)
    assert pool.map(is_fit, [make(*case) for case in cases]) == [True] * len(cases)
    for size in SIZES:
        alone = pool.apply(np.arange, [float(size)])
        assert is_fit((None, alone)) and pool.apply(is_fit, [(None, alone)])
        assert pool.apply(lambda alone=alone: is_fit((None, alone)))


@pytest.mark.compat
def test_in_jobs_and_from_a_checkpoint(pool, tmp_path):
    for _ in range(2):
        check(pool, checkpoint=tmp_path / "stored")


def test_on_a_cluster_in_this_process(here):
    with local_cluster(1, processes=False) as cluster, drmaapool.Pool(cluster=cluster) as pool:
        check(pool)


def test_a_frame_that_lies_at_an_odd_place_in_its_message():
    head, data = pack(np.arange(10_000.0))
    array = unpack([head, memoryview(bytearray(b"x" + bytes(data)))[1:]])
    assert (array.flags.aligned, array.flags.writeable, array[-1]) == (True, True, 9999)
