"""A package imports only from those above it in docs/architecture.md."""

import ast
import re

from support import ROOT, run_python

PACKAGE = ROOT / "tcompile"


def rooms():
    """Each package's row in the table of rooms."""
    rows = re.findall(r"^\| ((?:`\w+/`,? ?)+)\|", (ROOT / "docs/architecture.md").read_text(), re.M)
    return {name: number for number, row in enumerate(rows) for name in re.findall(r"\w+", row)}


def imports(path):
    """The absolute names that a file imports when it runs."""
    package = path.relative_to(ROOT).parts[:-1]
    stack = [ast.parse(path.read_text())]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            stack += node.orelse
            continue
        stack += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            yield from (
                base + (node.module.split(".") if node.module else []) + [a.name]
                for a in node.names
            )


def test_every_package_is_a_room():
    assert set(rooms()) == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}


def test_imports_go_one_way():
    order = rooms()
    for path in PACKAGE.glob("*/**/*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for name in imports(path):
            assert name[0] != "torch" or path.parent.name in ("torch_backend", "parallel"), path
            if name[0] == "tcompile" and name[1] != "version":
                assert name[1] in order and order[name[1]] <= order[own], f"{path} imports {name}"


def test_importing_loads_nothing_heavy():
    run_python("""
        import sys, tcompile
        assert not {"torch", "triton", "ml_dtypes", "rich"} & set(sys.modules)
    """)


def test_trains_with_torch_unimportable():
    run_python("""
        import sys
        sys.modules["torch"] = None
        import tcompile as tc

        for backend in ("c", "triton"):
            w = tc.zeros(3, 2, requires_grad=True)
            x = tc.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
            tc.compile(lambda x, w: (x @ w).exp().sum(), backend=backend)(x, w).backward()
            assert w.grad.tolist() == [[5, 5], [7, 7], [9, 9]]
            assert tc.stats()["launches"][backend] > 0
    """)
