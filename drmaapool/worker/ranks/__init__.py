"""What `drmaapool.launch` does.

function -> conductor -> mpiexec, or the batch system's launcher -> attendant -> program
                ^------------------- one connection for each rank -------'

The connection carries a rank's output and exit status. When it breaks, the attendant ends the
program, so no rank outlives its call, whichever of the processes between them is killed.
"""
