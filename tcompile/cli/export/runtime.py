"""The helpers that an exported file needs, and no others."""

from __future__ import annotations

import ast
import re
from pathlib import Path

from ...runtime.triton.corrections import corrections_source

_HERE = Path(__file__).parent
# Read as text, since this process may have no torch.
_FILES = _HERE / "runtime.txt", _HERE.parent.parent / "torch_backend" / "library_calls.py"
# The interpreter's corrections that only kernels with this text need.
_ONLY_FOR = {"dot": "tl.dot(", "scan": "scan(", "assembly": "inline_asm"}


def helpers_for(source: str) -> list[str]:
    texts = [path.read_text("utf-8") for path in _FILES]
    known = {
        statement.name: ast.get_source_segment(text, statement) or ""
        for text in texts
        for statement in ast.parse(text).body
        if isinstance(statement, ast.FunctionDef | ast.ClassDef)
    }
    known["_corrections"] = _corrections_for(source)
    wanted, waiting = set[str](), [source]
    while waiting:
        found = known.keys() & set(re.findall(r"\w+", waiting.pop())) - wanted
        wanted |= found
        waiting += [known[name] for name in found]
    return [text for name, text in known.items() if name in wanted]


def _corrections_for(source: str) -> str:
    text = corrections_source()
    unused = {name for name, sign in _ONLY_FOR.items() if sign not in source}
    dropped: set[int] = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and node.name in unused:
            dropped.update(range(node.lineno, (node.end_lineno or 0) + 2))  # and the blank line
        elif isinstance(node, ast.Name) and node.id in unused:  # its row of the list
            dropped.add(node.lineno)
    return "\n".join(line for n, line in enumerate(text.splitlines(), 1) if n not in dropped)
