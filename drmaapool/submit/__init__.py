"""Submit, poll and cancel jobs, from a helper process that cleans up after the driver.

driver                 helper process                      library process
Submitter  <------->   helper -> custody -> router
                             commands | spawn | steps | session  <------->  libdrmaa
"""

from drmaapool.submit.submitter import Submitter
from drmaapool.submit.values import Library, Plan

__all__ = ["Library", "Plan", "Submitter"]
