"""A few blocks of the fuzzer's programs. `python -m tests.fuzz` runs any number."""

import pytest
from support import sampled

from tcompile.ir import primitives as P

from .compare import UNSTABLE, build_together, compare
from .found import FOUND
from .generate import generate
from .nested import generate_nested
from .program import Input, Program
from .shrink import shrink

BLOCK = 15


@pytest.mark.parametrize("block", sampled(range(120), every=120))
def test_random_programs_equal_pytorch(block):
    programs = [generate(seed) for seed in range(block * BLOCK, (block + 1) * BLOCK)]
    build_together(programs)
    differences = [(program, found) for program in programs if (found := compare(program))]
    for program, found in differences:
        assert found.kind == UNSTABLE, f"{found.way}: {found.details}\n{program}"
    assert len(differences) <= 2


@pytest.mark.parametrize("block", sampled(range(40), every=40))
def test_nested_transforms_equal_pytorch(block):
    programs = [generate_nested(seed) for seed in range(block * 12, (block + 1) * 12)]
    build_together(programs[:4])
    for number, program in enumerate(programs):
        found = compare(program, ["eager", "c" if number < 4 else "numpy"])
        assert not found or found.kind == UNSTABLE, f"{found.way}: {found.details}\n{program}"


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", FOUND)
def test_programs_that_once_failed(name):
    assert compare(FOUND[name]) is None


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(P.Erf, "numpy", P.Tanh.numpy)
    lines = "v0 = a0 * a1", "v1 = v0.sum(0)", "v2 = v1.erf()", "v3 = v2 + a0", "v4 = v3.flip(1)"
    inputs = {"a0": Input((5, 7), layout="stepped", grad="leaf"), "a1": Input((7,))}
    program = Program(inputs, lines, ("v4", "v0"))
    assert compare(program, ["eager"]).kind == "values"
    small = shrink(program, lambda smaller: compare(smaller, ["eager"]) is not None)
    assert len(small.lines) == 1 and ".erf()" in small.lines[0]
    assert [set(x.shape) for x in small.inputs.values()] == [{1}]
    assert eval(str(small)) == small
