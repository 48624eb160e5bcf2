"""One version of one of the user's files."""

from __future__ import annotations

import contextlib
import functools
import marshal
import os
import sys
import warnings
from collections.abc import Iterator
from types import CodeType

from drmaapool.sources.importer import is_library, marshalled

_THIS_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")


def is_own(path: str) -> bool:
    """Whether a file, or a folder with a slash at its end, is the user's own."""
    return not is_library(path) and not path.startswith(_THIS_PACKAGE)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


class Source:
    """A file's text, and the code that this process has loaded from it.

    Attributes:
        text: ``None`` if the file was edited before it could be read.
        loaded: It need not be the text's code: Python may have taken a stale ``.pyc``.
    """

    def __init__(self, path: str, text: bytes | None, loaded: CodeType | None = None) -> None:
        self.path = path
        self.text = text
        self.loaded = loaded

    @classmethod
    def read(cls, path: str) -> Source | None:
        """What an import would read now; ``None`` if it cannot be read."""
        if source := cls.given(path):
            return source
        try:
            with open(path, "rb") as file:
                return cls(path, file.read())
        except OSError:
            return None

    @classmethod
    def given(cls, path: str) -> Source | None:
        """The file as it is in the snapshot that this process runs from, if it runs from one."""
        for finder in sys.meta_path:
            if file := hasattr(finder, "drmaapool_file") and finder.drmaapool_file(path):
                return cls(path, file[0], file[1] and marshal.loads(file[1]))
        return None

    @functools.cached_property
    def compiled(self) -> CodeType | None:
        """The text's code; ``None`` if it has none."""
        if self.text is not None:
            # The warnings are for whoever imports it.
            with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return compile(self.text, self.path, "exec", dont_inherit=True)
        return None

    @property
    def code(self) -> CodeType | None:
        return self.loaded or self.compiled

    @functools.cached_property
    def packed(self) -> tuple[bytes | None, bytes | None]:
        return self.text, marshalled(self.loaded) if self.loaded else None
