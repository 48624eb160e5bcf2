"""Importing the user's modules from a snapshot, whatever their files now hold.

`store` copies this file for a script or a rank, whose Python may lack drmaapool. So it uses only
the standard library.
"""

from __future__ import annotations

import contextlib
import importlib.util
import linecache
import marshal
import os
import sys
from importlib.machinery import (
    BYTECODE_SUFFIXES,
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    PathFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import CodeType, ModuleType
    from typing import Any

    File = tuple[bytes | None, bytes | None]
    """A file's text, unless it is lost, and its marshalled code, if the driver has loaded it."""

    Place = tuple[str | None, list[str] | None, bool]
    """A module's file, its folders if it is a package, and whether the driver has imported it."""

FORMAT = 1

OUTER_PATH_VARIABLE = "DRMAAPOOL_JOB_OUTER_PATH"
"""In a container, the driver's folders whose modules give way to the image's."""

COPIES_VARIABLE = "DRMAAPOOL_JOB_SHIPPED"
"""Names the folder that stands for the driver's ``/``, in which `ship` has put its copies."""

SITE_VARIABLE = "DRMAAPOOL_OVER_SSH"
"""Set at a site that is reached with `ssh`, and so in its jobs."""

_IMPORTER_FILE = "importer.py"
_SNAPSHOT_FILE = "modules.marshal"
_FRESH_PROCESSES = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


def is_library(path: str) -> bool:
    """Whether a path is in the standard library or among installed packages."""
    return (
        path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path
    )


def metadata_key(name: str) -> str:
    """What a distribution's metadata goes by among a snapshot's files."""
    return "metadata:" + name.lower().replace("-", "_").replace(".", "_")


def encode(
    files: dict[str, File], places: dict[str, Place], rewritable: list[str], path: list[str]
) -> bytes:
    """A snapshot as bytes.

    Args:
        files: By their absolute paths.
        places: By the modules' names.
        rewritable: The files that a process reads anew once it has itself written them.
        path: The import path on which the modules were found.
    """
    files, places = dict(sorted(files.items())), dict(sorted(places.items()))
    return marshalled((FORMAT, sys.implementation.cache_tag, files, places, rewritable, path))


def marshalled(value: Any) -> bytes:
    """The same bytes for equal values. Later formats depend on what else refers to each part."""
    try:
        return marshal.dumps(value, 2)
    except ValueError:  # From Python 3.14 on, code may hold a slice.
        return marshal.dumps(value)


class Importer:
    """Finds modules where the driver found them, and gives every source loader the driver's code.

    Only the code is replaced. A module keeps its usual loader and path, and so its data files.

    Args:
        for_calls: Whether this process runs the driver's calls. Any other is a program of its
            own, in which a name means whatever that program finds.
    """

    def __init__(self, *, for_calls: bool) -> None:
        self._installed = False
        self._last_resort = _LastResort(self)
        self._for_calls = for_calls
        self._files: dict[str, File] = {}
        self._places: dict[str, Place] = {}
        self._rewritable: set[str] = set()
        self._written: set[str] = set()
        self._watching = False
        self._known_path = set(sys.path if for_calls else ())
        self._drivers_path: list[str] = []
        self._declined: set[str] = set()
        self._stand_ins: dict[str, str] = {}
        self._served: dict[str, tuple[File, CodeType]] = {}
        self._read_from_disk: set[str] = set()

    def use(self, snapshot: bytes) -> bool:
        """Import from this snapshot from now on. Return false if other code is loaded already."""
        version, python, files, places, rewritable, path = marshal.loads(snapshot)
        if version != FORMAT:
            raise ImportError("Another version of drmaapool stored these modules.")
        if python != sys.implementation.cache_tag:
            files = {name: (text, None) for name, (text, _) in files.items() if text is not None}
        if not self._installed:
            self._installed = True
            self._install()
        elif self._conflicts_with(files, places):
            return False
        self._files, self._places, self._drivers_path = files, places, path
        self._rewritable = set(rewritable)
        self._known_path.update(path if self._for_calls else ())
        if rewritable and not self._watching:
            self._watching = True
            sys.addaudithook(self._note_write)
        return True

    def drmaapool_file(self, path: str) -> File | None:
        """The file that stands for ``path``. A pool in this process finds this method by name."""
        key = self._key(path)
        return None if key is None else self._files[key]

    def code(self, path: str) -> CodeType | None:
        """The code to run for a file, or ``None`` if the file itself is to be read."""
        key = self._key(path)
        if key is None:
            if not is_library(path):
                self._read_from_disk.add(os.path.abspath(path))
            return None
        file = self._files[key]
        code = _code_of(file, path)
        changed = self._for_calls and file[1] is None and _text_of(key) not in (None, file[0])
        if changed and not any(place[0] == key and place[2] for place in self._places.values()):
            _warn(
                f"{key} has changed since the work began, and workers run its earlier text. If a "
                "program that the call starts writes that module, remove the file beforehand."
            )
        self._served[key] = file, code
        lines = importlib.util.decode_source(file[0] or b"").split("\n")
        # Without a time, `linecache` never goes back to the file.
        entry = 0, None, [f"{line}\n" for line in lines], path
        linecache.cache[code.co_filename] = linecache.cache[path] = entry
        return code

    @property
    def is_empty(self) -> bool:
        return not self._files

    def any_edited(self) -> bool:
        """Whether any file whose code was run here now holds other text."""
        served = self._served.items()
        return any(text is None or _text_of(path) != text for path, ((text, _), _) in served)

    def current(self) -> bytes:
        """The snapshot, without the files that were written here."""
        files = {path: file for path, file in self._files.items() if self._key(path)}
        return encode(files, self._places, sorted(self._rewritable), sorted(self._known_path))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._places or name.partition(".")[0] in self._declined:
            return None
        file, folders, imported = self._places[name]
        finders = [each for each in sys.meta_path if each not in (self, self._last_resort)]
        specs = (
            each.find_spec(name, path, target) for each in finders if hasattr(each, "find_spec")
        )
        found = next(filter(None, specs), None)
        if file and file.endswith(".so"):
            return found or ModuleSpec(name, _CompiledLoader(file))  # type: ignore[arg-type]
        if found and file and found.origin == file and not shipped_place(file):
            return self._listed(found, folders)
        if found and found.origin and _yields_to_image(name, folders[0] if folders else file):
            if imported:
                _warn(
                    f"Workers import the image's `{name}`, not the one on the driver's PYTHONPATH. "
                    "To use that one, set PYTHONPATH in `env`."
                )
            self._declined.add(name)
            return found
        open_to_choice = not (imported and self._for_calls) or _caller_replaces_modules()
        if found and open_to_choice and self._is_own_choice(name):
            self._declined.add(name)
            return found
        if file is None:
            return self._namespace_spec(name, folders or [], found)
        if found and found.origin and _is_copy(found.origin, file) and not shipped_place(file):
            self._stand_ins[found.origin] = file
            return self._listed(found, folders)
        return self._source_spec(name, file, folders)

    def find_unnamed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        """A module that no import statement names, in a folder that cannot be read here."""
        parent, _, last = name.rpartition(".")
        if path is None:
            folders = [*sys.path, *self._drivers_path] if self._for_calls else []
        else:
            folders = [*path, *(self._places.get(parent, (None, None))[1] or ())]
        portions = []
        for folder in (each for each in folders if isinstance(each, str)):
            base = os.path.join(_in_driver(os.path.abspath(folder)), last)
            if f"{base}/__init__.py" in self._files:
                return self._source_spec(name, f"{base}/__init__.py", [base])
            if f"{base}.py" in self._files:
                return self._source_spec(name, f"{base}.py", None)
            if any(file.startswith(f"{base}/") for file in self._files):
                portions.append(base)
        return self._namespace_spec(name, portions, None) if portions else None

    def metadata_of(self, name: str) -> bytes | None:
        """That of one of the driver's editable installs."""
        return self._files.get(metadata_key(name), (None, None))[0]

    def modules_in(self, folder: str) -> dict[str, bool]:
        """Whether each module in one of the driver's folders is a package."""
        start = os.path.join(folder, "")
        inside = [
            file[len(start) : -3].split("/") for file in self._files if file.startswith(start)
        ]
        return {
            name: bool(rest)
            for name, *rest in sorted(inside)
            if rest in ([], ["__init__"]) and name != "__init__"
        }

    def _source_spec(self, name: str, file: str, folders: list[str] | None) -> ModuleSpec | None:
        here = shipped_place(file) or file
        inner = folders and list(map(_shipped_folder, folders))
        spec = importlib.util.spec_from_file_location(
            name, here, loader=SourceFileLoader(name, here), submodule_search_locations=inner
        )
        return spec and self._listed(spec, folders)

    def _namespace_spec(
        self, name: str, folders: list[str], found: ModuleSpec | None
    ) -> ModuleSpec:
        others = list((found and found.submodule_search_locations) or ())
        copies = list(map(_shipped_folder, folders))
        # `importlib.resources` takes no namespace package but one that Python has made.
        if found and not found.has_location and set(copies) <= set(others):
            return self._listed(found, folders)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(dict.fromkeys([*copies, *others]))
        return self._listed(spec, folders)

    def _listed(self, spec: ModuleSpec, folders: list[str] | None) -> ModuleSpec:
        """Have `pkgutil` list the driver's modules in a package, if its folder may lack them."""
        # Not `zip(strict=False)`, since a rank's Python may be older.
        for index, here in enumerate(spec.submodule_search_locations or ()):
            drivers = folders[index] if folders and index < len(folders) else None
            if drivers and (here != drivers or not _is_readable(here)):
                sys.path_importer_cache[here] = _PackageFolder(self, here, drivers)
        return spec

    def _install(self) -> None:
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if fullname in _FRESH_PROCESSES:
                self._pass_to_children()
            return self.code(os.fspath(loader.path)) or usual(loader, fullname)

        # A finder alone would miss `spec_from_file_location`.
        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
        sys.meta_path.insert(0, self)
        sys.meta_path.append(self._last_resort)

    def _pass_to_children(self) -> None:
        """Have a child that `multiprocessing` starts afresh import what a forked one would."""
        from multiprocessing import spawn

        def get_preparation_data(name: str) -> dict[str, Any]:
            return {**usual(name), "drmaapool_modules": self}

        usual, spawn.get_preparation_data = spawn.get_preparation_data, get_preparation_data

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling installs a copy. It comes as text, since the child has no import path yet."""
        with open(__file__, "rb") as own:
            text = own.read() + b"Importer(for_calls=for_calls).use(snapshot)"
        given = {"__name__": "drmaapool_importer", "__file__": __file__}
        return exec, (text, {**given, "for_calls": self._for_calls, "snapshot": self.current()})

    def _is_own_choice(self, name: str) -> bool:
        """Whether the module is in a folder that this process has itself put on its path."""
        added = [entry for entry in sys.path if entry not in self._known_path]
        added = [entry for entry in added if _in_driver(str(entry)) == str(entry)]
        return "." not in name and PathFinder.find_spec(name, added) is not None

    def _key(self, path: str) -> str | None:
        key: str | None = self._stand_ins.get(path) or _in_driver(os.path.abspath(path))
        if key not in self._files:
            if is_library(path):
                return None
            name = os.sep + os.path.basename(path)
            alike = (each for each in self._files if each.endswith(name))
            key = next((k for k in alike if os.path.realpath(k) == os.path.realpath(path)), None)
        if key in self._rewritable and self._written and os.path.realpath(path) in self._written:
            return None
        return key

    def _conflicts_with(self, files: dict[str, File], places: dict[str, Place]) -> bool:
        for path, (file, code) in self._served.items():
            new = files.get(path, file)
            if new != file and (new[0] != file[0] or _code_of(new, path) != code):
                return True
        return not self._read_from_disk.isdisjoint(files.keys() - self._files.keys()) or any(
            name in sys.modules and place[0] != self._places.get(name, (None,))[0]
            for name, place in places.items()
            if not (place[0] or "").endswith(".so")
        )

    def _note_write(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A program that generates a module means to import what it has written."""
        if event == "open":
            path = arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0]
        elif event == "os.rename":
            path = arguments[1]
        else:
            return
        if not isinstance(path, int) and os.fsdecode(path).endswith(".py"):
            with contextlib.suppress(OSError, ValueError):
                self._written.add(os.path.realpath(os.fsdecode(path)))


def _warn(text: str) -> None:
    import logging

    logging.getLogger("drmaapool").warning(text)


def _yields_to_image(name: str, place: str | None) -> bool:
    """Whether this is a container, and the driver found the module through its PYTHONPATH."""
    folders = os.environ.get(OUTER_PATH_VARIABLE, "").split(os.pathsep)
    return place is not None and "." not in name and os.path.dirname(place) in folders


class _LastResort:
    """Comes after every other finder."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return self._importer.find_unnamed(name, path)

    def find_distributions(self, context: Any = None) -> list[Any]:
        """For `importlib.metadata`, from which many packages read their version on import."""
        name = getattr(context, "name", None)
        if not name or "path" in vars(context) or not (text := self._importer.metadata_of(name)):
            return []
        from importlib.metadata import Distribution

        class Editable(Distribution):
            def read_text(self, filename: str) -> str | None:
                return text.decode(errors="replace") if text and filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(f"The files of {name} are with the driver.")

        return [Editable()]


class _PackageFolder:
    """A package's folder here, which stands for one of the driver's."""

    def __init__(self, importer: Importer, here: str, drivers: str) -> None:
        usual = FileFinder(
            here,
            (ExtensionFileLoader, EXTENSION_SUFFIXES),
            (SourceFileLoader, SOURCE_SUFFIXES),
            (SourcelessFileLoader, BYTECODE_SUFFIXES),
        )
        self.find_spec, self.invalidate_caches = usual.find_spec, usual.invalidate_caches
        self._usual, self._importer, self._drivers = usual, importer, drivers

    def iter_modules(self, prefix: str = "") -> list[tuple[str, bool]]:
        import pkgutil

        on_disk = pkgutil.iter_importer_modules(self._usual)  # type: ignore[attr-defined]
        modules = {**dict(on_disk), **self._importer.modules_in(self._drivers)}
        return [(prefix + name, modules[name]) for name in sorted(modules)]


class _CompiledLoader:
    """Stands for an extension module of the user's that is not found here."""

    def __init__(self, file: str) -> None:
        self._file = file

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        raise ModuleNotFoundError(
            f"{spec.name} is a compiled module ({self._file}), so it does not travel to workers, "
            f"and {os.uname().nodename} has no build of it for its Python. Build or install it "
            "there. If the driver's build runs there too, name the module in `ship`.",
            name=spec.name,
        )

    def exec_module(self, module: ModuleType) -> None:
        """Python asks for this method, and never gets as far as calling it."""


def shipped_place(file: str) -> str | None:
    """Where a file of the driver's belongs among the copies, if they include its folder."""
    copies = os.environ.get(COPIES_VARIABLE)
    included = copies and os.path.isabs(file) and os.path.isdir(copies + os.path.dirname(file))
    return f"{copies}{file}" if included else None


def _shipped_folder(folder: str) -> str:
    return os.path.normpath(shipped_place(os.path.join(folder, "")) or folder)


def _in_driver(path: str) -> str:
    copies = os.environ.get(COPIES_VARIABLE)
    return path[len(copies) :] if copies and path.startswith(f"{copies}/") else path


def _is_readable(folder: str) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _text_of(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _code_of(file: File, path: str) -> CodeType:
    text, code = file
    if code is None:
        return compile(text or b"", path, "exec", dont_inherit=True)
    return marshal.loads(code)  # type: ignore[no-any-return]


def _caller_replaces_modules() -> bool:
    """Whether the importing code reloads modules, or takes them out of `sys.modules`."""
    import inspect

    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or "importlib" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not {"modules", "reload"}.isdisjoint(frame.f_code.co_names)


def _is_copy(found: str, file: str) -> bool:
    """Whether the driver's folder is out of reach, and this machine has the module elsewhere."""
    same_name = os.path.basename(found) == os.path.basename(file)
    return same_name and not _is_readable(os.path.dirname(file))


def store(folder: str, snapshot: bytes) -> str:
    """Leave a snapshot and this file in a private folder, and return the path of that copy."""
    with open(__file__, "rb") as own:
        contents = {_IMPORTER_FILE: own.read(), _SNAPSHOT_FILE: snapshot}
    for name, content in contents.items():
        path = os.path.join(folder, name)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
    return os.path.join(folder, _IMPORTER_FILE)


def use_stored() -> Importer:
    """In a copy that `store` made: import from the snapshot beside it."""
    importer = Importer(for_calls=False)
    with open(os.path.join(os.path.dirname(__file__), _SNAPSHOT_FILE), "rb") as file:
        importer.use(file.read())
    return importer
