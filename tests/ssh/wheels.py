"""Wheels for a site to install with no network, and made-up packages for a driver to have."""

import json
import re
import zipfile

_PURE = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def _stem(name, version):
    return f"{re.sub(r'[-_.]+', '_', name).lower()}-{version}"


def _write(folder, stem, tag, files):
    """``files`` has the content of each by its name."""
    [info] = {name.partition("/")[0] for name in files if re.match(r"[^/]+\.dist-info/", name)}
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, content)


def repack(distribution, folder, programs=()):
    """Make a wheel of an installed distribution, with those of its programs that are named."""
    stem, files = _stem(distribution.name, distribution.version), {}
    for file in distribution.files:
        if not file.locate().exists():
            continue
        if ".." in file.parts:
            if file.name in programs:
                files[f"{stem}.data/scripts/{file.name}"] = file.read_binary()
        elif file.suffix != ".pyc" and file.name not in ("RECORD", "INSTALLER", "REQUESTED"):
            files[str(file)] = file.read_binary()
    if distribution.read_text("WHEEL") is None:  # It was installed by its setup.py.
        files = {name: content for name, content in files.items() if ".egg-info/" not in name}
        files[f"{stem}.dist-info/METADATA"] = distribution.read_text("PKG-INFO")
        files[f"{stem}.dist-info/WHEEL"] = _PURE
    tag = re.findall(r"^Tag: (\S+)", distribution.read_text("WHEEL") or _PURE, re.MULTILINE)[-1]
    _write(folder, stem, tag, files)


def _made_up(name, version, requires=()):
    info = f"{_stem(name, version)}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    return {
        f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": "Metadata-Version: 2.1\n" + "".join(f"{each}\n" for each in fields),
        f"{info}/WHEEL": _PURE,
    }


def offer(folder, name, version, requires=()):
    """Make a wheel of a package with one module, which holds its ``VERSION``."""
    _write(folder, _stem(name, version), "py3-none-any", _made_up(name, version, requires))


def install(folder, name, version, *, installer="pip", origin=None):
    """Put such a package in a folder of the module path. ``origin`` is its direct_url.json."""
    info = f"{_stem(name, version)}.dist-info"
    files = _made_up(name, version) | {f"{info}/INSTALLER": installer}
    if origin:
        files[f"{info}/direct_url.json"] = json.dumps(origin)
    (folder / info).mkdir(parents=True)
    for path, text in files.items():
        (folder / path).write_text(text)
