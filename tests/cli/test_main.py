"""What all commands share: help, flags and how errors read."""

import re

import pytest

from drmaapool import __version__
from drmaapool.cli import build_parser, main
from drmaapool.cli.flags import flag, options_from
from drmaapool.config.options import SPECS, load_options
from tests.cli.running import drmaapool
from tests.scripts import run_script

pytestmark = pytest.mark.compat


def test_the_version_is_printed():
    assert drmaapool("--version").stdout == f"drmaapool {__version__}\n"


def test_help_imports_nothing_slow(here):
    script = """
        import sys
        from drmaapool.cli import build_parser
        build_parser().format_help()
        print(*sorted({"dask", "distributed", "yaml", "tqdm"} & set(sys.modules)))
    """
    assert run_script(here, script).stdout == "\n"


@pytest.mark.parametrize("command", ["doctor", "map"])
def test_every_option_is_a_flag(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert [name for name in SPECS if not re.search(rf"{flag(name)}\b", text)] == ["output"]


def test_flags_become_options():
    words = ["map", "-P3", "--memory", "1.5G", "--no-progress", "--env", "A=1 2", "--env=B="]
    words += ["--native=--exclusive", "--native", "-l a=b", "--prologue=x", "--prologue=y"]
    options = load_options(options_from(build_parser().parse_args(words)), for_pool=True)
    assert (options.processes, options.memory, options.progress) == (3, 1536 * 1024**2, False)
    assert options.env == {"A": "1 2", "B": ""}
    assert (options.native, options.prologue) == (("--exclusive", "-l", "a=b"), ("x", "y"))


@pytest.mark.parametrize(
    ("words", "operands"),
    [
        ("-P 2 echo a b", "echo a b"),
        ("echo -P 2 a --retries 1 b", "echo a b"),
        ("echo a -P 2 -- -b -- --retries", "echo a -b -- --retries"),
        ("-P 2 -- echo -P", "echo -P"),
    ],
)
def test_flags_may_stand_among_the_items(words, operands):
    args = build_parser().parse_args(["map", *words.split()])
    assert args.operands == operands.split()
    assert options_from(args)["processes"] == "2"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "doctor"),
        (["map"], "Give a command"),
        (["map", "echo", "a", "--memory=4096"], "--memory='4096'"),
        (["map", "echo", "a", "--mem=4G"], "there is no flag --mem"),
        (["map", "echo", "a", "--native", "--exclusive"], "--native=--exclusive"),
        (["map", "echo", "a", "--backend=slrum"], "Did you mean 'slurm'"),
        (["map", "gzip", "{}", "a"], "in quotes"),
        (["map", "echo 'a", "b"], "No closing quotation"),
        (["map", "echo", "a", "--items=list"], "both --items and items"),
        (["map", "echo", "--items=absent"], "absent: No such file"),
        (["cluster", "--workers=3", "--max-workers=2"], "less than --workers"),
        (["cluster", "--retries=1"], "--retries"),
        (["doctor", "--timeout=soon"], "--timeout='soon'"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(here, capsys, words, said):
    try:
        status = main(words)
    except SystemExit as ending:
        status = ending.code
    assert status == 2
    assert said in capsys.readouterr().err
    assert list(here.iterdir()) == []
