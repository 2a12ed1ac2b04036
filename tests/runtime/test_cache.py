"""The disk cache and the C toolchain, each seen from a fresh process."""

import json
import os

import pytest
from support import run_python

STEP = """
    import json, tcompile
    x = tcompile.arange(6.0).view(2, 3).requires_grad_()
    tcompile.compile(lambda x: (x @ x.t()).sum() * 2)(x).backward()
    assert x.grad.tolist() == [[12, 20, 28]] * 2
    print(json.dumps(tcompile.stats()))
"""


def step(folder, **variables):
    done = run_python(STEP, env=os.environ | {"TCOMPILE_CACHE_DIR": str(folder), **variables})
    return json.loads(done.stdout), done.stderr


def test_kernels_are_built_once_and_rebuilt_when_damaged(tmp_path):
    folder = tmp_path / "a café's cache"
    first, second = step(folder)[0], step(folder)[0]
    assert first["kernels_built"] > 0 and second["kernels_built"] == 0
    assert first["graphs_compiled"] == second["graphs_compiled"] == 2
    assert folder.stat().st_mode & 0o077 == 0
    for path in folder.rglob("*"):
        if path.is_file():
            os.truncate(path, 100)
    assert step(folder)[0]["kernels_built"] == first["kernels_built"]


def test_an_unusable_folder_gives_a_warning_and_right_results(tmp_path):
    (tmp_path / "file").touch()
    stats, warnings = step(tmp_path / "file" / "cache")
    assert warnings.count("cannot use its cache folder") == 1 and stats["fallbacks"] == 0


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_numpy_runs_and_says_so(tmp_path, compiler):
    stats, warnings = step(tmp_path, CC=compiler)
    assert warnings.count("no working C compiler") == 1
    assert stats["fallbacks"] > 0 and stats["launches"]["c"] == 0


def test_another_compiler_shares_no_kernel(tmp_path):
    assert step(tmp_path)[0]["kernels_built"] == step(tmp_path, CC="cc -O1")[0]["kernels_built"]
