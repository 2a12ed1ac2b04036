"""The disk cache under damage, sharing and limits."""

import gc
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import warnings

import pytest
from support import ROOT, counted, run_python, sampled

import tcompile
from tcompile.runtime import cache

STEP = """
import json, tcompile
x = tcompile.arange(6.0).view(2, 3).requires_grad_()
tcompile.compile(lambda x: (x * x).sum(1).square().sum())(x).backward()
assert x.grad.tolist() == [[0, 20, 40], [600, 800, 1000]]
print(json.dumps(tcompile.stats()))
"""


def step(folder, **variables):
    done = run_python(STEP, env=os.environ | {"TCOMPILE_CACHE_DIR": str(folder), **variables})
    return json.loads(done.stdout), done.stderr


def start(folder, **variables):
    env = os.environ | {"TCOMPILE_CACHE_DIR": str(folder), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", STEP], env=env, cwd=ROOT, text=True, **pipes)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / 'a café\'s "cache" */\n缓存 $(x)'
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(path))
    return path


def entries(folder):
    return [path for path in folder.glob("v*/*/*") if path.is_file()]


def fresh_call(number):
    """Compiles a kernel that nothing else in this process holds. Gives how many were built."""
    gc.collect()
    with counted() as rise:
        result = tcompile.compile(lambda x: x * 1234.5 + number)(tcompile.ones(3))
    assert result.tolist() == [1234.5 + number] * 3 and rise["fallbacks"] == 0
    return rise["kernels_built"]


def test_processes_share_an_empty_cache_and_then_build_nothing(folder):
    together = [start(folder) for _ in range(3)]
    for process in together:
        assert process.communicate()[1] == "" and process.returncode == 0
    assert step(folder)[0]["kernels_built"] == 0
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])
    assert step(folder, CC="cc -O1")[0]["kernels_built"] > 0  # another compiler shares no kernel


def overwrite(path, change):
    with path.open("r+b") as file:  # in place, as it would hit a mapping of the file
        content = change(file.read())
        file.seek(0)
        file.write(content)
        file.truncate()


DAMAGE = {
    "truncated": lambda path: os.truncate(path, 100),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: overwrite(path, lambda content: bytes(len(content))),
    "deleted": os.unlink,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "open to all": lambda path: path.chmod(0o666),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_while_running_harms_nothing_and_is_mended(folder, damage):
    number = 10 + list(DAMAGE).index(damage)
    running = tcompile.compile(lambda x: x * 1234.5 + number)
    running(tcompile.ones(3))
    for path in entries(folder):
        DAMAGE[damage](path)
    assert running(tcompile.ones(3)).tolist() == [1234.5 + number] * 3
    del running
    assert [fresh_call(number), fresh_call(number)] == [1, 0]


@pytest.mark.parametrize("damage", sampled(["truncated", "zeroed", "deleted"], every=3))
def test_a_damaged_gpu_binary_is_built_again(folder, damage):
    script = """
        import tcompile
        report = tcompile.explain(lambda x: x + 1, tcompile.ones(3), target="sm_80")
        assert report.to_dict()["graphs"][0]["forward"][0]["registers"] > 0
        print(tcompile.stats()["kernels_built"])
    """
    assert run_python(script).stdout.strip() == "1"
    for path in entries(folder):
        DAMAGE[damage](path)
    assert run_python(script).stdout.strip() == "1"


def test_an_entry_under_another_entrys_name_is_not_believed(folder):
    fresh_call(0.25)  # and the runtime, if this is the first test
    cache.clear()
    fresh_call(20)
    first = {path.parent.name: path for path in entries(folder)}
    fresh_call(21)
    for path in set(entries(folder)) - set(first.values()):
        shutil.copyfile(first[path.parent.name], path)
    assert fresh_call(21) == 1


def test_no_changed_entry_is_read(folder):
    rng, path = random.Random(0), cache.folder("test") / "entry"
    for _ in range(300):
        content = rng.randbytes(rng.choice((0, 1, 31, 32, 33, 500)))
        cache.write([path], content)
        assert cache.read(path) == content
        stored = path.read_bytes()
        at, span = rng.randrange(len(stored)), rng.randint(0, 40)
        changed = stored[:at] + rng.randbytes(rng.choice((0, span, 1))) + stored[at + span :]
        path.write_bytes(changed)
        assert changed == stored or cache.read(path) is None


def test_the_whole_cache_may_go_while_running(folder):
    fresh_call(30)
    shutil.rmtree(folder)
    assert [fresh_call(30), fresh_call(30)] == [1, 0]


def test_a_process_killed_in_mid_build_leaves_nothing_harmful(folder, tmp_path):
    compiler, flag = tmp_path / "cc", tmp_path / "die"
    compiler.write_text(
        f'#!/bin/sh\ncc "$@" || exit\n[ -e "{flag}" ] || exit 0\ntruncate -s 999 *.so; kill -9 $PPID'
    )
    compiler.chmod(0o700)
    flag.touch()
    killed = start(folder, CC=str(compiler), TMPDIR=str(tmp_path))
    killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    flag.unlink()
    (folder / cache.VERSION / "plans" / "partial-left").write_bytes(b"half")
    stats, said = step(folder, CC=str(compiler))
    assert stats["kernels_built"] > 0 and stats["fallbacks"] == 0 and said == ""


@pytest.mark.one_in(2)
@pytest.mark.parametrize("fault", ["no folder", "full disk", "another user's"])
def test_an_unusable_cache_gives_one_warning_and_right_results(folder, monkeypatch, fault):
    def full(*args):
        raise OSError(28, "No space left on device")

    if fault == "no folder":
        folder.parent.touch()
    elif fault == "full disk":
        monkeypatch.setattr(os, "replace", full)
    else:
        fresh_call(40)
        monkeypatch.setattr(os, "geteuid", lambda user=os.geteuid(): user + 1)  # noqa: B008
    with warnings.catch_warnings(record=True, action="always") as said:
        assert fresh_call(40) >= 1 and fresh_call(41) == 1
    assert ["cannot use its cache folder" in str(x.message) for x in said] == [True]
    assert not list(folder.glob("v*/*/partial-*")) if fault == "full disk" else cache.problem()


def test_the_cache_stays_under_its_limit_and_keeps_what_is_used(folder, monkeypatch):
    monkeypatch.setenv("TCOMPILE_CACHE_MB", "1")
    used, unused = cache.folder("test") / "used", cache.folder("test") / "unused"
    for number in range(100):
        cache.write([cache.folder("test") / f"{number}{name}" for name in "ab"], bytes(50_000))
        assert cache.size()[1] <= 2**20
        if number == 0:
            cache.write([used], b"used"), cache.write([unused], b"unused")
        os.utime(used, (0, 0))
        assert cache.read(used) == b"used"
    assert cache.read(unused) is None and cache.size()[1] > 2**19
    monkeypatch.setenv("TCOMPILE_CACHE_MB", "lots")
    with pytest.raises(ValueError, match="TCOMPILE_CACHE_MB is 'lots'"):
        cache.write([used], b"")


def test_clearing_spares_the_users_own_files(folder):
    assert cache.size() == (0, 0)
    cache.clear()
    fresh_call(50)
    own = [folder / "notes.txt", folder / "v2" / "weights" / "best.pt"]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert min(cache.size()) > 0
    cache.clear()
    assert cache.size() == (0, 0) and all(path.exists() for path in own)


COMPILERS = {
    "missing": None,
    "failing": "#!/bin/sh\necho broken $$ >&2; exit 1",
    "no program": "\0\0",
    "writing nothing": "#!/bin/sh\nexit 0",
    "writing rubbish": "#!/bin/sh\nfor n in 0 1 2 3 4; do echo rubbish > $n.so; done",
    "failing on kernels": '#!/bin/sh\ncase "$*" in *pthread*) exec cc "$@";; esac; kill -9 $$',
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("kind", COMPILERS)
def test_without_a_working_compiler_numpy_runs_and_says_so_once(folder, tmp_path, kind):
    compiler = tmp_path / "it's cc"
    if COMPILERS[kind]:
        compiler.write_text(COMPILERS[kind])
        compiler.chmod(0o700)
    stats, said = step(folder, CC=str(compiler), TCOMPILE_VERIFY="")
    assert said.count("no working C compiler") == 1 and "apt install gcc" in said
    assert stats["fallbacks"] > 0 and stats["launches"]["c"] == 0
