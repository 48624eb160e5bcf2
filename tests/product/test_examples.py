"""The scripts in examples/, run as their users would run them."""

import csv
import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.running import running
from tests.routes import LOCAL, SGE, SLURM, on

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def example(here, route, monkeypatch):
    monkeypatch.setenv("DRMAAPOOL_BACKEND", route.backend)

    def run(name, *arguments, status=0):
        words = [sys.executable, EXAMPLES / name, *arguments]
        result = subprocess.run(words, capture_output=True, text=True, timeout=280)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def java():
    if not shutil.which("javac"):
        give_up = pytest.fail if os.environ.get("DRMAAPOOL_TEST_REQUIRE") else pytest.skip
        give_up("there is no JDK")


def rows(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


@on(LOCAL)
def test_the_demo_measures_the_mandelbrot_set(example):
    assert "area of about 1.51" in example("demo.py").stdout


@on(SGE)
@pytest.mark.timeout(400)
def test_the_java_tool_writes_the_same_file_after_a_kill(here, example, java):
    files = [f"{number}.fasta" for number in range(4)]
    expected = [["sequence", "strand", "start", "end", "codons", "file"]]
    for number, name in enumerate(files):
        codons = 100 + number
        forward, backward = f"ATG{'GGG' * (codons - 1)}TAA", f"TTA{'CCC' * (codons - 1)}CAT"
        Path(name).write_text(f">f\nC{forward}\n>b\n{backward}\n")
        expected.append(["f", "+", "2", str(3 * codons + 4), str(codons), name])
        expected.append(["b", "-", "1", str(3 * codons + 3), str(codons), name])
    example("java_tool.py", "--output=unbroken.csv", *files)
    assert rows("unbroken.csv") == expected

    # Java waits for ever on a pipe, so the run cannot end before it is killed.
    os.rename(files[-1], "kept")
    os.mkfifo(files[-1])
    with running(sys.executable, EXAMPLES / "java_tool.py", *files) as driver:
        assert any(line.startswith(files[-2]) for line in driver.stdout), driver.stderr.read()
    os.replace("kept", files[-1])
    assert "1 searched, 3 from the checkpoint" in example("java_tool.py", *files).stdout
    assert (here / "orfs.csv").read_bytes() == (here / "unbroken.csv").read_bytes()


@on(SGE)
def test_the_error_explains_the_address_space_of_a_jvm(example, java):
    Path("one.fasta").write_text(">one\nACGT\n")
    said = example("java_tool.py", "--java-options=", "one.fasta", status=1).stderr
    assert "address space" in said
    assert "-XX:CompressedClassSpaceSize" in said


@on(SLURM)
@pytest.mark.timeout(300)
def test_the_sky_survey_finds_the_milky_way(example):
    example("sky_survey.py", "--files=6")
    header, *bands = rows("census.csv")
    assert header == ["latitude", "quasar", "star"]
    assert sum(int(count) for band in bands for count in band[1:]) == 6 * 2000
    (_, plane_quasars, plane_stars), *_, (_, pole_quasars, pole_stars) = bands
    assert int(plane_stars) > 100 * int(plane_quasars)
    assert int(pole_quasars) > int(pole_stars)


@on(SLURM)
@pytest.mark.timeout(400)
def test_three_stages_run_again_only_what_depends_on_an_edit(here, example):
    def times():
        return {path.name: path.stat().st_mtime_ns for path in here.glob("work/[0-9]*")}

    first = example("three_stages.py").stdout
    assert "unpack: 297 done, 0 stored, 3 failed" in first
    assert "transform: 294 done, 0 stored, 3 failed" in first
    assert "diagnose: 294 done, 0 stored, 0 failed" in first
    assert "013.txt.gz failed in unpack: gzip" in first
    assert "057.txt.gz failed in transform" in first
    assert first.count("failed in") == 6
    expected = {
        f"recordings/{number:03}.txt.gz": ["sound", "unbalanced", "worn"][number % 3]
        for number in range(300)
        if number % 100 not in (13, 57)
    }
    assert dict(rows("states.csv")) == expected

    before = times()
    Path("recordings/000.txt.gz").write_bytes(gzip.compress(Path("work/002.txt").read_bytes()))
    second = example("three_stages.py").stdout
    assert "unpack: 1 done, 296 stored, 3 failed" in second
    assert "transform: 1 done, 293 stored, 3 failed" in second
    assert "diagnose: 1 done, 293 stored, 0 failed" in second
    assert dict(rows("states.csv")) == expected | {"recordings/000.txt.gz": "worn"}
    written = {name for name, time in times().items() if time != before[name]}
    assert written == {"000.txt", "000.npy", "013.txt", "113.txt", "213.txt"}
