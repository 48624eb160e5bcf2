"""One command on one item: the item is one argument, and never code."""

import pickle
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drmaapool import ConfigError
from drmaapool.cli.map.command import CommandFailed
from drmaapool.cli.map.template import parse_command

HOSTILE = ["a  b", "*", "$(touch x)", "`touch x`", "'; touch x; '", '"; touch x; "', "\\", "{}", ""]
BRACKETING = [
    "printf '<%s>' {}",
    "printf '<%s>'",
    "printf '<%s>' '{}'",
    'printf %s "<{}>"',
    "printf '<%s>' {} | cat",
    "printf %s '<{}>' | cat",
    'printf %s "<{}>" && true',
    "true; printf '<%s>'",
    "printf %s \"$(printf '<%s>' {})\"",
    'printf %s "$(printf %s "<{}>")"',
    "printf %s \"`printf '<%s>' {}`\"",
    "(printf %s \\<{}\\>)",
    "A={} sh -c 'printf %s \"<$A>\"'",
    "builtin printf '<%s>' {}",
    "sh -c 'printf \"<%s>\" {}'",
    "env A=1 /bin/bash -o pipefail -ec 'printf %s \"<{}>\"'",
    "sh -c 'printf %s \"<$1>\"' sh {}",
    "# don't split {}\nprintf '<%s>' {} # it's one",
    "item={}; cat <<-END >/dev/null\n\tit's $item\n\tEND\nprintf '<%s>' {}",
]


def run(text, item, placeholder="{}"):
    return parse_command(text, placeholder)(item)


@pytest.mark.parametrize("text", BRACKETING)
def test_an_item_is_one_argument_wherever_it_stands(here, text):
    (here / "bait").touch()
    assert [run(text, item)[0].decode() for item in HOSTILE] == [f"<{item}>" for item in HOSTILE]
    assert [path.name for path in here.iterdir()] == ["bait"]


@settings(max_examples=60)
@given(st.sampled_from(BRACKETING), st.text(" \t\n'\"\\$`(){}[]*?~#&|;<>=!-aé"))
def test_any_item_comes_through_unchanged(text, item):
    assert run(text, item) == (f"<{item}>".encode(), b"")


@pytest.mark.parametrize("text", ["sh -c 'echo {}' | cat", 'true|bash -c "echo {}"'])
def test_an_item_that_would_be_code_is_refused(text):
    with pytest.raises(ConfigError, match="shell code of each item"):
        parse_command(text, "{}")


@pytest.mark.parametrize("text", ["true;", "true |", "true &&", "wc # lines", "cat <<E\nx\nE"])
def test_an_item_is_added_only_as_an_argument(text):
    with pytest.raises(ConfigError, match="where the item goes"):
        parse_command(text, "{}")


def test_a_here_document_takes_the_item_from_a_variable():
    with pytest.raises(ConfigError, match="here-document"):
        parse_command("cat <<END\nload {}\nEND", "{}")
    assert run("item={}; cat <<END\nload $item\nEND", "a b")[0] == b"load a b\n"
    assert run("cat <<<{}\necho $(( (1<<2) )) a#{} \\;", "b")[0] == b"b\n4 a#b ;\n"


def test_arithmetic_takes_only_numbers(here):
    assert run("echo $(( ({} + 1) * 2 )) {}", "20")[0] == b"42 20\n"
    assert run("[[ -n {} ]] && [ {} -gt 1 ] || echo no", "one")[0] == b"no\n"
    for text in ("echo $(( {} ))", "[[ {} -gt 1 ]]", "bash -c '[[ 1 -eq \"{}\" ]]'"):
        with pytest.raises(ValueError, match="no whole number"):
            run(text, "a[$(touch x)]")
    assert list(here.iterdir()) == []


def test_an_item_may_name_the_output_file(here):
    run("echo {} > {}.txt", "a b")
    assert (here / "a b.txt").read_text() == "a b\n"


def test_another_placeholder_frees_the_braces():
    assert run("echo {} @@", "a", "@@")[0] == b"{} a\n"


@pytest.mark.parametrize("ending", ["", " | cat"], ids=["direct", "shell"])
@pytest.mark.parametrize(
    ("item", "parts"),
    [
        ("a.txt", "a|a.txt|.|a"),
        ("d/a.tar.gz", "d/a.tar|a.tar.gz|d|a.tar"),
        ("d.e/a", "d.e/a|a|d.e|a"),
        ("/a.b", "/a|a.b|/|a"),
        ("a/b/", "a/b/||a|"),
        ("/", "/||/|"),
        ("d/.rc", "d/|.rc|d|"),
        ("a b/$(id) {/}.e", "a b/$(id) {/}|}.e|a b/$(id) {|}"),
    ],
)
def test_the_parts_of_a_path(item, parts, ending):
    text = "printf '%s|%s|%s|%s' {.} '{/}' \"{//}\" {/.}" + ending
    assert parse_command(text, "{}", parts=True)(item)[0].decode() == parts


def test_the_parts_of_a_path_are_text_unless_asked_for():
    assert run("echo {.} {/}", "d/a.b")[0] == b"{.} {/} d/a.b\n"
    assert parse_command("echo @ {} {/}", "@", parts=True)("d/a")[0] == b"d/a {} a\n"


def test_arithmetic_on_a_part_asks_only_that_part_to_be_a_number():
    command = parse_command("echo $(( {/.} + 1 )) {}; [[ {/.} -gt 1 ]]", "{}", parts=True)
    assert command("d/41.txt")[0] == b"42 d/41.txt\n"
    with pytest.raises(ValueError, match="no whole number"):
        command("1/a.1")
    assert command.shown("a\nb").startswith("# 'a\\nb' fails")


@pytest.mark.parametrize("text", [*BRACKETING, "x=; printf '<%s>' \"$x{}\"", "printf '<%s>' {}>&1"])
def test_the_command_that_is_shown_does_the_same(here, text):
    items = [*HOSTILE, "plain.txt", "2"]
    script = "\n".join(map(parse_command(text, "{}").shown, items))
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout
    assert printed == "".join(f"<{item}>" for item in items)
    assert list(here.iterdir()) == []


def test_a_script_needs_no_interpreter_line(here):
    (here / "script").write_text('echo "[$1]"')
    (here / "script").chmod(0o700)
    assert run("./script {}", "a b")[0] == b"[a b]\n"


def test_large_outputs_on_both_streams_are_whole():
    text = "head -c {} /dev/zero >&2; head -c {} /dev/zero; echo end > /dev/stderr"
    assert run(text, "3000000") == (bytes(3_000_000), bytes(3_000_000) + b"end\n")


def test_a_pipeline_ends_quietly_when_its_reader_does():
    assert run("yes {} | head -1", "a") == (b"a\n", b"")


@pytest.mark.parametrize(
    ("text", "ending", "said"),
    [
        ("echo why >&2; exit {}", "exit status 9", b"why"),
        ("no-such-program {}", "exit status 127", b"no-such-program: command not found"),
        ("kill -{} $$", "killed by SIGKILL", b""),
    ],
)
def test_a_failure_keeps_its_status_and_output(text, ending, said):
    with pytest.raises(CommandFailed) as caught:
        run(text, "9")
    failure = pickle.loads(pickle.dumps(caught.value))
    assert failure.ending == ending
    assert said in failure.stderr
    assert isinstance(failure, MemoryError) == ("SIGKILL" in ending)
