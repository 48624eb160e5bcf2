"""Draw the Mandelbrot set and measure its area, a row for each call.

It runs on the batch system that it finds, or else on this machine.
"""

import sys
import time

import drmaapool

COLUMNS, ROWS = 72, 22
LEFT, RIGHT, TOP = -2.1, 0.7, 1.15
SAMPLES = 10
STEPS = 1000
SHADES = " .:-=+*#%@"


def steps_to_escape(c):
    z = 0j
    for step in range(STEPS):
        z = z * z + c
        if abs(z) > 2:
            return step
    return STEPS


def survey_row(row):
    """A row of the picture, how many of its points are in the set, and which job worked on it."""
    offsets = [(each + 0.5) / SAMPLES for each in range(SAMPLES)]
    line, inside = "", 0
    for column in range(COLUMNS):
        xs = [LEFT + (RIGHT - LEFT) * (column + offset) / COLUMNS for offset in offsets]
        ys = [TOP - 2 * TOP * (row + offset) / ROWS for offset in offsets]
        steps = [steps_to_escape(complex(x, y)) for x in xs for y in ys]
        inside += steps.count(STEPS)
        darkness = sum(min(1, step / 60) for step in steps) / len(steps)
        line += SHADES[int(darkness * (len(SHADES) - 1))]
    return line.rstrip(), inside, drmaapool.job_info()


def main():
    began = time.monotonic()
    total, jobs = 0, set()
    with drmaapool.Pool(4, progress=False) as pool:
        for line, inside, job in pool.imap(survey_row, range(ROWS)):
            print(line, flush=True)
            total += inside
            jobs.add(job.job_id)
    points = COLUMNS * ROWS * SAMPLES**2
    area = total / points * (RIGHT - LEFT) * 2 * TOP
    print(f"\nThe Mandelbrot set has an area of about {area:.2f}, going by {points:,} points.")
    workers = "1 job" if len(jobs) == 1 else f"{len(jobs)} jobs"
    print(f"That took {time.monotonic() - began:.1f} s, in {workers} on {job.backend}.")


if __name__ == "__main__":
    try:
        main()
    except drmaapool.Error as error:
        sys.exit(str(error))
