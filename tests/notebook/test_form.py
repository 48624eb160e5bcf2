"""What the form offers and writes. `test_browser.py` uses it."""

import sys
from pathlib import Path

import pytest

import drmaapool
from drmaapool import notebook
from drmaapool.notebook import choices
from tests.notebook.pages import MARKUP
from tests.routes import SGE, SLURM, on


@pytest.mark.parametrize("text", ["short", "x" * 60, f'{MARKUP}\n\\n """ \t é 🌠' * 3])
def test_the_python_shown_gives_the_same_arguments(monkeypatch, text):
    monkeypatch.setattr(drmaapool, "Cluster", lambda *n, **options: (n, options))
    names = {}
    exec(choices.python(3, {"cpus": 2, "prologue": text, "log_dir": Path("logs")}), names)
    assert names["cluster"] == ((3,), {"cpus": 2, "prologue": text, "log_dir": "logs"})


@on(SGE, SLURM)
def test_the_site_s_queues_are_offered_and_a_preview_leaves_nothing(here, route):
    assert {route.backend, "local"} <= set(choices.backends(None))
    assert {route.queue, route.short_queue} <= set(choices.queues(route.backend))
    assert route.short_queue in choices.job_script({**route.options, "queue": route.short_queue})
    assert list(here.rglob("*")) == [here / "shared"]


def test_a_batch_system_that_is_not_there_has_no_queues(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert choices.queues("slurm") == []


def test_outside_a_notebook_the_form_says_where_it_works(here):
    assert "needs a notebook" in repr(notebook.form(backend="local"))


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(drmaapool.ConfigError, match="`memory`"):
        notebook.form(memroy="4GB")


def test_the_form_says_what_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(ImportError, match="pip install ipywidgets"):
        notebook.form()


def test_over_ssh_the_site_chooses_the_backend(ssh_site, here, monkeypatch):
    """Or a laptop's `local` would run the workers on the login node."""
    monkeypatch.setattr(choices, "backends", lambda preferred: ["local"])
    form = notebook.form(0, ssh=ssh_site.alias)
    form._start.click()
    with form.cluster as cluster:
        assert cluster.status_report().backend == f"slurm at {ssh_site.alias}"
    with pytest.raises(drmaapool.ConfigError, match="job_script"):
        choices.job_script({"ssh": ssh_site.alias})
