"""Compilers that never end, and what a built kernel depends on."""

import os
import re
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support import counted, run_python

import tcompile as tc
from tcompile.machine.chips import CHIPS
from tcompile.runtime.triton import installation, pool, toolchain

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


def kernel(name, body="pass", **options):
    head = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
    source = f"{head}def {name}(x):\n    {body}\n"
    return toolchain.TritonFunction(name, source, (("x", "*fp32"),), (), **options)


def kernels_built():
    """By a process that has only the disk cache."""
    function = kernel("nothing")
    toolchain.build.cache_clear()
    toolchain._outcomes.clear()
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
    (tmp_path / "pids").touch()
    with monkeypatch.context() as broken:
        other_ptxas(tmp_path, broken, endless(tmp_path))
        broken.setenv("TCOMPILE_BUILD_SECONDS", "3")
        with pytest.raises(RuntimeError, match="nothing with Triton took more than 3 seconds"):
            kernels_built()
    assert_all_end(tmp_path)
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "another"))
    assert kernels_built() == 1


def test_a_cubin_is_built_again_when_its_assembler_is_replaced(own_cache, tmp_path, monkeypatch):
    other_ptxas(tmp_path, monkeypatch)
    assert [kernels_built(), kernels_built()] == [1, 0]
    with (tmp_path / "ptxas").open("a") as file:
        file.write("# a later release\n")
    assert kernels_built() == 1


def test_the_key_has_every_variable_that_triton_reads(monkeypatch):
    package = Path(installation.folder())
    texts = [package / "knobs.py", *package.glob("include/triton/Tools/Sys/GetEnv.h*")]
    names = {n for t in texts for n in re.findall(r'"([A-Z0-9]+_[A-Z0-9_]+)"', t.read_text())}
    assert "DISABLE_PTXAS_OPT" in names
    for name in names:
        monkeypatch.setenv(name, "1")
    assert names - {name for name, *_ in installation.settings()} <= {"TRITON_CACHE_DIR"}


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    toolchain.build.cache_clear()


def test_kernels_are_built_at_the_same_time(own_cache, tmp_path, monkeypatch):
    """Each assembler waits until the other has started."""
    (tmp_path / "started").mkdir()
    real = shlex.quote(toolchain.import_triton().knobs.nvidia.ptxas.path)
    meet = f"cd {tmp_path}/started; touch $$; until [ $(ls | wc -l) = 2 ]; do sleep 0.05; done"
    other_ptxas(tmp_path, monkeypatch, f'{meet}\nexec {real} "$@"')
    monkeypatch.setenv("TCOMPILE_BUILD_SECONDS", "60")
    monkeypatch.setattr(pool, "cores", lambda: 2)
    functions = [kernel("one"), kernel("two"), kernel("one")]
    with counted() as rise:
        toolchain.build_all(functions, CHIPS["sm_80"])
    assert rise["kernels_built"] == 2
    with counted() as rise:
        for function in functions:
            assert f".entry {function.name}" in toolchain.build(function, CHIPS["sm_80"]).assembly
    assert rise["kernels_built"] == 0


def test_a_bad_kernel_fails_alone(own_cache):
    wrong = kernel("wrong", "tl.no_such_thing(x)")
    fatal = toolchain.TritonFunction("fatal", "import os\nos._exit(7)\n", (), ())
    toolchain.build_all([wrong, fatal, kernel("right")], CHIPS["sm_80"])
    assert toolchain.build(kernel("right"), CHIPS["sm_80"]).image
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)wrong with Triton failed.*no_such_thing"):
            toolchain.build(wrong, CHIPS["sm_80"])
        with pytest.raises(RuntimeError, match="fatal with Triton crashed, with status 7"):
            toolchain.build(fatal, CHIPS["sm_80"])


def group_of(pid):
    with suppress(ProcessLookupError):
        return os.getpgid(int(pid))


def test_an_idle_worker_ends_and_its_work_is_not_missed(own_cache, monkeypatch):
    toolchain._pool.stop()
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.2)
    toolchain.start_building([kernel("early")], CHIPS["sm_80"])
    assert toolchain._pool._process.wait(60) == 0
    group = toolchain._pool._group._leader.pid
    assert [pid for pid in filter(str.isdigit, os.listdir("/proc")) if group_of(pid) == group] == [
        str(group)
    ]
    assert ".entry early" in toolchain.build(kernel("early"), CHIPS["sm_80"]).assembly
    toolchain._pool.stop()


def test_threads_get_their_own_kernels(own_cache):
    def assembly(name):
        return toolchain.build(kernel(name), CHIPS["sm_80"]).assembly

    with ThreadPoolExecutor(3) as threads:
        for name, text in zip("abc", threads.map(assembly, "abc")):
            assert f".entry {name}(" in text


def test_a_forked_child_builds_for_itself_and_nothing_imports_triton(own_cache, tmp_path):
    (tmp_path / "scratch").mkdir()
    program = f"""
import os, sys
from tcompile.machine.chips import CHIPS
from tcompile.runtime.triton.toolchain import TritonFunction, build, start_building
early, late = {kernel("early")!r}, {kernel("late")!r}
start_building([early], CHIPS["sm_80"])
if not os.fork():
    sys.exit(not build(early, CHIPS["sm_80"]).image)
assert os.wait()[1] == 0
assert build(late, CHIPS["sm_80"]).image and "triton" not in sys.modules
start_building([{kernel("never_wanted")!r}], CHIPS["sm_80"])
"""
    run_python(program, env=os.environ | {"TMPDIR": str(tmp_path / "scratch")})
    assert not os.listdir(tmp_path / "scratch")


def test_nested_short_loops_are_not_all_unrolled():
    x = tc.empty(2, *[5] * 6, 64, device="meta")[:, :4, :4, :4, :4, :4, :4]
    report = tc.explain(lambda x: x.cos().sum((1, 2, 3, 4, 5, 6)), x, target="cpu")
    kernels = report.to_dict()["graphs"][0]["forward"]
    nests = [re.findall(r"(?:#pragma GCC unroll 4\s+for .*\s+)+", k["source"]) for k in kernels]
    depths = [nest.count("#pragma") for each in nests for nest in each]
    assert depths and max(depths) <= 4
