"""Finds the arguments that a user's kernel may write through, by following pointers in its source.

It reads source, and not Triton's IR, since under `TRITON_INTERPRET=1` there is no IR. Whatever it does
not know counts as writing to all that it is given, so the answer may be too large but not too small.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

Sources = frozenset[str]  # the parameters whose pointers a value may hold, and these two marks:
_LOADED = "a loaded value"
_POINTER_TYPE = "a pointer's type"
_NONE = Sources()
_UNKNOWN = object()
_DEEPEST = 32  # calls within calls

_READS = {"load", "load_tensor_descriptor", "atomic_load", "atomic_poll"}
_WRITES = {"store", "store_tensor_descriptor", "scatter"}  # and the atomics
_TARGETS = {"pointer", "desc"}  # what those call their first parameter
_CASTS = {"to", "cast"}
_RUN_ANYTHING = {"inline_asm_elementwise", "extern_elementwise", "map_elementwise"}
_TAKE_FUNCTIONS = {"reduce", "associative_scan"}
_PLAIN_TESTS = (ast.Name, ast.Constant, ast.BoolOp, ast.UnaryOp, ast.Compare)
_PLAIN_TESTS += (ast.Load, ast.boolop, ast.unaryop, ast.cmpop)  # type: ignore[assignment]


class Writes(NamedTuple):
    """The parameters through which a user's kernel may write."""

    parameters: frozenset[str]
    # Whether it makes pointers from numbers, and so uses memory that it was not given.
    reaches_further: bool


def writes_of(kernel: Any, pointers: Iterable[str], constants: Mapping[str, Any]) -> Writes:
    """Find which of a kernel's pointers it writes through, from its source.

    `pointers` are the parameters that hold tensors. `constants` are others, with their values.
    """
    found: set[str] = set()
    values = {name: Sources([name]) for name in pointers}
    _Body(kernel.fn, values, dict(constants), found, 0).run()
    return Writes(frozenset(found - {_LOADED, _POINTER_TYPE}), _POINTER_TYPE in found)


@cache
def _definition(function: Any) -> ast.FunctionDef:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    assert isinstance(tree.body[0], ast.FunctionDef)
    return tree.body[0]


def scope_of(function: Any) -> dict[str, Any]:
    """The globals and the enclosing variables that a function mentions."""
    code, outer = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or ())
    scope = {name: outer[name] for name in code.co_names if name in outer}
    return scope | {name: cell.cell_contents for name, cell in cells}


def _is_tritons(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(home, str) and home.startswith("triton.language")


def _is_jitted(value: Any) -> bool:
    return inspect.isfunction(getattr(value, "fn", None))


class _Body:
    """One call of a jitted function. `found` gains what is written, and `_POINTER_TYPE` if a number
    becomes a pointer."""

    def __init__(
        self,
        function: Any,
        values: dict[str, Sources],
        constants: dict[str, Any],
        found: set[str],
        depth: int,
    ) -> None:
        self._tree, self._scope = _definition(function), function.__globals__ | scope_of(function)
        self._values, self._found, self._depth = values, found, depth
        names = [x for x in ast.walk(self._tree) if isinstance(x, ast.Name)]
        assigned = {x.id for x in names if isinstance(x.ctx, ast.Store)}
        self._locals = assigned.union(inspect.signature(function).parameters)
        self._constants = {name: x for name, x in constants.items() if name not in assigned}
        self._returned = _NONE

    def run(self) -> Sources:
        self._block(self._tree.body)
        return self._returned

    # Statements

    def _block(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            if isinstance(node, ast.Assign):
                value = self._value(node.value)
                for target in node.targets:
                    self._assign(target, value)
            elif isinstance(node, ast.AnnAssign):
                self._assign(node.target, self._value(node.value))
            elif isinstance(node, ast.AugAssign):
                self._assign(node.target, self._value(node.target) | self._value(node.value))
            elif isinstance(node, ast.Return):
                self._returned |= self._value(node.value)
            elif isinstance(node, ast.If):
                self._branches(node)
            elif isinstance(node, ast.For | ast.While):
                self._loop(node)
            elif isinstance(node, ast.Expr | ast.Assert | ast.Pass):
                self._value(node)
            else:
                self._found.update(*self._values.values())

    def _assign(self, target: ast.expr, value: Sources) -> None:
        if isinstance(target, ast.Name):
            self._values[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._assign(part, value)
        else:  # an item or an attribute, which any other name may show
            self._values = {name: x | value for name, x in self._values.items()}

    def _join(self, other: dict[str, Sources]) -> None:
        own = self._values
        self._values = {name: own.get(name, _NONE) | other.get(name, _NONE) for name in own | other}

    def _branches(self, node: ast.If) -> None:
        self._value(node.test)
        if (holds := self._decided(node.test)) is not None:
            return self._block(node.body if holds else node.orelse)
        before = dict(self._values)
        self._block(node.body)
        after, self._values = self._values, before
        self._block(node.orelse)
        self._join(after)

    def _decided(self, test: ast.expr) -> bool | None:
        """The outcome of a test that only compares constants."""
        parts, constants = list(ast.walk(test)), self._constants
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        are_plain = (isinstance(constants.get(x, _UNKNOWN), int | str | None) for x in names)
        if not (all(isinstance(part, _PLAIN_TESTS) for part in parts) and all(are_plain)):
            return None
        try:
            return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {}, constants))
        except TypeError:  # Triton says so, if it gets here
            return None

    def _loop(self, node: ast.For | ast.While) -> None:
        """Follow a loop, which may run any number of times, or none."""
        before = None
        while before != self._values:
            before = dict(self._values)
            if isinstance(node, ast.For):
                self._assign(node.target, self._value(node.iter))
            else:
                self._value(node.test)
            self._block(node.body)
            self._join(before)

    # Expressions

    def _value(self, node: ast.AST | None) -> Sources:
        if node is None:
            return _NONE
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.Name | ast.Attribute) and self._is_pointer_type(node):
            return Sources([_POINTER_TYPE])
        if isinstance(node, ast.Name):
            return self._values.get(node.id, _NONE)
        if isinstance(node, ast.NamedExpr):
            value = self._value(node.value)
            self._join({node.target.id: value})
            return value
        if isinstance(node, ast.ListComp):
            for each in node.generators:
                names = [x.id for x in ast.walk(each.target) if isinstance(x, ast.Name)]
                self._join(dict.fromkeys(names, self._value(each.iter)))
        value = _NONE.union(*map(self._value, ast.iter_child_nodes(node)))
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type"):
            return Sources([_POINTER_TYPE]) if value - {_LOADED} else _NONE
        is_plain = isinstance(node, ast.Attribute) and node.attr in ("element_ty", "shape")
        return _NONE if is_plain or isinstance(node, ast.Compare) else value

    def _is_pointer_type(self, node: ast.expr) -> bool:
        value = self._named(node)
        value = getattr(value, "value", value) if type(value).__name__ == "constexpr" else value
        kind = value if isinstance(value, type) else type(value)
        return kind.__name__ == "pointer_type"

    def _named(self, node: ast.expr) -> Any:
        """What a global, a constant, or an attribute of a module is."""
        if isinstance(node, ast.Attribute):
            owner = self._named(node.value)
            return (
                getattr(owner, node.attr, _UNKNOWN) if isinstance(owner, ModuleType) else _UNKNOWN
            )
        if isinstance(node, ast.Constant):
            return node.value
        if not isinstance(node, ast.Name):
            return _UNKNOWN
        if node.id in self._locals:
            return self._constants.get(node.id, _UNKNOWN)
        return self._scope.get(node.id, vars(builtins).get(node.id, _UNKNOWN))

    def _call(self, node: ast.Call) -> Sources:
        """The pointers that a call's result may hold. It also notes those that are written to."""
        import triton.language as tl

        function = self._named(node.func)
        given = [self._value(x) for x in node.args]
        named = {x.arg: self._value(x.value) for x in node.keywords}
        everything = self._value(node.func).union(*given, *named.values())
        name = None
        if _is_tritons(function):
            name = getattr(function, "__name__", None)
        elif getattr(function, "__module__", None) == "builtins":
            name = "builtin"
        elif _is_jitted(function) and self._depth < _DEEPEST:
            return self._enter(function.fn, node, given, named)
        elif function is _UNKNOWN and isinstance(node.func, ast.Attribute):
            method = node.func.attr
            if any(hasattr(x, method) for x in (tl.tensor, tl.tensor_descriptor)):
                name, given = method, [self._value(node.func.value), *given]
            elif not everything - {_POINTER_TYPE, _LOADED}:  # such as a question to a type
                return everything
        if name is None or name in _RUN_ANYTHING or name in _TAKE_FUNCTIONS:
            self._found.update(everything - {_POINTER_TYPE})
            return everything | {_LOADED}
        if any(isinstance(x, ast.Starred) for x in node.args) or None in named:
            given = [everything, everything]
        return self._builtin(name, given, named, everything)

    def _builtin(
        self, name: str, given: list[Sources], named: dict[Any, Sources], everything: Sources
    ) -> Sources:
        if name in _READS:
            return Sources([_LOADED])
        if name in _WRITES or name.startswith("atomic_"):
            targets = given[:1] or [x for key, x in named.items() if key in _TARGETS]
            self._found.update(_NONE.union(*targets or [everything]) - {_POINTER_TYPE})
            return Sources([_LOADED])
        if name in _CASTS and _POINTER_TYPE in everything:
            source = given[0] if given else everything
            if _LOADED in source or not source - {_POINTER_TYPE}:
                self._found.add(_POINTER_TYPE)
            return everything - {_POINTER_TYPE}
        if name in ("make_block_ptr", "make_tensor_descriptor"):
            return (given[0] if given else named.get("base", everything)) | everything & {_LOADED}
        return everything

    def _enter(
        self, function: Any, node: ast.Call, given: list[Sources], named: dict[Any, Sources]
    ) -> Sources:
        names = list(inspect.signature(function).parameters)
        constants: dict[Any, Any] = {}
        is_spread = any(isinstance(x, ast.Starred) for x in node.args) or None in named
        if is_spread or function.__code__.co_flags & inspect.CO_VARARGS:
            values = dict.fromkeys(names, _NONE.union(*given, *named.values()))
        else:
            values = dict(zip(names, given)) | named
            arguments = dict(zip(names, node.args)) | {x.arg: x.value for x in node.keywords}
            constants = {name: self._named(x) for name, x in arguments.items()}
        return _Body(function, values, constants, self._found, self._depth + 1).run()
