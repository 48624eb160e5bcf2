"""Calls that span ranks: `drmaapool.launch` and the processes that it starts.

function -> coordinator -> mpiexec, or the batch system's launcher -> supervisor -> program
                ^-------------------- one connection for each rank --------'

The connection carries a rank's output and exit status. When it breaks, the supervisor ends the
program, so no rank outlives its call, whichever of the processes between them is killed.

The package is not named ``launch``: importing it would replace the public function of that name.
"""
