"""Giving the driver's modules to the ranks of a launch, if they are Python programs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from drmaapool.sources.importer import Importer, store
from drmaapool.system.files import write_atomically

# Any Python that a rank starts will run this, however old. It then makes way for the site's own.
_SITECUSTOMIZE = """\
import sys

sys.path[:] = [entry for entry in sys.path if entry != {folder!a}]
if sys.version_info >= (3, 8):
    copy = dict(__name__="drmaapool_importer", __file__={importer!a})
    with open(copy["__file__"], "rb") as file:
        exec(compile(file.read(), copy["__file__"], "exec"), copy)
    copy["use_stored"]()
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
finally:
    sys.modules.setdefault("sitecustomize", this)
"""


def module_variables(folder: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Store this call's modules in a launch's folder. Return the variables that lead there."""
    importers = [finder for finder in sys.meta_path if isinstance(finder, Importer)]
    if not importers or importers[0].is_empty:
        return {}
    os.mkdir(own := os.path.join(folder, "modules"), 0o700)
    text = _SITECUSTOMIZE.format(folder=own, importer=store(own, importers[0].current()))
    write_atomically(os.path.join(own, "sitecustomize.py"), text)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [own, environ.get("PYTHONPATH")]))}
