"""The user's own modules, on workers that can read none of the driver's files."""

import importlib.machinery

import pytest

from tests.sources.projects import MODULE, run_project


@pytest.mark.compat
def test_every_kind_of_import_and_its_source(laptop):
    files = {
        "lazy.py": "from package import inner\nversion = inner.version",
        "package/__init__.py": "",
        "package/inner.py": "from .deep.leaf import version",
        "package/deep/__init__.py": "",
        "package/deep/leaf.py": MODULE,
        "space/part.py": MODULE,
        "../more/space/other.py": MODULE,
        "../checkout/code/__init__.py": "def version():\n from . import a\n return a.version()",
        "../checkout/code/a.py": MODULE,
        "computed.py": MODULE,
        "plugins/__init__.py": "",
        "plugins/first.py": MODULE,
        "plugins/second/__init__.py": MODULE,
        "lib/inserted.py": MODULE,
        "failing.py": "def fail():\n    return 1 / 0  # in the module\n",
        f"fast{importlib.machinery.EXTENSION_SUFFIXES[0]}": "",
    }
    script = """
        import importlib.util, inspect, multiprocessing, pkgutil, traceback, failing, drmaapool

        class Editable:
            def find_spec(name, path, target=None):
                if name == "editable":
                    return importlib.util.spec_from_file_location(name, origin)

        origin = os.path.abspath("../checkout/code/__init__.py")
        sys.meta_path.append(Editable)
        sys.path.append(os.path.abspath("../more"))

        def versions(name):
            import editable, lazy, plugins, space.other, space.part

            sys.path.insert(0, os.path.join(os.path.dirname(lazy.__file__), "lib"))
            import inserted

            listed = [each.name for each in pkgutil.iter_modules(plugins.__path__, "plugins.")]
            modules = [editable, lazy, space.other, space.part, inserted]
            modules += map(importlib.import_module, [name, *listed])
            with multiprocessing.get_context("spawn").Pool(1) as inner:
                return [each.version() for each in modules] + [inner.apply(lazy.version)]

        def sources():
            try:
                failing.fail()  # in the script
            except ZeroDivisionError:
                return traceback.format_exc(), *map(inspect.getsource, [failing, sources])

        def compiled():
            import fast

        with drmaapool.Pool(1, **OPTIONS) as pool:
            assert not pool.apply(os.access, [failing.__file__, os.R_OK])
            assert pool.map(versions, ["comp" + os.environ["END"]]) == [["old"] * 9]
            trace, *texts = pool.apply(sources)
            assert "# in the script" in trace and "# in the module" in trace, trace
            assert texts[0].strip() == inspect.getsource(failing).strip()
            assert texts[1] == inspect.getsource(sources)
            for function in (failing.fail, compiled):
                try:
                    pool.apply(function)
                except Exception as error:
                    print(repr(error), error.__cause__)
    """
    output = laptop.run(files, script, END="uted").stdout
    assert "return 1 / 0  # in the module" in output
    assert "ModuleNotFoundError: fast is a compiled module" in output


def test_a_snapshot_has_the_same_bytes_in_every_run(here):
    script = """
        import hashlib, drmaapool, first, second
        from drmaapool.sources.bytecode import Imports
        from drmaapool.sources.snapshot import Collector

        snapshot = Collector().take(Imports(frozenset(["third", "fourth"])))
        print(len(snapshot.sources), hashlib.sha256(snapshot.encode()).hexdigest())
    """
    files = dict.fromkeys(["first.py", "second.py", "third.py", "fourth.py"], MODULE)
    compiled = run_project(here, files, script, PYTHONHASHSEED="1").stdout
    from_pyc = run_project(here, {}, script, PYTHONHASHSEED="2").stdout
    assert compiled == from_pyc
    assert compiled.startswith("4 ")
