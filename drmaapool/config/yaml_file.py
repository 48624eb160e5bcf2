"""One YAML file of dask's configuration, with each value as typed and the line it is on."""

from __future__ import annotations

import os
import re
from typing import Any

import yaml

from drmaapool.config.settings import KEY, Setting, with_underscores
from drmaapool.errors import ConfigError
from drmaapool.limits import LONGEST_TEXT, MOST_DEPTH, MOST_VALUES, past_limit

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """Stops at the limits. An alias counts as all that it stands for."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text)
        self._path = path
        self._values = self._depth = self._deepest = 0
        self._extents: dict[str, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        where = f"{self._path}, line {event.start_mark.line + 1}: the file"
        if len(getattr(event, "value", "")) > LONGEST_TEXT:
            raise past_limit(where, f"a string of more than {LONGEST_TEXT:,} characters")
        values, depth = 1, 1
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor in self.anchors:
            if event.anchor not in self._extents:
                raise ConfigError(f"{where} uses *{event.anchor} inside its own definition.")
            values, depth = self._extents[event.anchor]
        values_before, deepest_before = self._values, self._deepest
        self._values, self._deepest = self._values + values, self._depth + depth
        if self._values > MOST_VALUES:
            raise past_limit(where, f"more than {MOST_VALUES:,} values, with aliases written out")
        if self._deepest > MOST_DEPTH:
            raise past_limit(where, f"more than {MOST_DEPTH} levels of nesting")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._extents[event.anchor] = self._values - values_before, self._deepest - self._depth
        self._deepest = max(self._deepest, deepest_before)
        return node


def parse_file(text: str, path: str) -> tuple[Setting, Any]:
    """What the file has under our key: as typed, and as dask will have read it."""
    try:
        loader = _Loader(text, path)
        node = loader.get_single_node()
        top = _setting(node, path, 1).value  # First, since the next step resolves `<<` in place.
        converted: Any = node and loader.construct_document(node)
    except ConfigError:
        raise
    except Exception as error:  # PyYAML lets through whatever a tag's conversion raises.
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
    seen = set()
    for key, value in node.value:
        setting = _setting(value, path, key.start_mark.line + 1)
        if key.tag == _MERGE:
            for base in setting.value if isinstance(setting.value, list) else [setting.value]:
                for name, each in base.items() if isinstance(base, dict) else ():
                    inherited.setdefault(name, each)
        elif not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{setting.source}: a name cannot be a list or a mapping.")
        elif with_underscores(key.value) in seen:
            raise ConfigError(f"{setting.source}: `{key.value}` is given twice. Keep one.")
        elif key.value == "prologue" and _is_run_together(key, value):
            raise ConfigError(
                f"{setting.source}: YAML joins the lines of this `prologue` into one command. "
                'Start each with "- ", or write `prologue: |` above them.'
            )
        else:
            own[key.value] = setting
            seen.add(with_underscores(key.value))
    return {k: each for k, each in inherited.items() if with_underscores(k) not in seen} | own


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
    message = f"{path}, line {number}: this is not valid YAML ({problem}).\n    {line[:200]}"
    # YAML may fail some lines after the bad character, which an editor does not show.
    for earlier, content in enumerate(text.split("\n")[:number], 1):
        if re.search(r"^ *[\t\xa0]|[:-][\t\xa0]", content):
            return f"{message}\nUse plain spaces in line {earlier}, not tabs or no-break spaces."
    return message
