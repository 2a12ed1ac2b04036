import re
import subprocess
import sys

import pytest


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tcompile", *arguments], capture_output=True, text=True
    )


def test_the_demo_learns_and_shows_its_figures():
    done = command("demo", "--steps", "20")
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"^step +\d+ +loss (\S+)", done.stdout, re.M))
    assert last < first - 1
    for shown in ("eager", "compiled", "kernels launched", "@triton.jit"):
        assert shown in done.stdout


@pytest.mark.parametrize("arguments", [(), ("nonsense",), ("demo", "--steps", "0")])
def test_bad_usage_is_one_line(arguments):
    done = command(*arguments)
    assert done.returncode == 2 and done.stderr.count("\n") == 1
