"""`import tcompile` loads tensors and their operators. The rest comes on first use, unnoticed."""

import ast

import pytest
from support import ROOT, run_python, sampled

from tcompile.ops.deferred import DEFERRED

HOMES = DEFERRED["tcompile"]


def test_importing_loads_only_the_eager_rooms():
    run_python("""
        import sys, numpy
        before = set(sys.modules)
        import tcompile

        (tcompile.ones(2, requires_grad=True) * 2).sum().backward()
        loaded = set(sys.modules) - before
        rooms = {name.split(".")[1] for name in loaded if name.count(".") > 1 and "tcompile" in name}
        assert rooms <= {"ir", "machine", "runtime", "core", "autograd", "ops", "backends", "integrations"}, rooms
        assert not loaded & {"hashlib", "pathlib", "traceback", "shutil", "subprocess", "tempfile", "zipfile"}
        assert {"nn", "compile", "save"} <= set(dir(tcompile))

        from tcompile import *
        assert compile is tcompile.compile and nn.Linear and float32 is tcompile.float32
    """)


def test_type_checkers_see_the_same_names():
    tree = ast.parse((ROOT / "tcompile/__init__.py").read_text())
    (branch,) = [node for node in tree.body if isinstance(node, ast.If)]
    seen = {a.name: "." + (line.module or "") for line in branch.body for a in line.names}
    assert seen == HOMES


@pytest.mark.parametrize("name", sampled(sorted(HOMES), every=6))
def test_any_name_may_be_the_first_used(name):
    run_python(f"import tcompile; assert tcompile.{name} is vars(tcompile)['{name}']")


def test_a_first_use_neither_breaks_a_graph_nor_fails_a_guard():
    run_python("""
        import tcompile
        from tcompile.capture.compile import Compiled

        runs, run = [], Compiled._run
        Compiled._run = lambda *args, **kwargs: runs.append(1) or run(*args, **kwargs)

        @tcompile.compile(fullgraph=True, backend="numpy")
        def f(x):
            return tcompile.nn.ReLU()(x) * (3 if hasattr(tcompile, "added") else 2)

        x = tcompile.tensor([-1.0, 1.0])
        assert f(x).tolist() == [0, 2]
        tcompile.optim, tcompile.save
        import tcompile.utils.data
        assert f(x).tolist() == [0, 2] and len(runs) == 1
        tcompile.added = True
        assert f(x).tolist() == [0, 3]
    """)
