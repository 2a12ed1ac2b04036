"""Generated matmuls: tiles for the shape and the chip, and pieces of the inner size."""

import math
import re
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from fuzz.run import last_alternatives
from support import assert_same, normal, sampled

import tcompile as tc
from tcompile.machine.chips import CHIPS, nvidia_chip

pytestmark = pytest.mark.usefixtures("no_libraries")

GPUS = {name: chip for name, chip in CHIPS.items() if name != "cpu"}
GPUS |= {"sm_86": nvidia_chip(86, 99 << 10, 82), "sm_89": nvidia_chip(89, 99 << 10, 128)}


def meta(*shape, dtype=tc.bfloat16, grad=False):
    return tc.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def launches(fn, *args, target="sm_90", builds=False, **options):
    chips = GPUS | CHIPS
    with patch.dict(CHIPS, chips), patch("tcompile.report.describe.has_triton", lambda: builds):
        (graph,) = tc.explain(fn, *args, target=target, **options).to_dict()["graphs"]
    return graph["forward"] + graph["backward"]


def filled(launch, target="sm_90"):
    waves = launch["programs"] / GPUS[target].units
    return waves / math.ceil(waves)


def on_sm_90(units):
    """With few units, the large tiles come at sizes that the interpreter can run."""
    tiles = replace(CHIPS["sm_90"].tiles, has_descriptors=False)
    return patch.dict(CHIPS, sm_90=replace(CHIPS["sm_90"], units=units, tiles=tiles))


def tiles_of(launch):
    """A persistent kernel has a program for each unit, however its tiles fall into waves."""
    looped = re.search(r"range\(tl.program_id\(0\), (\d+), tl.num_programs", launch["source"])
    return {"programs": int(looped[1])} if looped else launch


def test_the_gpts_matmuls_fill_their_waves_with_few_more_launches():
    with tc.device("meta"):
        model = runpy.run_path(Path(__file__).parents[2] / "examples/gpt.py")["GPT"]().bfloat16()
    args = model, meta(8, 1024, dtype=tc.int64), meta(8, 1024, dtype=tc.int64)
    step = launches(*args)
    matmuls = [launch for launch in step if launch["name"].startswith("matmul")]
    assert len(matmuls) >= 12 * 12 + 3 and min(map(filled, matmuls)) >= 0.7
    assert min(filled(tiles_of(launch)) for launch in matmuls) >= 0.7
    with patch("tcompile.machine.tiling._best_pieces", lambda whole: 1):
        unsplit = launches(*args)
    assert sum(launch["name"] == "matmul_split" for launch in step) >= 36
    assert len(step) <= min(len(unsplit) + 6, 340)
    assert sum(x["flops"] for x in step) == pytest.approx(sum(x["flops"] for x in unsplit), 1e-3)


SHAPES = [(8192, 768, 768), (768, 8192, 768), (16, 4096, 4096), (64, 1 << 18, 64), (512,) * 3]


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_most_of_a_chip_has_work(shape, target):
    rows, depth, columns = shape
    first, *_ = launches(tc.matmul, meta(rows, depth), meta(depth, columns), target=target)
    assert filled(tiles_of(first), target) >= 0.4


def test_a_symbolic_size_gets_a_large_tile_and_no_pieces():
    (launch,) = launches(tc.matmul, meta(40, 4096), meta(4096, 24), dynamic=True)
    assert "tl.zeros((128, 128)" in launch["source"]


def layer(xp, x, weight, bias):
    return xp.nn.functional.gelu(xp.nn.functional.linear(x, weight, bias))


def biased(xp, x, weight, bias):
    return xp.nn.functional.linear(x, weight, bias)


def gated(xp, x, gate, up):
    return (x @ gate).sigmoid() * (x @ up)


def stacked(xp, a, b):
    return a.mT @ b


def normed(xp, x, weight):
    return (x @ weight).softmax(-1)


# Programs that are split, with their inputs' shapes.
DEEP = {
    "uneven": (layer, [(37, 2100), (45, 2100), (45,)]),
    "even": (biased, [(32, 2048), (32, 2048), (32,)]),
    "siblings": (gated, [(20, 2100), (2100, 33), (2100, 33)]),
    "batch": (stacked, [(2, 2, 2300, 20), (2, 2, 2300, 17)]),
    "rows": (normed, [(20, 2100), (2100, 33)]),
    "many": (stacked, [(40_000, 5), (40_000, 7)]),
}


def operands(xp, shapes, dtype, device="cpu"):
    scale = max(map(max, shapes)) ** -0.25
    made = [(normal(xp, *shape, seed=n) * scale).bfloat16() for n, shape in enumerate(shapes)]
    return [x.to(device, getattr(xp, dtype)) for x in made]


def check(fn, compiled, shapes, dtype="float32", device="cpu"):
    expected = fn(torch, *operands(torch, shapes, "float64"))
    got = compiled(*operands(tc, shapes, dtype, device))
    assert got.dtype is getattr(tc, dtype)
    assert_same(got.cpu().double(), expected, 1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("case", DEEP)
def test_pieces_add_up(case):
    fn, shapes = DEEP[case]
    first, *_ = launches(partial(fn, tc), *(meta(*shape, dtype=tc.float32) for shape in shapes))
    assert first["name"] == "matmul_split"
    check(fn, tc.compile(partial(fn, tc), backend="triton"), shapes)


@pytest.mark.parametrize("case", sampled(["uneven", "even", "batch"], 3))
def test_pieces_add_up_on_a_gpu(case, cuda):
    fn, shapes = DEEP[case]
    shapes = [tuple(4 * n if n > 2000 else n for n in shape) for shape in shapes]
    first, *_ = launches(partial(fn, tc), *(meta(*shape) for shape in shapes), target="sm_80")
    assert first["name"] == "matmul_split"
    check(fn, tc.compile(partial(fn, tc), dynamic=False), shapes, "bfloat16", "cuda")


def test_pieces_of_a_symbolic_size_may_be_empty():
    compiled = tc.compile(partial(stacked, tc), backend="triton")
    for tokens in (3000, 3100):
        check(stacked, compiled, [(tokens, 20), (tokens, 17)])
    before = tc.stats()
    for tokens in (5, 130, 4097):
        check(stacked, compiled, [(tokens, 20), (tokens, 17)])
    after = tc.stats()
    assert after["graphs_compiled"] == before["graphs_compiled"]
    assert after["launches"]["triton"] == before["launches"]["triton"] + 3 * 2


def test_the_largest_tile_and_the_smaller_one_that_stands_in_for_it():
    shapes = [(250, 72), (504, 72), (504,)]
    with on_sm_90(units=2):
        (launch,) = launches(partial(biased, tc), *(meta(*shape) for shape in shapes))
        assert "tl.zeros((128, 256)" in launch["source"]
        check(biased, tc.compile(partial(biased, tc), backend="triton"), shapes, "bfloat16")
        with last_alternatives():
            (launch,) = launches(partial(biased, tc), *(meta(*shape) for shape in shapes))
            assert "tl.num_programs" in launch["source"] and launch["programs"] == 4
            check(biased, tc.compile(partial(biased, tc), backend="triton"), shapes, "bfloat16")


BUILT = {
    "square": (biased, [(8192, 4096), (4096, 4096), (4096,)]),
    "layer": (layer, [(8192, 768), (3072, 768), (3072,)]),
    "gated": (gated, [(4096, 1024), (1024, 2816), (1024, 2816)]),
    "odd": (biased, [(4099, 1027), (2051, 1027), (2051,)]),
    "decoding": (biased, [(16, 4096), (4096, 4096), (4096,)]),
}
BUILDS = [(case, target) for target in GPUS for case in BUILT]


@pytest.mark.parametrize("build", sampled(BUILDS, every=32), ids=str)
def test_no_spills_and_within_shared_memory(build):
    (fn, shapes), target = BUILT[build[0]], build[1]
    args = [meta(*shape, grad=True) for shape in shapes]
    for launch in launches(partial(fn, tc), *args, target=target, builds=True):
        assert launch["spill_bytes"] == 0, launch["source"]
        assert launch["shared_bytes"] <= GPUS[target].shared_bytes
