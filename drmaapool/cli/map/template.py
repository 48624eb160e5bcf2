"""Reading the command as it was typed: which arguments to run, and where the item goes.

The item is never pasted into shell code. Such code refers to a variable that holds the item.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple

from drmaapool.cli.map.command import ITEM_VARIABLE, SLOT, Command
from drmaapool.errors import ConfigError

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "ash")
_SPECIAL = "|&;<>()$`*?[~#{\n"
_ARITHMETIC = "(("
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", _ARITHMETIC: "))"}
_REFERENCES = {
    "'": f"'\"${ITEM_VARIABLE}\"'",
    '"': f"${{{ITEM_VARIABLE}}}",
    _ARITHMETIC: f"${{{ITEM_VARIABLE}}}",
}
# Unlike `[`, `[[` evaluates both sides of a comparison of numbers.
_OPERATOR = r"\s+-(eq|ne|lt|le|gt|ge)\s+"
_COMPARISON = re.compile(rf"\[\[((?!\]\]).)*({SLOT}\S*{_OPERATOR}|{_OPERATOR}\S*{SLOT})", re.DOTALL)


class _Script(NamedTuple):
    """Shell code that refers to the item, whether it needs a shell, and if it does sums on it."""

    code: str
    needs_shell: bool
    computes: bool


def parse_command(text: str, placeholder: str) -> Command:
    """The command that ``text`` spells. Without a placeholder, the item is its last argument."""
    if not text.strip() or not placeholder:
        raise ConfigError("Neither the command nor the placeholder may be empty.")
    marked = text.strip().replace(placeholder, SLOT)
    if SLOT not in marked:
        marked += f" {SLOT}"
    script = _scan(marked)
    try:
        words = shlex.split(marked)
    except ValueError as error:
        if not script.needs_shell:
            raise ConfigError(f"The command cannot be split into words: {error}.") from None
        words = marked.split()  # bash knows more ways to quote, and will be the judge.
    inner = _inner_scripts(words)
    if script.needs_shell or re.match(r"\w+=", marked):
        if inner:
            raise ConfigError(
                f"{placeholder} inside `sh -c '...'` would make shell code of each item. "
                f"Pass it as an argument: sh -c '... \"$1\"' sh {placeholder}"
            )
        return Command(text, (), script.code, in_variable=True, computes=script.computes)
    scripts = {at: _scan(words[at]) for at in inner}
    arguments = tuple(scripts[at].code if at in scripts else word for at, word in enumerate(words))
    fallback = _scan(shlex.join(arguments).replace(f"'{SLOT}'", SLOT)).code
    computes = any(each.computes for each in scripts.values())
    return Command(text, arguments, fallback, in_variable=bool(scripts), computes=computes)


def _inner_scripts(words: list[str]) -> list[int]:
    """The positions of the words that hold the item and that a shell's ``-c`` would run."""
    positions = []
    in_shell = awaits_script = False
    for at, word in enumerate(words):
        if awaits_script and not word.startswith("-"):
            in_shell = awaits_script = False
            if SLOT in word:
                positions.append(at)
        elif in_shell and re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", word):
            awaits_script = True
        elif os.path.basename(re.split(r"[|&;(`]", word)[-1]) in _SHELLS:
            in_shell = True
        elif not word.startswith("-") and words[at - 1][-1:] not in ("o", "O"):
            in_shell = False  # A script's name, and not the value of `-o`.
    return positions


def _scan(marked: str) -> _Script:
    """Put a reference to the item in each slot, spelt for the quotes that the slot is in."""
    code = ""
    nesting = [""]
    needs_shell = False
    computes = bool(_COMPARISON.search(marked))
    at = 0
    while at < len(marked):
        inside, token = nesting[-1], marked[at]
        if token == SLOT:
            code += _REFERENCES.get(inside, f'"${ITEM_VARIABLE}"')
            computes |= _ARITHMETIC in nesting
            at += 1
            continue
        if inside and marked.startswith(_CLOSERS[inside], at):
            token = _CLOSERS[nesting.pop()]
        elif inside == "'":
            pass
        elif token == "\\" and marked[at + 1 : at + 2] == SLOT:
            at += 1
            continue
        elif token == "\\":
            token = marked[at : at + 2]
            needs_shell |= token[1:] in ("$", "`", "\n")  # shlex would keep the backslash.
        else:
            needs_shell |= token in ("$`" if inside == '"' else _SPECIAL)
            openers = r"\$\(\(?|`" if inside == '"' else r"\$?\(\(?|[`'\"]"
            if opener := re.match(openers, marked[at:]):
                token = opener[0]
                nesting.append(token.removeprefix("$"))
        code += token
        at += len(token)
    return _Script(code, needs_shell, computes)
