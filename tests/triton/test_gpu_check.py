"""`make gpu-check` goes on after a crash, stops on time, and says what happened to each test."""

import json

import pytest
from support import ROOT

from benchmarks import gpu_check

TESTS = """
import os, signal, time, pytest
pytestmark = pytest.mark.gpu
def test_right(): pass
def test_crash(): os.kill(os.getpid(), signal.SIGKILL)
def test_wrong(): assert 1 + 1 == 3
def test_skipped(): pytest.skip()
def test_hang(): time.sleep(600)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    return gpu_check.Check(tmp_path / "out", tmp_path, 300)


@pytest.mark.long
def test_a_test_runs_once_whatever_becomes_of_the_others(check, tmp_path):
    (tmp_path / "test_few.py").write_text(TESTS)
    arguments = "-p", "gpus", f"--rootdir={tmp_path}", str(tmp_path / "test_few.py")
    assert check.test("first", 1, 2, *arguments, "-k", "not hang")
    assert not check.test("second", 0.03, 1, *arguments)
    assert (tmp_path / "out/summary.txt").read_text().splitlines() == [
        "first: FAILED (1 failed, 1 passed, 1 skipped, 1 unfinished)",
        "  unfinished: test_few.py::test_crash",
        "  failed: test_few.py::test_wrong",
        "second: out of time (1 unfinished)",
        "  unfinished: test_few.py::test_hang",
    ]
    assert "assert (1 + 1) == 3" in (tmp_path / "out/log.txt").read_text()


SUITE = """
import json, os, sys
names, path = (argument.partition("=")[2] for argument in sys.argv[1:3])
rows = {}
for name in names.split(","):
    if name == "crash":
        os.kill(os.getpid(), 9)
    rows[name] = {"failed": "CUDA error 700"} if name == "fault" else {}
    with open(path, "w") as file:
        json.dump({"workloads": rows}, file)
    if name == "fault":
        sys.exit(1)
"""


def test_the_workloads_after_a_fault_are_still_measured(check, tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/__main__.py").write_text(SUITE)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    check.measure("all", 1, ["a", "fault", "b", "crash", "c"])
    assert check.summary == [
        "all: FAILED (3 of 5 measured)",
        "  fault: CUDA error 700",
        "  crash: its process ended with -9",
    ]
    files = sorted((tmp_path / "out").glob("*.json"))
    saved = [name for path in files for name in json.loads(path.read_text())["workloads"]]
    assert sorted(saved) == ["a", "b", "c", "fault"]


def test_the_files_that_it_names_exist():
    files = gpu_check.gpu_test_files()
    assert "tests/ops/test_table.py" in files and all((ROOT / name).exists() for name in files)
