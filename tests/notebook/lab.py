"""JupyterLab on loopback, and Chromium to drive it."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.browser import CHROMIUM_FLAGS
from tests.systems import wait_until

_PATIENCE_MS = 90_000
_SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    """One open notebook."""

    def __init__(self, page):
        self.page = page

    def command(self, name, **arguments):
        """Start one of JupyterLab's commands, without waiting for its end."""
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run(self, index):
        """Start a cell, and return its output area."""
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def restart_kernel(self):
        self.page.evaluate(f"async () => {{ await {_SESSION}.restartKernel() }}")

    def theme(self, name):
        theme = f"JupyterLab {name.title()}"
        self.command("apputils:change-theme", theme=theme)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{theme}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def photograph(self, **subjects):
        """Save pictures in both themes, if DRMAAPOOL_TEST_SHOTS names a folder for them."""
        folder = os.environ.get("DRMAAPOOL_TEST_SHOTS")
        for theme in ("dark", "light") if folder else ():
            self.theme(theme)
            for name, subject in subjects.items():
                subject.screenshot(path=Path(folder, f"{name}-{theme}.png"))


@contextlib.contextmanager
def open_notebook(folder, cells):
    import nbformat
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip)("no chromium")
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(book, folder / "test.ipynb")
    expect.set_options(timeout=_PATIENCE_MS)
    with _server(folder) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1200, "height": 1600}, device_scale_factor=2)
        page.set_default_timeout(_PATIENCE_MS)
        page.goto(f"{url}lab/tree/test.ipynb?token={token}")
        page.wait_for_function(f"{_SESSION}?.session?.kernel?.status == 'idle'")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        try:
            yield Lab(page)
        except Exception:
            page.screenshot(path=folder / "failure.png")
            raise


@contextlib.contextmanager
def _server(folder):
    for name, values in _SETTINGS.items():
        path = Path(os.environ["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".jupyterlab-settings").write_text(json.dumps(values))
    token = secrets.token_hex()
    words = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", "--log-level=WARN", "--expose-app-in-browser"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    environ = {**os.environ, "JUPYTER_TOKEN": token}
    with subprocess.Popen(words, cwd=folder, env=environ, stdin=subprocess.DEVNULL) as server:
        try:
            yield wait_until(lambda: _url(server), timeout=120), token
        finally:
            server.terminate()
            try:
                server.wait(30)
            except subprocess.TimeoutExpired:
                server.kill()  # Its kernel sees that, and ends.


def _url(server):
    assert server.poll() is None, "JupyterLab ended"
    with contextlib.suppress(OSError, ValueError):
        record = Path(os.environ["JUPYTER_RUNTIME_DIR"], f"jpserver-{server.pid}.json")
        return json.loads(record.read_text())["url"]
