"""A driver for the tests to kill: submit, print the ids, and obey its input."""

import os
import pickle
import sys
import time
import warnings
from pathlib import Path

from drmaapool.submit import Submitter

# From Python 3.12 on, a fork beside a thread warns.
warnings.filterwarnings("ignore", "This process", DeprecationWarning)
backend, request, options = pickle.loads(Path(sys.argv[1]).read_bytes())
submitter = Submitter(backend, **options)
ids = submitter.submit(request)
print(*ids, flush=True)
for order in sys.stdin:
    if order == "fork and close\n" and not os.fork():
        submitter.close()
        print("closed", flush=True)
        sys.exit()
    if order == "fork and stay\n" and not os.fork():
        print(os.getpid(), flush=True)
        time.sleep(600)
    if order == "keep and die\n":
        submitter.keep(options["discard"][0])
        os._exit(1)
    if order == "count running\n":
        statuses = submitter.status(ids).values()
        print(sum(status.state == "running" for status in statuses), flush=True)
