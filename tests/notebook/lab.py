"""JupyterLab and Notebook 7 on loopback, and Chromium to drive them."""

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
_PAGES = {"jupyterlab": "lab/tree", "notebook": "notebooks"}
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    """One open notebook, whose cells have names."""

    def __init__(self, page, names):
        self.page = page
        self._names = list(names)

    def wait_until_ready(self):
        self.page.wait_for_function(f"{_SESSION}?.session?.kernel?.connectionStatus == 'connected'")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def wait_for_kernel(self, status):
        self.page.wait_for_function(f"{_SESSION}?.session?.kernel?.status == '{status}'")

    def save_and_reload(self):
        self.page.evaluate("async () => { await jupyterapp.shell.currentWidget.context.save() }")
        self.page.reload()
        self.wait_until_ready()

    def command(self, name, **arguments):
        """Start one of JupyterLab's commands, without waiting for its end."""
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run(self, name):
        """Start a cell, and return its output area."""
        index = self._names.index(name)
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")
        return self.output(name)

    def output(self, name):
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(self._names.index(name))
        return cell.locator(".jp-OutputArea")

    @contextlib.contextmanager
    def narrow(self):
        size = self.page.viewport_size
        self.command("application:toggle-left-area")
        self.page.set_viewport_size({**size, "width": 520})
        yield
        self.page.set_viewport_size(size)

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
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium")
    if program is None:
        (pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip)("no chromium")
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@contextlib.contextmanager
def open_notebook(browser, folder, cells, *, app, base_url):
    """``app`` is ``jupyterlab`` or ``notebook``."""
    import nbformat

    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells.values())))
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(book, folder / f"{app}.ipynb")
    scale = 2 if os.environ.get("DRMAAPOOL_TEST_SHOTS") else 1
    options = {"viewport": {"width": 1200, "height": 1600}, "device_scale_factor": scale}
    with _server(folder, app, base_url) as (url, token), browser.new_context(**options) as context:
        context.set_default_timeout(_PATIENCE_MS)
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(f"{url}{_PAGES[app]}/{app}.ipynb?token={token}")
        lab = Lab(page, cells)
        lab.wait_for_kernel("idle")
        lab.wait_until_ready()
        try:
            yield lab
        except Exception:
            page.screenshot(path=folder / "failure.png")
            raise


@contextlib.contextmanager
def _server(folder, app, base_url):
    for name, values in _SETTINGS.items():
        path = Path(os.environ["JUPYTER_CONFIG_DIR"], "lab/user-settings/@jupyterlab", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".jupyterlab-settings").write_text(json.dumps(values))
    token = secrets.token_hex()
    words = [
        *(sys.executable, "-m", app, "--no-browser", "--allow-root"),
        f"--ServerApp.base_url={base_url}",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        *("--ip=127.0.0.1", "--port=0", "--log-level=WARN"),
        "--LabApp.expose_app_in_browser=True",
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
    assert server.poll() is None, "Jupyter ended"
    with contextlib.suppress(OSError, ValueError):
        record = Path(os.environ["JUPYTER_RUNTIME_DIR"], f"jpserver-{server.pid}.json")
        return json.loads(record.read_text())["url"]
