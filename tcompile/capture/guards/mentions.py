"""The names that a code object uses, by line. Bytecode is only read here, never interpreted."""

from __future__ import annotations

import dis
import sys
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

Mention = tuple[str, str]  # how a name is used, and the name

_GLOBAL = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_SIMPLE_LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST")
# The special methods that an instruction calls without naming them.
_ARITHMETIC = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{
        "**": "pow",
        "@": "matmul",
        "&": "and",
        "|": "or",
        "^": "xor",
        "<<": "lshift",
        ">>": "rshift",
    },
}
_SPECIAL = {
    **dict.fromkeys(["BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP"], "getitem"),
    **dict.fromkeys(["STORE_SUBSCR", "STORE_SLICE"], "setitem"),
    **dict.fromkeys(["GET_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND"], "iter"),
    **dict.fromkeys(["UNARY_POSITIVE", "CALL_INTRINSIC_1"], "pos"),
    "COMPARE_OP": "eq ne lt le gt ge",
    "UNARY_NEGATIVE": "neg",
    "UNARY_INVERT": "invert",
}
# From Python 3.12 on, events for single instructions are switched for a whole code object, so that
# another thread could make us miss one. There, a line counts whole.
_SEES_INSTRUCTIONS = sys.version_info < (3, 12)


class Mentions(NamedTuple):
    """The names that one code object uses, by where in it they are used."""

    certain: dict[int | None, list[Mention]]  # by line
    conditional: dict[int, list[Mention]]  # by offset: those behind a branch within their line
    offsets: dict[int | None, list[int]]  # of each line's conditional ones


@lru_cache(maxsize=4096)
def mentions_of(code: types.CodeType, file: str) -> Mentions:
    """Read the names that the code uses from its bytecode.

    `file` is only a key of the cache, since equal code can come from two files.
    """
    found = Mentions(defaultdict(list), {}, defaultdict(list))
    instructions: list[dis.Instruction] = []
    prefix = None
    for each in dis.get_instructions(code):  # an instruction's event comes at its first prefix
        prefix = prefix or each
        if each.opname != "EXTENDED_ARG":
            instructions.append(prefix if prefix is each else _with_prefix(each, prefix))
            prefix = None
    branched = set()
    for place, instruction in enumerate(instructions):
        line = instruction.positions and instruction.positions.lineno
        mentions = list(_mentions_at(code, instructions, place))
        if mentions and line in branched:
            found.conditional[instruction.offset] = mentions
            found.offsets[line].append(instruction.offset)
        elif mentions:
            found.certain[line] += mentions
        if _SEES_INSTRUCTIONS and line is not None and "_IF_" in instruction.opname:
            branched.add(line)
    return found


def _with_prefix(instruction: dis.Instruction, prefix: dis.Instruction) -> dis.Instruction:
    return instruction._replace(offset=prefix.offset) if _SEES_INSTRUCTIONS else instruction


def _mentions_at(
    code: types.CodeType, instructions: Sequence[dis.Instruction], place: int
) -> Iterator[Mention]:
    """The names that the instruction at `place` uses, with the special methods that it may call."""
    instruction, before = instructions[place], instructions[place - 1]
    opname, name = instruction.opname, instruction.argval
    if opname in _GLOBAL:
        fixed = name in ("getattr", "hasattr") and _fixed_name(instructions[place + 1 : place + 12])
        yield from [("lookup", name), ("attribute", fixed)] if fixed else [("global", name)]
    elif opname == "IMPORT_NAME":
        yield "import", "." * instructions[place - 2].argval + name
    elif opname in ("STORE_NAME", "DELETE_NAME"):  # of a class body
        return
    elif instruction.opcode in dis.hasname:
        on_first = before.opname == "LOAD_FAST" and before.arg == 0 and code.co_argcount
        yield "own attribute" if on_first else "attribute", name
    elif instruction.opcode in dis.hasfree and opname not in ("MAKE_CELL", "LOAD_CLOSURE"):
        yield "cell", name
    elif opname == "BINARY_OP" and instruction.argrepr.rstrip("=") in _ARITHMETIC:
        method = _ARITHMETIC[instruction.argrepr.rstrip("=")]
        yield from [("special", f"__{form}{method}__") for form in ("", "r", "i")]
    elif opname in _SPECIAL:
        yield from [("special", f"__{method}__") for method in _SPECIAL[opname].split()]
    elif opname == "MATCH_CLASS":
        yield "attribute", "__dict__"
    elif opname == "LOAD_CONST" and isinstance(name, str) and name.isidentifier():
        yield "string", name


def _fixed_name(rest: Sequence[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`, given what follows."""
    if not rest or rest[0].opname not in _SIMPLE_LOADS:
        return None
    rest = rest[1:]
    while rest and rest[0].opname == "LOAD_ATTR":
        rest = rest[1:]
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or not isinstance(rest[0].argval, str):
        return None
    call, count = (rest[2], 3) if rest[1].opname in _SIMPLE_LOADS else (rest[1], 2)
    is_call = call.opname in ("PRECALL", "CALL") and call.arg == count
    return rest[0].argval if is_call else None
