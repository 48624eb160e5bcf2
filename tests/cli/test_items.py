"""Lists of items as people save them."""

import os

import pytest

from drmaapool import ConfigError
from drmaapool.cli.map.items import parse_items
from tests.cli.running import drmaapool

ITEMS = ["a.dat", "two words", " indented", 'Zoë\'s "best"', "星\u2028x", "# 1"]
TEXT = "\n".join(ITEMS) + "\n"
WINDOWS = TEXT.replace("\n", "\r\n")
SAVED = {
    "plain": TEXT.encode(),
    "crlf": WINDOWS.encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no last newline": TEXT[:-1].encode(),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n\n")).encode(),
    "trailing blanks": TEXT.replace("\n", " \t\xa0\n").encode(),
    "ctrl-z": WINDOWS.encode() + b"\x1a",
    "joined files": b"".join(f"{item}\n".encode("utf-8-sig") for item in ITEMS),
    **{
        f"marked {name}": f"\ufeff{WINDOWS}".encode(name)
        for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_items(form):
    assert parse_items(SAVED[form], "list", null=False) == ITEMS


@pytest.mark.parametrize("data", [b"", b"\n\r\n", b"\xff\xfe"])
def test_a_list_may_be_empty(data):
    assert parse_items(data, "list", null=False) == []


def test_zero_bytes_separate_exact_items():
    assert parse_items(b"a\nb \0\xff\0", "list", null=True) == ["a\nb ", os.fsdecode(b"\xff")]


def test_a_list_does_not_depend_on_the_locale():
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = ["map", "--backend=local", "-P1", "echo"]
    result = drmaapool(*words, text=False, input="Zoë\n".encode(), env=os.environ | ascii_only)
    assert (result.stdout, result.stderr) == ("Zoë\n".encode(), b"")


def test_an_odd_name_of_a_real_file_is_kept(here):
    names = [os.fsdecode(b"caf\xe9"), "space "]
    for name in names:
        (here / name).touch()
    assert parse_items(b"caf\xe9\nspace \n", "list", null=False) == names


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("a\ncafé\n".encode("cp1252"), "list, line 2.*not UTF-8"),
        (b"./a.dat\0./b.dat\0", "--null"),
        (b"a\0b\0c\0", "--null"),
        (TEXT.encode("utf-16-le"), "byte-order mark.*save it as UTF-8"),
        (TEXT.encode("utf-16-be"), "byte-order mark.*save it as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "damaged UTF-16"),
    ],
)
def test_what_would_be_a_guess_is_refused(data, said):
    with pytest.raises(ConfigError, match=said):
        parse_items(data, "list", null=False)
