"""Workers run the code that the driver has."""

import pytest

from tests.notebook.kernels import kernel
from tests.routes import SLURM, on
from tests.sources.projects import EDIT, MODULE, run_project, write


@on(SLURM)
def test_an_edit_that_is_undone_leaves_no_result_in_a_checkpoint(route, here):
    files = {
        "analysis.py": """
            import os, time

            def analyse(n):
                open(f"started-{n}", "w").close()
                while n == 2 and not os.path.exists("go"):
                    time.sleep(0.01)
                return "old"
        """
    }
    script = """
        import subprocess, analysis, drmaapool

        with drmaapool.Pool(1, backend="slurm", via="commands") as pool:
            results = pool.map_async(analysis.analyse, range(12), 1, checkpoint="stored")
            if sys.argv[1] == "first":
                wait_for("started-2")
                edit("analysis.py")
                (job,) = pool.cluster.jobs()
                subprocess.run(["scancel", job.id], check=True)
                while len(pool.cluster.jobs()) < 2:
                    time.sleep(0.05)
                open("go", "w").close()
            print(*results.get(), len(pool.cluster.jobs()))
    """
    assert run_project(here, files, script, "first").stdout == "old " * 12 + "2\n"
    assert run_project(here, files, script, "again").stdout == "old " * 12 + "0\n"


@pytest.mark.compat
def test_however_a_module_was_imported(here):
    edited = [
        *("early.py", "plain.py", "package/inner.py", "space/part.py", "far/by_path.py"),
        *("far/listed_late.py", "project/editable.py", "inserted/shadow.py", "copied.py"),
    ]
    files = dict.fromkeys([*edited, "stale.py", "deleted/gone.py"], MODULE) | {
        "package/__init__.py": "from .inner import version",
        "shadow.py": "def version(_): return 'shadowed'",
    }
    script = f"""
        import early, importlib.util, py_compile, shutil, drmaapool

        def load(name, path):
            spec = importlib.util.spec_from_file_location(name, path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

        class Editable:
            def find_spec(name, path, target=None):
                if name == "editable":
                    return importlib.util.spec_from_file_location(name, "project/editable.py")

        pool = drmaapool.Pool(1, backend="local")
        py_compile.compile("stale.py")
        edit("stale.py", keep_time=True)
        sys.meta_path.append(Editable)
        sys.path[:0] = map(os.path.abspath, ["inserted", "deleted"])
        import plain, package, space.part, editable, shadow, stale, gone, copied
        modules = [early, plain, package, space.part, editable, shadow, stale, gone, copied]
        modules += [load("by_path", "far/by_path.py"), load("renamed", "far/listed_late.py")]
        sys.modules["renamed"] = modules[-1]
        edit(*{edited})
        assert load("copied", "copied.py").version() == "new"
        shutil.rmtree("deleted")
        with pool:
            for module in modules:
                got = pool.map(module.version, [0]), pool.apply(module.version)
                assert got == (["old"], "old"), (module, got)
    """
    run_project(here, files, script)


@pytest.mark.compat
@pytest.mark.parametrize("way", ["statement", "computed"])
def test_what_a_call_imports_is_taken_when_the_map_starts(here, way):
    edited = ["late.py", "deep/er.py", "space/part.py", "lib/added.py", "plugins/one.py"]
    files = dict.fromkeys(edited, MODULE) | {
        "deep/__init__.py": "def version():\n    from . import er\n    return er.version()",
        "twice.py": "def version(): return 'beside the script'",
        "lib/twice.py": MODULE,
    }
    ways = {
        "statement": """
            import late, deep
            from space import part
            sys.path.insert(0, os.path.abspath("lib"))
            import added, twice
            modules = late, deep, part, added, twice
        """,
        "computed": """
            import importlib.util
            spec = importlib.util.spec_from_file_location("one", item[1])
            spec.loader.exec_module(one := importlib.util.module_from_spec(spec))
            modules = one, *map(importlib.import_module, item[2:])
        """,
    }
    script = f"""
        import drmaapool

        def versions(item):
            wait_for(item[0])
            {ways[way]}
            return {{module.version() for module in modules}}

        item = "go", "plugins/one.py", "late", "space.part"
        with drmaapool.Pool(1, backend="local") as pool:
            results = pool.map_async(versions, [item])
            edit(*{edited})
            open("go", "w").close()
            print(results.get())
            edit("lib/twice.py")
            print(pool.map(versions, [item]))
            edit(*{edited}, "lib/twice.py", old="new", new="3rd")
            print(pool.map(versions, [item]), "late" in sys.modules)
    """
    assert run_project(here, files, script).stdout == "[{'old'}]\n[{'new'}]\n[{'3rd'}] False\n"


@pytest.mark.compat
@pytest.mark.parametrize("where", ["jobs", "cluster"])
def test_after_a_reload_only_the_next_map_runs_the_new_code(here, where):
    files = {
        "tools.py": MODULE + "\ndef set_up():\n    global ready\n    ready = VERSION\n",
        "unused.py": MODULE,
    }
    script = """
        import importlib, tools, unused, drmaapool

        def look(_):
            return tools.version(), tools.ready, os.getppid()

        def items():
            yield 0
            wait_for("go")
            yield 1

        options = {"backend": "local"}
        if sys.argv[1] == "cluster":
            from tests.dask_clusters import local_cluster
            options = {"cluster": local_cluster(1, processes=False)}
        with drmaapool.Pool(1, tools.set_up, **options) as pool:
            under_way = pool.imap(look, items())
            _, _, job = next(under_way)
            runner = pool.apply(os.getpid)
            edit("unused.py", "tools.py")
            importlib.reload(unused)
            assert pool.map(look, [0]) == [("old", "old", job)]
            assert pool.apply(os.getpid) == runner
            importlib.reload(tools)
            assert pool.map(look, [0], checkpoint="stored") == [("new", "new", job)]
            open("go", "w").close()
            assert list(under_way) == [("old", "old", job)]
            assert pool.apply(look, [0]) == ("new", "new", job)
            edit("tools.py", old="new", new="3rd")
            importlib.reload(tools)
            assert pool.apply(look, [0]) == ("3rd", "3rd", job)
    """
    run_project(here, files, script, where)


def test_autoreload(here):
    write(here, {"tools.py": "LIMIT = 1\ndef version(_):\n    return 'old', LIMIT\n"})
    with kernel() as notebook:
        notebook.run(EDIT + "import drmaapool\npool = drmaapool.Pool(1, backend='local')")
        notebook.run("%load_ext autoreload\n%autoreload 2\nfrom tools import version")
        assert notebook.value("pool.map(version, [0])") == [("old", 1)]
        # IPython patches the first two changes in, and imports the module again for the third.
        for old, new, result in (("old", "new", 1), ("1", "2", 2), ("2", "len('abc')", 3)):
            notebook.run(f"edit('tools.py', old={old!r}, new={new!r})")
            assert notebook.value("pool.apply(version, [0]), version(0)") == (("new", result),) * 2
        assert notebook.value(
            "edit('tools.py', old='new'  , new='3rd'); pool.map(version, [0])"
        ) == [("new", 3)]
        notebook.run("pool.terminate()")


@pytest.mark.compat
def test_files_and_source_lines_are_as_in_the_driver(here):
    files = {
        "package/table.txt": "data",
        "package/__init__.py": """
            import importlib.resources, inspect, pathlib, pkgutil

            def facts():
                beside = pathlib.Path(__file__).with_name("table.txt").read_text()
                resource = (importlib.resources.files(__name__) / "table.txt").read_text()
                data = pkgutil.get_data(__name__, "table.txt")
                return __file__, __path__, beside, resource, data, inspect.getsource(fail)

            def fail():
                raise ValueError("old".upper())
        """,
    }
    script = """
        import drmaapool, package

        expected = package.facts()
        edit("package/__init__.py")
        with drmaapool.Pool(1, backend="local") as pool:
            assert pool.apply(package.facts) == expected
            pool.apply(package.fail)
    """
    with pytest.raises(AssertionError, match=r'raise ValueError\("old".upper\(\)\)'):
        run_project(here, files, script)


def test_a_module_that_a_call_generates_is_the_one_that_it_imports(here):
    script = """
        import importlib.util, drmaapool

        def generate(text):
            pathlib.Path("generated.py").write_text(f"VERSION = {text!r}")
            spec = importlib.util.spec_from_file_location("generated", "generated.py")
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module.VERSION

        with drmaapool.Pool(1, backend="local") as pool:
            print(*pool.map(generate, ["a", "bb"]))
    """
    assert run_project(here, {"generated.py": MODULE}, script).stdout == "a bb\n"


def test_a_call_may_replace_a_module_that_an_earlier_run_has_left(here):
    script = """
        import importlib, drmaapool

        def write_and_import(text):
            pathlib.Path("written.py").write_text(f"VERSION = {text!r}")
            import written
            return importlib.reload(written).VERSION

        def choose(folder):
            sys.path.insert(0, folder)
            sys.modules.pop("settings", None)
            import settings
            sys.path.pop(0)
            return settings.VERSION

        def run_a_generator(_):
            os.system("echo VERSION = 1 > made.py")
            import made

        choose("a")
        with drmaapool.Pool(1, backend="local") as pool:
            print(*pool.map(write_and_import, ["a", "bb"]), *pool.map(choose, "bab"))
            pool.map(run_a_generator, [0])
    """
    files = {f"{name}/settings.py": f"VERSION = {name!r}" for name in "ab"}
    result = run_project(here, {"written.py": MODULE, "made.py": MODULE, **files}, script)
    assert result.stdout == "a bb b a b\n"
    assert result.stderr.count(".py has changed") == result.stderr.count("made.py has changed") == 1


def test_a_checkpoint_describes_the_module_that_runs_and_not_its_file(here):
    script = """
        import drmaapool, tools

        def call(_):
            import tools
            return tools.version()

        edit(*sys.argv[1:])
        with drmaapool.Pool(1, backend="local") as pool:
            try:
                print(*pool.map(call, [0], checkpoint="stored"))
            except drmaapool.ConfigError as error:
                print(error)
    """
    assert run_project(here, {"tools.py": MODULE}, script, "tools.py").stdout == "old\n"
    assert "the module `tools`" in run_project(here, {}, script).stdout


@pytest.mark.parametrize("taken", ["version", "VERSION"])
def test_a_module_that_keeps_what_was_reloaded_is_named(here, taken):
    files = {"tools.py": MODULE, "user.py": f"from tools import {taken}\ndef call(_): return 1"}
    script = """
        import importlib, drmaapool, tools, user

        edit("tools.py")
        importlib.reload(tools)
        with drmaapool.Pool(1, backend="local") as pool:
            pool.map(user.call, [])
            try:
                pool.map(user.call, [], checkpoint="stored")
            except drmaapool.ConfigError as error:
                print(error)
            importlib.reload(user)
            pool.map(user.call, [], checkpoint="stored")
    """
    result = run_project(here, files, script)
    for said in (result.stdout, result.stderr):
        assert said.count(f"`user` still has the `{taken}`") == 1


@pytest.mark.compat
def test_an_assignment_to_a_modules_constant_is_named(here):
    files = {
        "config.py": "SCALE = 2\nMODEL = None\nSAME = 1.5\nCALLS = 0\n"
        "def count():\n    global CALLS\n    CALLS += 1",
        "own.py": "DEBUG = True",
    }
    script = """
        # Written since the process began, so its values are compared with its code.
        pathlib.Path("settings.py").write_text("DEBUG = False\\nfrom own import *\\nf = abs")
        edit("config.py")
        import config, settings

        config.SCALE, config.MODEL = 3, object()
        import drmaapool

        config.count()
        drmaapool.Pool(1, config.count, backend="local").terminate()
        with drmaapool.Pool(1, backend="local") as pool:
            assert pool.apply(lambda: settings.DEBUG and config.SAME)
    """
    (warning,) = run_project(here, files, script).stderr.splitlines()
    assert "assigned to `config.SCALE`, `config.MODEL`. If" in warning


@pytest.mark.compat
@pytest.mark.parametrize("no_pyc", ["", "1"], ids=["pyc", "no-pyc"])
def test_an_edit_before_drmaapool_is_imported(here, no_pyc):
    files = dict.fromkeys(["body.py", "constant.py", "comment.py", "same.py"], MODULE)
    script = """
        import body, constant, comment, same

        edit("body.py", old="return 'old'", new="return 'new'")
        edit("constant.py", old="VERSION = 'old'", new="VERSION = 'new'")
        edit("comment.py", old="def", new="# A comment.\\ndef")
        import drmaapool

        with drmaapool.Pool(1, backend="local") as pool:
            for module in (body, constant, comment, same):
                print(*pool.map(module.version, [0], errors="return"))
    """
    lines = run_project(here, files, script, PYTHONDONTWRITEBYTECODE=no_pyc).stdout.splitlines()
    assert lines[2:] == ["old", "old"]
    for line in lines[:2]:
        assert "Reload the module" in line if no_pyc else line == "old"


def test_ranks_and_fresh_processes_import_the_drivers_modules(here):
    files = {"tools.py": MODULE, "site/sitecustomize.py": "MINE = 'mine'"}
    script = """
        import drmaapool, tools

        @drmaapool.resources(ranks=2)
        def call():
            program = "import tools, sitecustomize as s; print(tools.version(), s.MINE)"
            words, environ = [sys.executable, "-c", program], {**os.environ, "PYTHONPATH": "site"}
            done = drmaapool.launch(words, mpi=False, env=environ, capture_output=True, text=True)
            return done.stdout + done.stderr

        def inner_pool(method):
            import multiprocessing
            with multiprocessing.get_context(method).Pool(1) as inner:
                return inner.apply(tools.version)

        edit("tools.py")
        with drmaapool.Pool(1, backend="local") as pool:
            print(pool.apply(call), end="")
            print(*pool.map(inner_pool, ["spawn", "forkserver"]))
    """
    assert run_project(here, files, script).stdout == "old mine\n" * 2 + "old old\n"


def test_a_worker_needs_none_of_the_drivers_files(here):
    files = {"project/space/tools.py": MODULE, "project/package/__init__.py": MODULE}
    files |= {"elsewhere/package/__init__.py": "", "elsewhere/package/table.txt": "data"}
    script = """
        import pkgutil, shutil, drmaapool

        sys.path.insert(0, os.path.abspath("project"))
        import package, space.tools
        shutil.rmtree("project")

        def call():
            data = pkgutil.get_data("package", "table.txt")
            return space.tools.version(), package.version(), data

        with drmaapool.Pool(1, backend="local", env={"PYTHONPATH": "elsewhere"}) as pool:
            print(*pool.apply(call))
    """
    assert run_project(here, files, script).stdout == "old old b'data'\n"
