"""OpenPBS's qdel is safe with several ids only if all of them are plain jobs that wait."""

from drmaapool.backends import Output
from tests.backends.replay import Player, backend


def test_many_waiting_jobs_go_together_running_ones_alone_and_ended_ones_not_at_all():
    states = {5: "R", 6: "R", 8: "Q", 9: "H", 10: "Q", 11: "Q", 12: "Q"}
    listing = "".join(f"Job Id: {n}.h\n    job_state = {s}\n\n" for n, s in states.items())
    gone = "qstat: Unknown Job Id 7.h\nqstat: Unknown Job Id 13.h\n"
    run = Player({"qstat": Output(153, listing, gone), "qdel": Output(0, "", "")})
    backend("pbs").cancel(sorted(f"{n}.h" for n in range(5, 14)), run)
    assert run.commands[1:] == ["qdel 8.h 9.h 10.h 11.h 12.h", "qdel 6.h", "qdel 5.h"]
