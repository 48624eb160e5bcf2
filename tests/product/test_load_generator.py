import functools

from benchmarks import scale, work
from tests.routes import SLURM, on


@on(SLURM)
def test_the_load_generator_serves_a_map_in_the_names_of_held_jobs(route, here):
    with scale._generated_pool(workers=8, per_job=4) as (pool, (generator,)):
        assert pool.map(functools.partial(work.sleep_for, 0.001), range(200)) == [1] * 200
        assert generator.poll() is None
        assert [job.host for job in pool.report().jobs] == [
            f"node-{job.id}" for job in pool.report().jobs
        ]
        assert len(pool.report().jobs) == 2
