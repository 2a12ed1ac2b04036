"""Compilers that never end, and what a built kernel depends on."""

import os
import re
import shlex
import time

import pytest
from support import counted, run_python

import tcompile as tc
from tcompile.machine.chips import CHIPS
from tcompile.runtime.triton import toolchain

from .test_interruptions import is_running


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


def endless(folder, first=""):
    """Shell commands that never end, and have a child."""
    return f"sleep 999 & echo $! $$ >> {folder}/pids\n{first}\nwait"


def assert_all_end(folder):
    deadline = time.monotonic() + 60
    while any(map(is_running, (folder / "pids").read_text().split())):
        assert time.monotonic() < deadline


def test_the_c_compiler_has_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "cc", endless(tmp_path)))
    monkeypatch.setenv("TCOMPILE_BUILD_SECONDS", "0.5")
    with pytest.raises(RuntimeError, match=r"C kernels .* more than 0.5 seconds.*BUILD_SECONDS"):
        tc.compile(lambda x: x.cos() + 17)(tc.ones(3))
    assert_all_end(tmp_path)


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "cc", "exit 1"))
    monkeypatch.setenv("TCOMPILE_BUILD_SECONDS", text)
    with pytest.raises(ValueError, match="TCOMPILE_BUILD_SECONDS"):
        tc.compile(lambda x: x.cos() + 17)(tc.ones(3))


def test_no_compiler_outlives_a_killed_process(tmp_path):
    compiler = script(tmp_path / "cc", endless(tmp_path, "kill -KILL $PPID"))
    done = run_python(
        "import tcompile as tc; tc.compile(tc.exp)(tc.ones(3))",
        env=os.environ | {"CC": compiler, "TMPDIR": str(tmp_path)},
        check=False,
    )
    assert done.returncode == -9
    assert_all_end(tmp_path)


def other_ptxas(folder, monkeypatch, instead=None):
    real = shlex.quote(toolchain.import_triton().knobs.nvidia.ptxas.path)
    text = f'[ "$1" = --version ] && exec {real} "$@"\n' + (instead or f'exec {real} "$@"')
    monkeypatch.setenv("TRITON_PTXAS_PATH", script(folder / "ptxas", text))


def kernels_built():
    """By a process that has only the disk cache."""
    source = "import triton\n\n\n@triton.jit\ndef nothing(x):\n    pass\n"
    function = toolchain.TritonFunction("nothing", source, (("x", "*fp32"),), ())
    toolchain.build.cache_clear()
    with counted() as rise:
        assert toolchain.build(function, CHIPS["sm_80"]).image.startswith(b"\x7fELF")
    return rise["kernels_built"]


def test_a_cubin_is_built_again_for_another_assembler(tmp_path, monkeypatch):
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    assert [kernels_built(), kernels_built()] == [1, 0]
    other_ptxas(tmp_path, monkeypatch)
    assert [kernels_built(), kernels_built()] == [1, 0]
    monkeypatch.setenv("DISABLE_PTXAS_OPT", "1")
    assert kernels_built() == 1


def test_triton_has_a_time_limit_and_works_again_afterwards(tmp_path, monkeypatch):
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    kernels_built()  # so that the worker has started
    (tmp_path / "pids").touch()
    with monkeypatch.context() as broken:
        other_ptxas(tmp_path, broken, endless(tmp_path))
        broken.setenv("TCOMPILE_BUILD_SECONDS", "1")
        with pytest.raises(RuntimeError, match="nothing with Triton took more than 1 seconds"):
            kernels_built()
    assert_all_end(tmp_path)
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "another"))
    assert kernels_built() == 1


def test_nested_short_loops_are_not_all_unrolled():
    x = tc.empty(2, *[5] * 6, 64, device="meta")[:, :4, :4, :4, :4, :4, :4]
    report = tc.explain(lambda x: x.cos().sum((1, 2, 3, 4, 5, 6)), x, target="cpu")
    kernels = report.to_dict()["graphs"][0]["forward"]
    nests = [re.findall(r"(?:#pragma GCC unroll 4\s+for .*\s+)+", k["source"]) for k in kernels]
    depths = [nest.count("#pragma") for each in nests for nest in each]
    assert depths and max(depths) <= 4
