"""The few widgets that the panel and the form share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets

from drmaapool.errors import Error
from drmaapool.notebook.clicks import clicks
from drmaapool.notebook.markup import tag


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(f"dp-{name}")
    return widget


def card(*children: Any) -> Any:
    widget = styled(ipywidgets.VBox(children), "card").add_class("dp")
    clicks().answer(widget)
    return widget


def controls(*children: Any) -> Any:
    return styled(ipywidgets.HBox(children), "controls")


def button(text: str, tooltip: str, action: Callable[[], object], notice: Any) -> Any:
    """A button that acts at once or not at all, and puts its errors in ``notice``."""

    def click(_: object) -> None:
        with errors_to(notice):
            if clicks().delayed:
                raise Error(f"{text} was pressed while a cell ran, and did nothing.")
            action()

    widget = ipywidgets.Button(description=text, tooltip=tooltip)
    widget.on_click(click)
    return widget


def show(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


@contextlib.contextmanager
def errors_to(notice: Any) -> Iterator[None]:
    """Put an error on the page. Raised in a widget's callback, it would be seen by no one."""
    notice.value = ""
    try:
        yield
    except Exception as error:
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        notice.value = tag("div.notice", text, role="alert")
