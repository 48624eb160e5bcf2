"""Building HTML in which text stays text, and the style sheet that it all shares."""

from __future__ import annotations

import html
import re
import time
from collections.abc import Iterable

from drmaapool.system.terminal import ESCAPE_SEQUENCE

# A lone surrogate, as in a file name that is not UTF-8, cannot be sent to the browser.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


class Html(str):
    """Markup. Any other string that goes into a `tag` is escaped."""

    __slots__ = ()


def join(parts: Iterable[object]) -> Html:
    return Html("".join(part if isinstance(part, Html) else _escape(part) for part in parts))


def tag(selector: str, *children: object, **attributes: object) -> Html:
    """An element. ``"td.dim.number"`` is a ``td`` of the classes ``dp-dim`` and ``dp-number``."""
    name, *classes = selector.split(".")
    if classes:
        attributes = {"class": " ".join(f"dp-{each}" for each in classes), **attributes}
    spelt = "".join(f' {key}="{_escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{spelt}>{join(children)}</{name}>")


def card(*children: object) -> Html:
    # Jupyter would typeset whatever stands between two dollar signs.
    return tag("div", *children, **{"class": "dp dp-card tex2jax_ignore mathjax_ignore"})


def still(picture: Html) -> Html:
    """The picture, under a line that says it is one."""
    label = f"A still picture from {time.strftime('%Y-%m-%d %H:%M %Z')}."
    return join([tag("div", tag("div.dim", label), **{"class": "dp"}), picture])


def row(*children: object) -> Html:
    """One line of a ``div.grid``. Not a table, which every notebook styles in its own way."""
    return tag("div.row", *children)


def state(name: str, text: object) -> Html:
    """Text behind a dot in the colour of a job's state."""
    return tag("span.state", tag(f"span.dot.{name}"), text, " ")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _escape(value: object) -> str:
    text = re.sub(r"\r\n?", "\n", ESCAPE_SEQUENCE.sub("", str(value)))
    return html.escape(_UNPRINTABLE.sub("\ufffd", text))


# Greys are translucent and accents are mid-tones, so that one sheet suits every theme.
STYLE = """<style>
.dp { --dp-line: rgba(128,128,128,.28); --dp-wash: rgba(128,128,128,.11); --dp-blue: #3d84d6;
  --dp-red: #dd5b52; --dp-mono: var(--jp-code-font-family, monospace);
  font: 13px/1.5 var(--jp-ui-font-family, system-ui, sans-serif);
  color: var(--jp-ui-font-color1, inherit); font-variant-numeric: tabular-nums; }
.dp.dp-card { box-sizing: border-box; width: 100%; max-width: 740px; margin: 2px 0;
  padding: 12px 16px; border: 1px solid var(--dp-line); border-radius: 8px;
  container-type: inline-size; }
.dp .dp-head { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 10px; }
.dp .dp-head > b { font-size: 15px; font-weight: 600; }
.dp .dp-end { margin-left: auto; }
.dp .dp-dim { opacity: .7; }
.dp .dp-bad { color: var(--dp-red); }
.dp .dp-number { text-align: right; white-space: nowrap; }
.dp .dp-code { font: 12px/1.6 var(--dp-mono); }
.dp .dp-clip { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.dp .dp-part { margin-top: 10px; padding-top: 10px; border-top: 1px solid var(--dp-line); }
.dp .dp-grid { display: grid; gap: 3px 14px; align-items: baseline; overflow-wrap: anywhere; }
.dp .dp-row { display: contents; }
.dp .dp-wide { grid-column: 1 / -1; }
.dp .dp-maps { grid-template-columns: fit-content(30%) minmax(60px, 1fr) auto auto; }
.dp .dp-jobs { grid-template-columns: max-content minmax(0, 1fr) fit-content(35%); }
.dp .dp-failures { grid-template-columns: max-content fit-content(25%) minmax(0, 1fr) auto; }
.dp .dp-bar { display: flex; align-self: center; height: 6px; border-radius: 3px;
  overflow: hidden; background: var(--dp-line); }
.dp .dp-state { white-space: nowrap; }
.dp .dp-dot { display: inline-block; width: 8px; height: 8px; margin-right: 7px;
  border-radius: 50%; }
.dp .dp-running { background: #36a269; }
.dp .dp-pending { background: #dba032; }
.dp .dp-failed { background: var(--dp-red); }
.dp .dp-active { background: var(--dp-blue); }
.dp .dp-past { background: var(--dp-blue); opacity: .4; }
.dp .dp-done, .dp .dp-cancelled, .dp .dp-unknown { background: #8d949c; }
.dp .dp-notice { margin-top: 10px; padding: 6px 10px; border-left: 3px solid var(--dp-red);
  background: var(--dp-wash); white-space: pre-wrap; overflow-wrap: anywhere; }
.dp details { margin-top: 6px; }
.dp summary { cursor: pointer; }
.dp.dp .dp-log { margin: 6px 0 0; }
.dp.dp .dp-log:first-child { margin-top: 12px; }
.dp.dp .dp-log [class*="Collapse-"] { padding: 0; border: 0; background: none; color: inherit;
  font-weight: inherit; box-shadow: none; }
.dp.dp.dp pre { margin: 10px 0 0; padding: 8px 10px; max-height: 260px; overflow: auto;
  border-radius: 5px; background: var(--dp-wash); color: inherit; font: 12px/1.5 var(--dp-mono);
  white-space: pre-wrap; word-break: normal; overflow-wrap: anywhere; }
.dp .dp-timeline { display: grid; grid-template-columns: fit-content(30%) minmax(0, 1fr);
  column-gap: 12px; }
.dp.dp.dp svg { display: block; width: 100%; max-width: none; margin: 0; }
.dp .dp-axis { position: relative; height: 20px; grid-column: 2; font-size: 11px; }
.dp .dp-axis > span { position: absolute; top: 3px; white-space: nowrap; }
.dp .dp-legend { display: flex; flex-wrap: wrap; gap: 0 14px; margin-top: 4px; font-size: 12px; }
.dp .dp-legend .dp-dot { width: 12px; border-radius: 2px; }
.dp .widget-html, .dp .widget-html > .widget-html-content { margin: 0; font: inherit;
  min-width: 0; }
.dp .dp-controls { flex-flow: row wrap; align-items: center; gap: 6px; overflow: visible; }
.dp .dp-controls > * { margin: 0; }
.dp .dp-controls .widget-text { width: 64px; }
.dp .dp-controls > .dp-controls { margin-right: 12px; }
.dp .dp-controls > .dp-end { margin-left: auto; }
.dp .dp-fields { grid-template-columns: repeat(auto-fill, minmax(150px, 1fr)); gap: 8px 12px; }
.dp .dp-fields > * { flex-direction: column; align-items: stretch; width: auto; height: auto;
  margin: 0; }
.dp.dp .dp-fields .widget-label { width: auto; height: auto; margin: 0 0 2px; text-align: left;
  font-size: 12px; line-height: 1.5; opacity: .7; }
.dp.dp .dp-fields :is(input, select, textarea) { flex: none; width: 100%; }
.dp.dp .dp-fields :is(input, select) { height: 28px; }
.dp.dp .dp-fields textarea { font: 12px/1.5 var(--dp-mono); resize: vertical; }
.dp.dp :is(input, select, textarea) { border: 1px solid var(--dp-line); border-radius: 5px; }
.dp.dp select { appearance: auto; background-image: none; padding: 0 4px; }
.dp.dp ::placeholder { color: inherit; opacity: .5; }
.dp.dp .jupyter-button { width: auto; padding: 1px 12px 0; border-radius: 5px;
  box-shadow: none; }
.dp.dp .jupyter-button.mod-primary { background: #2f6fba; color: #fff; }
.dp.dp a { color: var(--jp-content-link-color, var(--dp-blue)); }
@container (max-width: 520px) {
  .dp :is(.dp-maps, .dp-jobs) { grid-template-columns: minmax(0, 1fr); row-gap: 6px; }
  .dp :is(.dp-maps, .dp-jobs) > .dp-row { display: flex; flex-wrap: wrap; gap: 0 14px; }
  .dp .dp-row > .dp-bar { flex: 1 0 calc(100% - 134px); margin: 6px 0; }
  .dp .dp-maps .dp-code { width: 120px; }
  .dp .dp-maps .dp-number { text-align: left; white-space: normal; } }
/* After a still picture comes the output of its widget, which holds an error if that is gone. */
.jp-OutputArea-child:has(> * > .dp-still) + :has(> .lm-Panel):not(:has(.dp)) { display: none; }
/* Jupyter gives each widget this class, and an icon, when the kernel restarts. */
.dp .dp-disconnected, .dp.jupyter-widgets-disconnected .dp-controls { display: none; }
.dp.jupyter-widgets-disconnected .dp-disconnected { display: block; font-weight: 600; }
:is(.dp, .dp *).jupyter-widgets-disconnected::before { content: none; }
</style>"""
