"""A widget in a cell, with the still picture that takes its place once the kernel is gone."""

from __future__ import annotations

import time
import uuid
from typing import Any

import ipywidgets
from IPython.display import publish_display_data

from drmaapool.notebook.cells import cells
from drmaapool.notebook.markup import STYLE, Html, still, tag

# The picture is renewed at most once in so many seconds.
_STILL_EVERY = 2.0
_DISCONNECTED = tag("div.disconnected", "A still picture: its kernel has ended.")


class WidgetOutput:
    """Two outputs, of which the style sheet shows one.

    A saved notebook holds no widget's state, and Jupyter then shows an error in place of all that
    the widget's output holds. So the picture is an output of its own, which a living widget hides.

    Args:
        widget: What to show.
        picture: The same as HTML.
        text: The same for a front end that shows neither.
        request: The header of the request to show it under, if not the current one.

    Attributes:
        run: The run of a cell that was under way when it was shown.
    """

    def __init__(
        self, widget: Any, picture: Html, text: str, request: dict[str, Any] | None = None
    ) -> None:
        self.run = cells().current()
        self._id = f"id{uuid.uuid4().hex}"
        self._request, self._text = request, text
        self._picture, self._sent = picture, time.monotonic()
        own = f".dp-{self._id}"
        hide = f"<style>{own}, .jp-OutputArea-child:has(> * > {own}) {{ display: none; }}</style>"
        box = ipywidgets.VBox([ipywidgets.HTML(STYLE + hide + _DISCONNECTED), widget])
        box.add_class("dp")
        self._publish("display_data", "picture", self._still(still(picture)))
        self._publish("display_data", "widget", box._repr_mimebundle_() | {"text/plain": ""})
        # Updates pass IPython by, or a later cell's `%%capture` would collect them.
        self._request = request or cells().kernel.get_parent().get("header", {})

    def update(self, picture: Html, *, last: bool = False) -> None:
        """Renew the picture if that is due, or if no other call may follow."""
        now = time.monotonic()
        if picture != self._picture and (last or now - self._sent > _STILL_EVERY):
            self._picture, self._sent = picture, now
            self._publish("update_display_data", "picture", self._still(still(picture)))

    def replace(self, picture: Html, text: str) -> None:
        """Leave only a picture, of something that will not change again."""
        self._text = text
        self._publish("update_display_data", "picture", self._still(picture))
        self._publish("update_display_data", "widget", {"text/plain": ""})

    def _still(self, picture: Html) -> dict[str, str]:
        html = STYLE + tag(f"div.still.{self._id}", picture)
        return {"text/html": html, "text/plain": self._text}

    def _publish(self, kind: str, part: str, data: dict[str, Any]) -> None:
        transient = {"display_id": f"{self._id}-{part}"}
        if self._request is None:
            publish_display_data(data, transient=transient)
        else:
            kernel, content = cells().kernel, {"data": data, "metadata": {}, "transient": transient}
            kernel.session.send(kernel.iopub_socket, kind, content, self._request)
