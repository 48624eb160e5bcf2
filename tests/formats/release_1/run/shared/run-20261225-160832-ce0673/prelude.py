"""``python prelude.py SCRIPT [ARGS]`` runs a script as Python would, but takes SIGINT quietly.

A handover is planned, and its traceback in the log would read as a crash. The file is copied
beside the job script and imports nothing of ours, since ``--python`` may lack it.
"""

import os
import sys
import types
from importlib.machinery import SourceFileLoader


def main() -> None:
    """Become the script, for good: `runpy` would take its module away before threads and atexit."""
    del sys.argv[0]
    path = sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    usual = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: "types.TracebackType | None"
    ) -> None:
        while trace and trace.tb_frame.f_code.co_filename != path:
            trace = trace.tb_next
        if issubclass(kind, KeyboardInterrupt) and trace:
            print(f"Interrupted in {path}, line {trace.tb_lineno}.", file=sys.stderr)
        else:
            usual(kind, error.with_traceback(trace), trace)

    sys.excepthook = report
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(script).update(__file__=path, __loader__=loader, __builtins__=sys.modules["builtins"])
    exec(compile(loader.get_data(path), path, "exec"), vars(script))


if __name__ == "__main__":
    main()
