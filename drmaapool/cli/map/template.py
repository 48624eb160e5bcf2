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
_SEPARATORS = frozenset(";|&(")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([^\s'"<>;|&()]+)""")


class _Script(NamedTuple):
    """Shell code that refers to the item.

    Attributes:
        computes: Whether it does sums on the item.
        takes_argument: Whether a word after it would be an argument of its last command.
    """

    code: str
    needs_shell: bool
    computes: bool
    takes_argument: bool


def parse_command(text: str, placeholder: str) -> Command:
    """The command that ``text`` spells. Without a placeholder, the item is its last argument."""
    if not text.strip() or not placeholder:
        raise ConfigError("Neither the command nor the placeholder may be empty.")
    marked = text.strip().replace(placeholder, SLOT)
    if SLOT not in marked:
        if not _scan(marked).takes_argument:
            raise ConfigError(
                "The item cannot be added to this command as its last argument. "
                f"Put {placeholder} where the item goes."
            )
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
    delimiters: list[str] = []
    at, token, prose_end = 0, " ", -1
    while at < len(marked):
        starts_word = token.isspace() or token in _SEPARATORS
        inside, token = nesting[-1], marked[at]
        in_code = inside in ("", "(") and _ARITHMETIC not in nesting
        if in_code and (opened := _HERE_DOCUMENT.match(marked, at)):
            delimiters.append(opened[1])
        if token == SLOT:
            code += _REFERENCES.get(inside, f'"${ITEM_VARIABLE}"')
            computes |= _ARITHMETIC in nesting
            at += 1
            continue
        # In a comment and in a here-document, quotes are only text.
        if in_code and token == "#" and starts_word:
            token = marked[at:].partition("\n")[0].replace(SLOT, " ")
            needs_shell, prose_end = True, at + len(token)
        elif in_code and token == "\n" and delimiters:
            token = _here_document(marked[at:], delimiters.pop(0))
            prose_end = at + len(token)
        elif inside and marked.startswith(_CLOSERS[inside], at):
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
    return _Script(code, needs_shell, computes, token not in _SEPARATORS and at != prose_end)


def _here_document(rest: str, delimiter: str) -> str:
    """The start of ``rest``, through the line that closes the document."""
    closing = re.search(rf"\n\t*{re.escape(delimiter)}$", rest, re.MULTILINE)
    text = rest[: closing.end()] if closing else rest
    if SLOT in text:
        raise ConfigError(
            "The item cannot stand in a here-document. Start the command with `item={};` and "
            "write $item there."
        )
    return text
