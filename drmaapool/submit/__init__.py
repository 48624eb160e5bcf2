"""Submit, poll and cancel jobs, from a helper process that cleans up after the driver.

driver          helper process                              library process
Submitter <---> JobTracker -> QueueRouter -> Session <----> libdrmaa
                              QueueRouter -> the batch system's commands
                              SpawnRouter -> local processes
                              StepRouter  -> the launcher of an allocation
"""

from drmaapool.submit.submitter import Submitter
from drmaapool.submit.values import Library, Plan

__all__ = ["Library", "Plan", "Submitter"]
