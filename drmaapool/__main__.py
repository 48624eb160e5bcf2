"""``python -m drmaapool``, for where the ``drmaapool`` command is not on the PATH."""

import sys

from drmaapool.cli import main

if __name__ == "__main__":
    sys.exit(main())
