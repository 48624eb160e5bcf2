"""``python prelude.py IMPORTER SCRIPT [ARGS]`` runs a script and its modules as they were stored.

``-m MODULE`` may stand in place of the script.

It is quiet on SIGINT: the interrupt before a resubmission is planned, and a traceback in the log
would look like a crash. This file is copied beside the job script. It avoids drmaapool, which
``--python`` may lack.
"""

import importlib.util
import os
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader


def main() -> None:
    """Run the script as ``__main__``. `runpy` would drop that module before threads and atexit."""
    copy = types.ModuleType("drmaapool_importer")
    copy.__file__ = sys.argv[1]
    with open(sys.argv[1], "rb") as file:
        exec(compile(file.read(), sys.argv[1], "exec"), vars(copy))
    importer = copy.use_stored()
    del sys.argv[:2]
    path = sys.argv[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if path == "-m" else os.path.dirname(os.path.realpath(path))
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(script).update(__builtins__=sys.modules["builtins"])
    spec = _find_module(sys.argv.pop(1)) if path == "-m" else None
    if spec:
        path = sys.argv[0] = str(spec.origin)
        vars(script).update(__spec__=spec, __package__=spec.parent, __cached__=spec.cached)
    usual = sys.excepthook

    def report(
        kind: type[BaseException], error: BaseException, trace: "types.TracebackType | None"
    ) -> None:
        while trace and trace.tb_frame.f_code.co_filename != path:
            trace = trace.tb_next
        if issubclass(kind, KeyboardInterrupt) and trace:
            print(f"Interrupted in {path}, line {trace.tb_lineno}.", file=sys.stderr)
        elif usual is sys.__excepthook__ and importer.any_edited():
            import traceback  # Python's own hook would quote the files as they are now.

            traceback.print_exception(kind, error, trace)
        else:
            usual(kind, error.with_traceback(trace), trace)

    sys.excepthook = report
    vars(script).update(
        __file__=path, __loader__=spec.loader if spec else SourceFileLoader("__main__", path)
    )
    exec(script.__loader__.get_code(spec.name) if spec else importer.code(path), vars(script))  # type: ignore[union-attr]


def _find_module(name: str) -> "ModuleSpec":
    """What ``python -m`` runs for this name. Its packages are imported."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        sys.exit(f"{sys.executable}: No module named {name}")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


if __name__ == "__main__":
    main()
