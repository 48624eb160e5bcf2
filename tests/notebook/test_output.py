"""What calls print, in a real kernel."""

import collections

from tests.notebook.kernels import kernel

CELLS = [
    """
    import drmaapool, os
    from tests.pool.functions import wait_for

    def say(word):
        wait_for("go")
        print(word)

    pool = drmaapool.Pool(1, backend="local", progress=False)
    pool.map(os.system, ["echo blocking"]);
    """,
    "results = [pool.map_async(say, ['map'])]",
    "results += [pool.apply_async(say, [f'first {n}']) for n in range(20)]",
    "results += [pool.apply_async(say, [f'second {n}']) for n in range(20)]",
    "open('go', 'w').close(); [result.get() for result in results]; pool.terminate()",
]


def test_output_goes_to_the_cell_that_started_the_work(jupyter):
    texts = collections.defaultdict(str)
    with kernel() as python:
        cells = [python.start(cell) for cell in CELLS]
        for cell, message in python.messages_until_end(cells[-1]):
            texts[cell] += message["content"].get("text", "")
    assert [texts[cell].splitlines() for cell in cells] == [
        ["blocking"],
        ["map"],
        [f"first {n}" for n in range(20)],
        [f"second {n}" for n in range(20)],
        [],
    ]
