"""One YAML file of dask's configuration, with each value as typed and the line it is on."""

from __future__ import annotations

import os
import re
from typing import Any

import yaml

from drmaapool.errors import ConfigError
from drmaapool.settings import KEY, Setting, spelt_in

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


def parse_file(text: str, path: str) -> tuple[Setting, Any]:
    """What the file has under our key: as typed, and as dask will have read it."""
    try:
        converted = yaml.safe_load(text)
        top = _setting(yaml.compose(text, yaml.SafeLoader), path, 1).value
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(_explain(error, text, path)) from None
    if top is None:
        return Setting(None, path), None
    if os.path.splitext(os.path.basename(path))[0].lower() == KEY:
        _check_nothing_is_outside(top, path)
    if not isinstance(top, dict) or KEY not in top:
        return Setting(None, path), None
    return top[KEY], converted[KEY]


def _check_nothing_is_outside(top: object, path: str) -> None:
    """A setting that lost its indentation would otherwise be dropped in silence."""
    advice = f"Start the file with `{KEY}:`, and indent the settings under it with plain spaces."
    if not isinstance(top, dict) or KEY not in top:
        raise ConfigError(f"{path} has no `{KEY}:` section. {advice}")
    for name, setting in top.items():
        is_ours = name in ("profiles", "env", "backend-options", "backend_options")
        if name != KEY and (is_ours or name != name.strip() or not isinstance(setting.value, dict)):
            raise ConfigError(f"{setting.source}: {name!r} is outside `{KEY}:`. {advice}")


def _setting(node: yaml.Node | None, path: str, line: int) -> Setting:
    source = f"{path}, line {line}"
    if node is None or node.tag == _NULL:
        return Setting(None, source)
    if isinstance(node, yaml.MappingNode):
        return Setting(_mapping(node, path), source)
    if isinstance(node, yaml.SequenceNode):
        return Setting([_setting(item, path, line).value for item in node.value], source)
    return Setting(node.value, source)


def _mapping(node: yaml.MappingNode, path: str) -> dict[str, Setting]:
    inherited: dict[str, Setting] = {}
    own: dict[str, Setting] = {}
    for key, value in node.value:
        setting = _setting(value, path, key.start_mark.line + 1)
        if key.tag == _MERGE:
            for base in setting.value if isinstance(setting.value, list) else [setting.value]:
                inherited = base | inherited
        elif spelt_in(own, key.value) in own:
            raise ConfigError(f"{setting.source}: `{key.value}` is given twice. Keep one.")
        elif key.value == "prologue" and _is_run_together(key, value):
            raise ConfigError(
                f"{setting.source}: YAML joins the lines of this `prologue` into one command. "
                'Start each with "- ", or write `prologue: |` above them.'
            )
        else:
            own[key.value] = setting
    return {name: each for name, each in inherited.items() if spelt_in(own, name) not in own} | own


def _is_run_together(key: yaml.Node, value: yaml.Node) -> bool:
    """Whether bare lines stand under a key. One long line that was wrapped starts beside it."""
    bare = isinstance(value, yaml.ScalarNode) and not value.style
    return bare and key.start_mark.line < value.start_mark.line < value.end_mark.line


def _explain(error: Exception, text: str, path: str) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        number, problem = error.problem_mark.line + 1, str(error.problem)
        if error.context_mark and error.context_mark.line + 1 != number:
            problem += f", {error.context} from line {error.context_mark.line + 1}"
    elif isinstance(error, yaml.reader.ReaderError):
        number, problem = text.count("\n", 0, error.position) + 1, error.reason
    else:
        return f"{path} is not valid YAML: {error}."
    line = text.split("\n")[number - 1]
    message = f"{path}, line {number}: this is not valid YAML ({problem}).\n    {line}"
    # YAML may stumble only some lines after the character, which an editor does not show.
    for earlier, content in enumerate(text.split("\n")[:number], 1):
        if re.search(r"^ *[\t\xa0]|[:-][\t\xa0]", content):
            return f"{message}\nUse plain spaces in line {earlier}, not tabs or no-break spaces."
    return message
