"""A package imports only from those above it in docs/guide/architecture.md, and nothing private."""

import ast
import re
from collections import defaultdict

from support import ROOT, run_python

from tcompile import Tensor
from tcompile.ops.methods import TensorMethods

PACKAGE = ROOT / "tcompile"


def rooms():
    """Each package's row in the table of rooms."""
    rows = re.findall(
        r"^\| ((?:`\w+/`,? ?)+)\|", (ROOT / "docs/guide/architecture.md").read_text(), re.M
    )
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


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_package_imports_anothers_private_names():
    """One that has private modules lists what the others may import in its `_internal.py`."""
    for path in PACKAGE.glob("*/**/*.py"):
        for top, *rest in imports(path):
            if top == "tcompile" and rest[0] != path.relative_to(PACKAGE).parts[0]:
                is_offered = rest[1:2] == ["_internal"]
                assert is_offered or not any(map(is_private, rest)), f"{path} imports {rest}"


# Members of public classes that any package may use, beside those that `Tensor` declares.
SHARED_MEMBERS = {
    "Storage": {"_address"},
    "TensorMethods": {"_copy_in_order", "_masked", "_make_subclass"},
    "ComplexTensor": {"_pairs"},
    "Generator": {"_next_key", "_put_key_back"},
    "Module": {"_parameters", "_buffers", "_modules", "_with_compiled_call"},
    "NamedTuple": {"_replace", "_asdict", "_fields", "_make"},
}


def private_members(tree):
    """The private attributes that this code defines, and those that it uses on other objects."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    defined.add(member.name)
                elif isinstance(member, ast.AnnAssign):
                    defined.add(ast.unparse(member.target))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own else used).add(node.attr)
    return defined, used


def test_no_package_uses_anothers_private_attributes():
    """Attributes are told by name alone. One that no package defines is another library's."""
    allowed = {name for name in vars(Tensor) if name not in vars(TensorMethods)}
    allowed = allowed.union(*SHARED_MEMBERS.values())
    defined, used = defaultdict(set), defaultdict(set)
    for path in PACKAGE.glob("*/**/*.py"):
        room = path.relative_to(PACKAGE).parts[0]
        names = private_members(ast.parse(path.read_text()))
        defined[room] |= names[0]
        used[room] |= names[1]
    ours = set().union(*defined.values())
    trespasses = {room: (used[room] & ours) - defined[room] - allowed for room in used}
    assert {room: names for room, names in trespasses.items() if names} == {}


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
