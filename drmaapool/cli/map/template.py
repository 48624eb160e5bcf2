"""Reading the command as it was typed: which arguments to run, and where the item goes.

The item is never pasted into shell code. Such code refers to a variable that holds the item.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import NamedTuple

from drmaapool.cli.map.command import Command
from drmaapool.cli.map.placeholders import SLOT, WHOLE, mark, slots_in, variable_of
from drmaapool.errors import ConfigError

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "ash")
_SPECIAL = "|&;<>()$`*?[~#{\n"
_ARITHMETIC = "(("
_CLOSERS = {"'": "'", '"': '"', "`": "`", "(": ")", _ARITHMETIC: "))"}
_REFERENCES = {"'": "'\"$%s\"'", '"': "${%s}", _ARITHMETIC: "${%s}"}
# Unlike `[`, `[[` evaluates both sides of a comparison of numbers.
_OPERATOR = r"\s+-(eq|ne|lt|le|gt|ge)\s+"
_COMPARISON = rf"(?s)\[\[((?!\]\]).)*({{0}}\S*{_OPERATOR}|{_OPERATOR}\S*{{0}})"
_SEPARATORS = frozenset(";|&(")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?[ \t]*['"\\]?([^\s'"<>;|&()]+)""")


class _Script(NamedTuple):
    """Shell code that refers to the item.

    Attributes:
        computed: The slots on which it does arithmetic.
        takes_argument: Whether a word after it would be an argument of its last command.
    """

    code: str
    needs_shell: bool
    computed: frozenset[str]
    takes_argument: bool


def parse_command(text: str, placeholder: str, *, parts: bool = False) -> Command:
    """Parse ``text``. Without a placeholder, the item is its last argument.

    Args:
        parts: Whether there are also placeholders for the parts of a path.
    """
    if not text.strip() or not placeholder:
        raise ConfigError("Neither the command nor the placeholder may be empty.")
    marked = mark(text.strip(), placeholder, parts=parts)
    if SLOT not in marked:
        if not _scan(marked).takes_argument:
            raise ConfigError(
                "The item cannot be added to this command as its last argument. "
                f"Put {placeholder} where the item goes."
            )
        marked += f" {WHOLE}"
    script = _scan(marked)
    try:
        words = shlex.split(marked)
    except ValueError as error:
        if not script.needs_shell:
            raise ConfigError(f"The command cannot be split into words: {error}.") from None
        words = marked.split()  # bash has more ways to quote, and reports real errors.
    inner = _inner_scripts(words)
    if script.needs_shell or re.match(r"\w+=", marked):
        if inner:
            raise ConfigError(
                f"{placeholder} inside `sh -c '...'` would make shell code of each item. "
                f"Pass it as an argument: sh -c '... \"$1\"' sh {placeholder}"
            )
        return Command(text, marked, (), script.code, in_variable=True, computed=script.computed)
    scripts = {at: _scan(words[at]) for at in inner}
    arguments = tuple(scripts[at].code if at in scripts else word for at, word in enumerate(words))
    fallback = _scan(shlex.join(arguments)).code
    computed = frozenset(slot for each in scripts.values() for slot in each.computed)
    return Command(text, marked, arguments, fallback, in_variable=bool(scripts), computed=computed)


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
    computed = {slot for slot in slots_in(marked) if re.search(_COMPARISON.format(slot), marked)}
    delimiters: list[str] = []
    at, token, prose_end = 0, " ", -1
    while at < len(marked):
        starts_word = token.isspace() or token in _SEPARATORS
        inside, token = nesting[-1], marked[at]
        in_code = inside in ("", "(") and _ARITHMETIC not in nesting
        if in_code and (opened := _HERE_DOCUMENT.match(marked, at)):
            delimiters.append(opened[1])
        if token == SLOT:
            slot = marked[at : at + len(WHOLE)]
            code += _REFERENCES.get(inside, '"$%s"') % variable_of(slot)
            if _ARITHMETIC in nesting:
                computed.add(slot)
            at += len(slot)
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
    takes_argument = token not in _SEPARATORS and at != prose_end
    return _Script(code, needs_shell, frozenset(computed), takes_argument)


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
