"""Makes a failing program as small as it can be while it still fails in the same way."""

import re
from dataclasses import replace

import torch

from .generate import NAME, is_valid
from .program import Input, scope


def shrink(program, fails):
    while True:
        smaller = (tidied(p) for p in simpler(program))
        better = next((p for p in smaller if p != program and is_valid(p) and fails(p)), None)
        if better is None:
            return program
        program = better


def tidied(program):
    used = set(NAME.findall(" ".join(program.lines + program.results)))
    inputs = {n: x for n, x in program.inputs.items() if n in used}
    between = tuple(x for x in program.between if x[1] in (*inputs, *program.results))
    return replace(program, inputs=inputs, between=between)


def simpler(program):
    """Each of these is a step down a well-founded order, so shrinking ends."""
    lines, results = program.lines, program.results
    names = [line.partition(" = ")[0] for line in lines]
    for action in program.between:
        yield replace(program, between=tuple(x for x in program.between if x != action))
    for end in range(1, len(lines)):
        yield replace(program, lines=lines[:end], results=(names[end - 1],))
    for result in results if len(results) > 1 else ():
        yield replace(program, results=tuple(r for r in results if r != result))
    values = _values(program)
    for at, name in enumerate(names):
        rest = replace(program, lines=lines[:at] + lines[at + 1 :])
        yield rest
        for operand in dict.fromkeys(NAME.findall(lines[at])[1:]):
            yield _renamed(rest, name, operand)
        x = values[name]
        given = Input(
            tuple(x.shape), str(x.dtype).removeprefix("torch."), grad="leaf" * x.requires_grad
        )
        yield replace(rest, inputs=program.inputs | {name: given})
    for option in program.options:
        yield replace(program, options={k: v for k, v in program.options.items() if k != option})
    yield replace(program, backward="outside")
    yield replace(program, miniature=False)
    for name, x in program.inputs.items():
        for plainer in (x._replace(layout="contiguous"), x._replace(grad="")):
            yield replace(program, inputs=program.inputs | {name: plainer})
    for size in sorted({n for x in program.inputs.values() for n in x.shape}, reverse=True):
        for less in sorted(n for n in {1, 2, 3, size // 2, size - 1} if 0 < n < size):
            yield program.resized(lambda n, size=size, less=less: less if n == size else n)


def _values(program):
    names = scope(torch) | {name: x.make(torch, name)[1] for name, x in program.inputs.items()}
    exec("\n".join(("edges = []", *program.lines)), names)
    return names


def _renamed(program, old, new):
    def rename(texts):
        return tuple(re.sub(rf"\b{old}\b", new, text) for text in texts)

    return replace(program, lines=rename(program.lines), results=rename(program.results))
