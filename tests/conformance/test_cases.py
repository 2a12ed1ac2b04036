"""Runs each case in `cases/` on tcompile and on eager PyTorch, which must observe the same.

A case is `def case_name(xp)`. Its docstring is the rule, and it returns what it observed.
"""

import functools
import gc
from pathlib import Path

import pytest
import torch
from support import assert_same, sampled

import tcompile

pytestmark = pytest.mark.filterwarnings("ignore")
FOLDER = Path(__file__).parent / "cases"
COMPILING = ("compiled", "numerics")


@functools.cache
def code_of(topic):
    path = FOLDER / f"{topic}.py"
    return compile(path.read_text(), str(path), "exec")


def load(topic):
    """The cases of a topic, with globals of their own, since some cases change those."""
    namespace = {"__name__": topic}
    exec(code_of(topic), namespace)
    return namespace


CASES = [
    f"{path.stem}.{name.removeprefix('case_')}"
    for path in sorted(FOLDER.glob("*.py"))
    for name in load(path.stem)
    if name.startswith("case_")
]
COMPILED_CASES = [case for case in CASES if case.startswith(COMPILING)]


def observe(case, xp, compile):
    """With no cycle collector: what is freed must be freed at once."""
    topic, name = case.split(".")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xp, "compile", compile)
        gc.disable()
        try:
            return load(topic)[f"case_{name}"](xp)
        finally:
            gc.enable()


def uncompiled(function, **options):
    return function


# The PyTorch on a machine that has a GPU may be older than the one that the tests install.
SINCE_2_13 = (
    "backward_inputs.empty_inputs",
    "derivatives.inputs_as_a_dict",
    "function_outputs.keywords_and_defaults",
)


def check(case, compile):
    if case in SINCE_2_13 and torch.__version__ < "2.13":
        pytest.skip("this PyTorch predates the behaviour")
    assert_same(observe(case, tcompile, compile), observe(case, torch, uncompiled))


@pytest.mark.parametrize("case", CASES)
def test_eager(case):
    check(case, uncompiled)


@pytest.mark.one_in(11)
@pytest.mark.parametrize("case", COMPILED_CASES)
def test_c(case):
    check(case, functools.partial(tcompile.compile, backend="c"))


@pytest.mark.parametrize("case", sampled(COMPILED_CASES, 6))
def test_triton(case):
    check(case, functools.partial(tcompile.compile, backend="triton"))


# These name the CPU, or watch the memory of a NumPy array.
ON_THE_HOST = (
    "engine.buffers_freed_during_backward",
    "function.saved_tensors_are_released",
    "saving.checkpoint_keeps_autocast",
)


@pytest.mark.parametrize("case", sampled([c for c in CASES if c not in ON_THE_HOST], 124))
def test_on_cuda(case, on_cuda):
    check(case, tcompile.compile)
