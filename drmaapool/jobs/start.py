"""The first Python that a job runs: ``python start.py SPEC MODULE [ARGS]``.

The driver copies this file beside the job script. It takes on the driver's import path before
it imports drmaapool, which may be found nowhere else.
"""

import importlib
import json
import os
import sys


def main() -> None:
    """Set the import path and call ``MODULE.main(SPEC, *ARGS)``."""
    spec_path, module, *arguments = sys.argv[1:]
    with open(spec_path, encoding="utf-8") as file:
        spec = json.load(file)
    here = ".".join(map(str, sys.version_info[:2]))
    if here != spec["python_version"]:
        sys.exit(
            f"This job runs Python {here} ({sys.executable}) and the driver runs Python "
            f"{spec['python_version']}. Functions cannot pass between the two: check `python`."
        )
    given = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    added = [path for path in given if path not in spec["path"]]
    first, last = spec.get("path_first", ()), spec.get("path_last", ())
    sys.path[:] = dict.fromkeys([*first, *added, *spec["path"], *sys.path[1:], *last])
    importlib.import_module(module).main(spec_path, *arguments)


if __name__ == "__main__":
    main()
