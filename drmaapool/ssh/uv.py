"""Getting uv at a site, and running it with the package index that pip uses there."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
import subprocess
import sys

from drmaapool.errors import Error

# Shell lines that need `cache`, `version`, and `wanted`: that version or a program. They set
# `python`, and export UV. The site may have no Python that can run drmaapool yet.
FIND_UV_AND_PYTHON = r"""
get_uv() {
    mkdir -p "${cache%/*}" && mkdir -p -m 700 "$cache" || return
    draft=$(mktemp -d "$cache/uv.XXXXXX") || return
    for any in "$(command -v "$wanted" || command -v "python$wanted")" "$(command -v python3)"; do
        [ -n "$any" ] || continue
        "$any" -m pip --version > /dev/null 2>&1 ||
            { "$any" -m venv --clear "$draft/venv" && any=$draft/venv/bin/python; } || continue
        "$any" -m pip install --quiet --disable-pip-version-check --no-user --only-binary :all: \
            --target "$draft/target" uv && mv -f "$draft/target/bin/uv" "$cache/uv" && break
    done
    rm -rf "$draft"
    [ -x "$cache/uv" ]
}
for uv in "$(type -P uv)" ~/.local/bin/uv ~/.cargo/bin/uv "$cache/uv"; do
    [ -x "$uv" ] && break
done
[ -x "$uv" ] || get_uv || {
    echo "There is no uv here, and pip could not get it. Copy the program uv to ~/.local/bin."
    exit 1
}
find_python() { python=$("$uv" python find --system --no-project "$wanted"); }
case $wanted in
    "$version") find_python 2> /dev/null ||
        { UV_PYTHON_INSTALL_BIN=0 "$uv" python install "$wanted" && find_python; } ;;
    *) python=$(command -v "$wanted") && "$python" -V 2>&1 | grep -qF "Python $version." || {
        echo "$wanted is no Python $version here. Name one that is, or leave out \`python\`."
        exit 1
    } ;;
esac || {
    echo "There is no Python $version here, and uv cannot get one. Load its module in your"
    echo "login script, or name it with --python."
    exit 1
}
export UV=$uv
"""

_PIP_TO_UV = {
    "index-url": ("UV_INDEX_URL", " "),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
}
_UV_SOURCES = {"UV_CONFIG_FILE", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_FIND_LINKS"}
# Such a failure says nothing about the package that met it.
_NOT_THE_PACKAGE = re.compile(
    r"No space left|quota exceeded|error sending request|Request failed after|network timeout"
    r"|HTTP status server error|Too Many Requests|401 Unauthorized|403 Forbidden",
    re.IGNORECASE,
)


class Uv:
    """The uv that `FIND_UV_AND_PYTHON` found, for a new environment in ``folder``."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._environ = dict(os.environ)
        self._flags: list[str] = []
        if not _has_own_settings():
            self._follow_pip(_pip_settings())
        if failure := self._run("venv", "--no-project", "--python", sys.executable, folder):
            raise Error(f"uv could not make an environment in {folder}:\n{failure}")

    def install(self, requirements: list[str], overrides: list[str] | None = None) -> str:
        """Install these, and return what uv said if it failed.

        With ``overrides``, install their dependencies too, in the versions that those allow.
        """
        flags = ["--no-deps"]
        if overrides is not None:
            # A name, and no path: uv takes a blank in this argument for the start of another.
            flags = ["--override", "overrides.txt"]
            with open(os.path.join(self._folder, flags[1]), "w") as file:
                file.write("\n".join(overrides))
        python = os.path.join(self._folder, "bin", "python")
        words = ["pip", "install", "--python", python, *flags, *self._flags, "-r", "-"]
        return self._run(*words, text="\n".join(requirements))

    def _run(self, *words: str, text: str = "") -> str:
        result = subprocess.run(
            [os.environ["UV"], "--quiet", "--color=never", *words],
            input=text.encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._folder,
            env=self._environ,
        )
        if not result.returncode:
            return ""
        said = result.stdout.decode(errors="replace").strip()
        if _NOT_THE_PACKAGE.search(" ".join(said.split())):
            raise Error(
                f"uv failed:\n{said}\nIt needs room in {os.path.dirname(self._folder)}, and a "
                "package index that answers the login node and accepts its credentials. Nothing "
                "was changed: try again, or leave out a package that cannot be fetched with "
                "--without."
            )
        return said or f"uv ended with status {result.returncode}"

    def _follow_pip(self, settings: dict[str, str]) -> None:
        for name, (variable, separator) in _PIP_TO_UV.items():
            if words := settings.get(name, "").split():
                self._environ.setdefault(variable, separator.join(words))
        if "extra-index-url" in settings:  # pip takes a version from whichever index has it.
            self._environ.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        if "cert" in settings:
            self._environ.setdefault("SSL_CERT_FILE", settings["cert"])
        if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            self._flags.append("--no-index")


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _has_own_settings() -> bool:
    """Whether uv has been told where packages come from."""
    for path in ("/etc/uv/uv.toml", os.path.join(_config_home(), "uv", "uv.toml")):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            if re.search(r"^[\s\[]*((no-)?index(-url)?|find-links)[\s\]=]", file.read(), re.M):
                return True
    return any(map(os.environ.get, _UV_SOURCES))


def _pip_settings() -> dict[str, str]:
    """What ``pip install`` would go by. uv reads none of it."""
    paths = ["/etc/xdg/pip/pip.conf", "/etc/pip.conf", os.path.expanduser("~/.pip/pip.conf")]
    paths += [f"{_config_home()}/pip/pip.conf", f"{sys.prefix}/pip.conf"]
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser()
    for path in [] if chosen == os.devnull else [*paths, chosen]:
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(path)
    pairs = [
        pair for part in ("global", "install") if part in parser for pair in parser.items(part)
    ]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}
