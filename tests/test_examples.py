"""The scripts in examples/, run as their users would run them."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.running import running
from tests.routes import LOCAL, SGE, SLURM, on

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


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
