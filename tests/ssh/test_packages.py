"""Which differences between two interpreters stop a pool, and what `sync` asks a site for."""

import configparser
import json
import sys
from pathlib import Path

import pytest

from drmaapool import ConfigError
from drmaapool.ssh import packages, requirements
from drmaapool.ssh.packages import DEPENDENCIES, Interpreter
from tests.ssh import wheels

pytestmark = pytest.mark.compat


def interpreter(python="3.12.4", **versions):
    found = {**DEPENDENCIES, **{name.replace("_", "-"): each for name, each in versions.items()}}
    return Interpreter(python, "/bin/python", {name: each for name, each in found.items() if each})


def test_the_dependencies_are_those_of_the_package():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    declared = (each.partition(">=") for each in setup["options"]["install_requires"].split())
    assert {
        packages.normalized(name): oldest or "0" for name, _, oldest in declared
    } == DEPENDENCIES


@pytest.mark.parametrize(
    ("here", "there", "problem"),
    [
        ({}, {"python": "3.11.4"}, "functions cannot pass"),
        ({}, {"python": "3.12.0rc1"}, ""),
        ({}, {"tblib": None}, "drmaapool needs it"),
        ({}, {"psutil": "5.8.0"}, "needs 5.9 or newer"),
        ({}, {"psutil": "5.10"}, ""),
        ({}, {"psutil": "unknown"}, ""),
        ({}, {"cloudpickle": "3.1.1"}, ""),
        ({}, {"cloudpickle": "4.0"}, "pickles"),
        ({}, {"dask": "2024.8.1"}, "pickles"),
        ({"numpy": "2.1.0"}, {"numpy": "1.26.4"}, "pickles"),
        ({"numpy": "2.1.0"}, {"numpy": "2.3.0.dev0+git1"}, ""),
        ({"numpy": "2.1.0"}, {}, ""),
        ({"scikit_learn": "1.5.2"}, {"scikit_learn": "1.6.0"}, "pickles"),
        ({"rich": "13.0"}, {"rich": "14.0"}, ""),
    ],
)
def test_a_difference_is_listed_and_judged(here, there, problem):
    [found] = packages.differences(interpreter(**here), interpreter(**there))
    assert problem in found.problem and bool(found.problem) == bool(problem)


def test_only_a_package_in_use_is_a_problem():
    ours = packages.describe()
    theirs = Interpreter(ours.python, "/site/python", {**ours.packages, "numpy": "0.9"})
    packages.check("uni", ours, ["numpy"])
    packages.check("uni", theirs, ["pandas"])
    packages.check("uni", theirs, packages.must_agree("image.sif"))
    with pytest.raises(ConfigError, match=r"(?s)uni \(/site/python\).*0\.9 there.*drmaapool sync"):
        packages.check("uni", theirs, ["numpy"])


def test_each_kind_of_install_is_asked_for_or_accounted_for(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    git = {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    wheels.install(folder, "Plain_Name", "1.0")
    wheels.install(folder, "torchlike", "2.5.0+cpu")
    wheels.install(folder, "of-conda", "3", installer="conda", origin={"url": "file:///feedstock"})
    wheels.install(folder, "of-git", "1", origin={**git, "subdirectory": "lib"})
    wheels.install(folder, "edited", "1", origin={"url": "file:///a", "dir_info": {"editable": 1}})
    wheels.install(folder, "local", "1", origin={"url": "file:///my%20code", "dir_info": {}})
    wheels.install(folder, "pyobjc-core", "10")
    wheels.install(folder, "large", "1")
    wheels.install(folder, "drmaapool", "1")
    (folder / "cut_short-1.dist-info").mkdir()
    (tmp_path / "developed.egg-info").mkdir()
    (tmp_path / "developed.egg-info/PKG-INFO").write_text("Name: developed\nVersion: 1\n")
    with monkeypatch.context() as patch:
        patch.setattr(packages, "sys", type("Sys", (), {"path": [str(folder), str(tmp_path)]}))
        found = requirements.of_driver(["Large"])
    assert found.wanted == {
        "of-conda": ["of-conda==3"],
        "of-git": ["of-git @ git+https://example.org/a.git@abc#subdirectory=lib"],
        "plain-name": ["plain-name==1.0"],
        "torchlike": ["torchlike==2.5.0+cpu", "torchlike==2.5.0"],
    }
    words = {"developed": "editable", "edited": "editable", "local": "/my code"}
    words |= {"large": "asked", "pyobjc-core": "macOS"}
    assert found.left_out.keys() == words.keys()
    assert all(word in found.left_out[name] for name, word in words.items())


def test_condas_programs_are_named(tmp_path, monkeypatch):
    (tmp_path / "conda-meta").mkdir()
    for name, spec, file in [
        ("samtools", "samtools", "bin/samtools"),
        ("zlib", "", "lib/libz.so"),
        ("numpy", "numpy>=2", "lib/python3.12/site-packages/numpy-2.0.dist-info/METADATA"),
    ]:
        record = {"name": name, "requested_spec": spec, "files": [file]}
        (tmp_path / f"conda-meta/{name}.json").write_text(json.dumps(record))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert requirements.conda_only() == ["samtools"]
