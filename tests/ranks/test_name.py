"""Importing a submodule binds its name in the package, which would replace a public function."""

import pkgutil

import pytest

import drmaapool
from tests.scripts import run_script

IMPORT_ALL = """
for module in pkgutil.walk_packages(drmaapool.ranks.__path__, "drmaapool.ranks."):
    importlib.import_module(module.name)
"""


def test_no_submodule_has_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(drmaapool.__path__)}
    assert modules.isdisjoint(drmaapool.__all__)


@pytest.mark.parametrize("first", ["", "from drmaapool import launch"])
def test_launch_is_the_function_in_any_order_of_imports(first, tmp_path):
    check = """
from drmaapool import launch
assert inspect.isfunction(launch) and launch is drmaapool.launch
assert pickle.loads(pickle.dumps(launch)) is launch
"""
    imports = "import importlib, inspect, pickle, pkgutil, drmaapool.ranks"
    run_script(tmp_path, "\n".join([first, imports, IMPORT_ALL, check]))
