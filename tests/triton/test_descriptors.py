"""Matmuls that load through tensor descriptors.

The simulated GPU cannot run those instructions. So values come from Triton's interpreter, the
instructions are read, and launches are checked on sm_80, where Triton turns descriptors into pointers.
"""

import re
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile as tc
from tcompile.codegen.triton import matmul
from tcompile.machine.chips import CHIPS
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.triton import interpreter, toolchain

pytestmark = pytest.mark.usefixtures("no_libraries")


def small(chip):
    """With two units, a program takes several large tiles at sizes that are quick to run."""
    costs = replace(chip.costs, launch_seconds=1e-9, bytes_per_second=1e15)
    return replace(chip, units=2, costs=costs, tiles=replace(chip.tiles, has_descriptors=True))


@pytest.fixture
def ran(monkeypatch):
    """For each matmul that the interpreter runs, whether it had descriptors."""
    seen, interpret = [], interpreter._interpret

    def noting(function, *rest):
        if function.name.startswith("matmul"):
            seen.append("make_tensor_descriptor" in function.source)
        interpret(function, *rest)

    monkeypatch.setattr(interpreter, "_interpret", noting)
    monkeypatch.setitem(CHIPS, "sm_90", small(CHIPS["sm_90"]))
    return seen


def layer(xp, x, weight, bias):
    return xp.nn.functional.linear(x, weight, bias).tanh()


def with_column_sums(xp, a, b):
    product = (a @ b).sin()
    return product, product.float().sum(0)


PROGRAMS = {
    "rows by rows": (lambda xp, a, b: a @ b, [(250, 200), (200, 504)]),
    "both transposed": (lambda xp, a, b: a.T @ b.T, [(200, 248), (504, 200)]),
    "a layer": (layer, [(2, 125, 200), (248, 200), (248,)]),
    "slices": (lambda xp, a, b: a[3:, 8:-3] @ b[:-3, 16:], [(253, 216), (208, 272)]),
    "siblings": (lambda xp, x, a, b: (x @ a).sigmoid() * (x @ b), [(250, 200), *[(200, 120)] * 2]),
    "column sums": (with_column_sums, [(250, 200), (200, 248)]),
    "pieces": (lambda xp, a, b: a.T @ b, [(2100, 120), (2100, 128)]),
}


def operands(xp, shapes, dtype):
    made = [(normal(xp, *shape, seed=n) / 4).bfloat16() for n, shape in enumerate(shapes)]
    return [x.to(getattr(xp, dtype)) for x in made]


def check(got, fn, shapes):
    expected = fn(torch, *operands(torch, shapes, "float64"))
    got, expected = ([x] if not isinstance(x, tuple) else x for x in (got, expected))
    assert_same([x.cpu().double() for x in got], [x.double() for x in expected], 2e-2)


@pytest.mark.parametrize("case", PROGRAMS)
def test_values(case, ran):
    fn, shapes = PROGRAMS[case]
    compiled = tc.compile(partial(fn, tc), backend="triton")
    with counted() as rise:
        check(compiled(*operands(tc, shapes, "bfloat16")), fn, shapes)
    assert ran == [True] and rise["triton"] == 1 + (case in ("pieces", "column sums"))


@pytest.mark.parametrize("case", ["column sums", "pieces"])
def test_half_a_tile_at_a_time(case, ran, monkeypatch):
    forms = matmul.forms_from
    monkeypatch.setattr(matmul, "forms_from", lambda *args: (x for x in forms(*args) if x.halved))
    monkeypatch.setattr("tcompile.runtime.memo.compiler_version", lambda: "in halves")
    test_values(case, ran)


def shifted(x):
    """The same values, two bytes past an aligned address."""
    return tc.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def test_an_operand_that_is_not_aligned_gets_plain_loads(ran):
    fn, shapes = PROGRAMS["rows by rows"]
    compiled, (a, b) = tc.compile(partial(fn, tc), backend="triton"), operands(tc, shapes, "half")
    for pair in ((a, b), (shifted(a), b), (a, shifted(b))):
        check(compiled(*pair), fn, shapes)
    assert ran == [True, False, False]


def test_symbolic_sizes_get_descriptors_where_their_rows_are_aligned(ran):
    def fn(xp, a, b):
        return a[1:] @ b

    compiled = tc.compile(partial(fn, tc), backend="triton", dynamic=True)
    for rows, depth, columns in ((250, 208, 272), (130, 201, 272), (9, 16, 32), (130, 208, 77)):
        shapes = [(rows, depth), (depth, columns)]
        check(compiled(*operands(tc, shapes, "half")), fn, shapes)
    assert ran == [True, False, True, False]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, 1:] @ x[1:],  # it starts at an odd address
        lambda x: x[:, ::2] @ x[:2048],
        lambda x: x[:1].expand(4096, 4096) @ x,
        lambda x: x.view(2, 2048, 4096) @ x.view(2, 4096, 2048),
        lambda x: x.float() @ x.float().exp(),
        lambda x: x[:256, :256] @ x[:256, :256],
    ],
)
def test_what_descriptors_cannot_or_need_not_describe(fn):
    x = tc.empty(4096, 4096, dtype=tc.bfloat16, device="meta")
    with patch("tcompile.report.describe.has_triton", lambda: False):
        assert "make_tensor_descriptor" in tc.explain(lambda x: x @ x, x).stage("triton")
        assert "make_tensor_descriptor" not in tc.explain(fn, x).stage("triton")


LARGE = {
    "a layer": (layer, [(8192, 768), (3072, 768), (3072,)]),
    "pieces": (PROGRAMS["pieces"][0], [(8192, 3072), (8192, 768)]),
    "both transposed": (PROGRAMS["both transposed"][0], [(4096, 4096)] * 2),
}
BUILDS = [(case, target) for target in ("sm_90", "sm_100") for case in LARGE]


@pytest.mark.parametrize("build", sampled(BUILDS, every=8), ids=str)
def test_the_instructions_and_the_entry_point(build):
    (fn, shapes), target = LARGE[build[0]], build[1]
    args = [tc.empty(shape, dtype=tc.bfloat16, device="meta") for shape in shapes]
    with patch("tcompile.report.describe.has_triton", lambda: False):
        (joint,) = tc.explain(partial(fn, tc), *args, target=target)._joints
    binary = toolchain.build(joint.forward.plan.launches[0].code, CHIPS[target])
    function, ptx = binary.function, binary.assembly
    assert function.scratch_bytes == 256 and not binary.spill_bytes
    assert ptx.count("tensormap.cp_fenceproxy") == ptx.count("fence.proxy.tensormap") == 2
    assert ("wgmma.mma_async" if target == "sm_90" else "tcgen05.mma") in ptx
    # Pipelined, each operand's loads are there once for each stage.
    assert ptx.count("cp.async.bulk.tensor.2d") >= 2 * function.stages
    parameters = re.findall(r"\.param (\.\w+)[^,\n]* (\w+_param_\d+)", ptx)
    assert [kind for kind, _ in parameters] == [".u64"] * (len(function.signature) + 2)
    scratch, profile = (f"[{name}]" in ptx for _, name in parameters[-2:])
    assert scratch and not profile


@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_each_launch_has_scratch_memory_for_all_its_programs(library, monkeypatch, mode):
    gpu, work, given = cuda_device.open_gpu(0), library._work, []

    def noting(function, programs, *rest):
        launch = work(function, programs, *rest)
        given.append(scratch := launch.args[-1][-2])

        def run():
            if scratch:  # as the kernel would on sm_90, so that it spoils whatever else lies there
                library._memory.view(scratch, programs * 256)[:] = 255
            launch()

        return run

    def fn(xp, a, b):
        return (a @ b).flip(0).sum(1)

    monkeypatch.setattr(gpu, "chip", small(gpu.chip))
    monkeypatch.setattr(library, "_work", noting)
    shapes, compiled = [(250, 192), (192, 128)], tc.compile(partial(fn, tc), mode=mode)
    a, b = (x.cuda() for x in operands(tc, shapes, "bfloat16"))
    for _ in range(3):
        check(compiled(a, b), fn, shapes)
    assert given[0] and not given[1] and all(given[::2])
    assert library.calls["cuGraphLaunch"] == (2 if mode else 0)
    odd = shifted(a)
    given.clear()
    check(compiled(odd, b), fn, shapes)
    assert given == [0, 0]
