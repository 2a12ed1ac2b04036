"""The CPU's convolution kernel, against PyTorch in float64."""

import tracemalloc

import pytest
import torch
from support import assert_same, counted, normal, sampled

import tcompile
from tcompile.codegen import backends
from tcompile.codegen.c import convolution as blocking
from tcompile.passes import convolution as pieces

from .convolution_cases import random_case


def laid_out(xp, shape, layout, dtype):
    x = normal(xp, *shape).to(dtype)
    if layout == "channels last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return xp.stack([x, x], -1)[..., 1] if layout == "stepped" else x


def results(xp, case, dtype, wrap=lambda fn: fn):
    name, shapes, layouts, options = case
    args = [laid_out(xp, *pair, dtype).requires_grad_() for pair in zip(shapes, layouts)]
    out = wrap(lambda x, w: getattr(xp, name)(x, w, **options))(*args)
    return [out, *xp.autograd.grad(out, args, laid_out(xp, out.shape, layouts[2], dtype))]


def check(case, dtype="float32", **options):
    expected = [x.to(getattr(torch, dtype)) for x in results(torch, case, torch.float64)]
    dtype = getattr(tcompile, dtype)
    assert_same(results(tcompile, case, dtype), expected)
    with counted() as rise:
        got = results(tcompile, case, dtype, lambda fn: tcompile.compile(fn, **options))
    assert_same(got, expected)
    assert rise["c"] and not rise["fallbacks"]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocking, "MOST_POSITIONS", 20)
    monkeypatch.setattr(blocking, "WIDEST_BLOCK", 16)
    monkeypatch.setattr(pieces, "SHORTEST_PIECE", 32)
    monkeypatch.setattr(backends, "remembered", lambda folder, nodes, roles, run, options: run())


@pytest.mark.parametrize("seed", sampled(range(300), every=10))
def test_random_convolutions(seed):
    check(random_case(seed), "float64" if seed % 7 == 6 else "float32", dynamic=seed % 3 == 0)


@pytest.mark.parametrize("seed", sampled(range(300, 500), every=20))
def test_random_convolutions_in_many_boxes_and_blocks(seed, small_blocks):
    check(random_case(seed), dynamic=seed % 3 == 0)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "name", ["conv2d", pytest.param("conv_transpose2d", marks=pytest.mark.long)]
)
@pytest.mark.parametrize("layout", ["plain", "channels last", "stepped"])
def test_windows_of_one_pixel(layout, name, dynamic):
    weight = (130, 140, 1, 1) if name == "conv2d" else (140, 130, 1, 1)
    check((name, [(2, 140, 11, 13), weight], [layout] * 3, {}), dynamic=dynamic)


@pytest.mark.parametrize("groups", [1, 2, 12])
def test_one_graph_serves_all_sizes_of_image(groups):
    def convolve(xp, x):
        weight = normal(xp, 12, 12 // groups, 3, 3, grad=True)
        out = functions[xp](x, weight)
        return out, xp.autograd.grad(out, [x, weight], normal(xp, *out.shape))

    def function(xp):
        return lambda x, weight: xp.conv2d(x, weight, stride=2, padding=1, groups=groups)

    functions = {torch: function(torch), tcompile: tcompile.compile(function(tcompile))}
    with counted() as rise:
        for n, h, w in [(2, 8, 9), (3, 11, 14), (2, 5, 5), (7, 6, 90), (5, 75, 7), (4, 64, 64)]:
            assert_same(
                *[convolve(xp, normal(xp, n, 12, h, w, grad=True)) for xp in functions][::-1]
            )
    assert rise["graphs_compiled"] == 4  # both halves, for the first sizes and then for all


@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("groups", [1, 4, 32])
def test_nothing_is_copied(memory_format, groups):
    x, weight = (
        tcompile.zeros(shape).to(memory_format=getattr(tcompile, memory_format)).requires_grad_()
        for shape in [(2, 32, 16, 16), (32, 32 // groups, 3, 3)]
    )
    report = tcompile.explain(
        lambda x, w: tcompile.conv2d(x, w, padding=1, groups=groups), x, weight, target="cpu"
    )
    (graph,) = report.to_dict()["graphs"]
    names = sorted(kernel["name"] for kernel in graph["forward"] + graph["backward"])
    assert names == ["convolution", "convolution_image_gradient", "convolution_weight_gradient"]


def test_the_weights_gradient_of_a_long_image_takes_little_memory():
    x, weight = tcompile.zeros(1, 128, 300, 4), tcompile.zeros(128, 128, 3, 3, requires_grad=True)
    limit = 8 * (x.nbytes + weight.nbytes)

    def convolve(x, weight):
        return tcompile.conv2d(x, weight, padding=1)

    (graph,) = tcompile.explain(convolve, x, weight, target="cpu").to_dict()["graphs"]
    assert graph["peak_bytes"] < limit
    out = convolve(x, weight)
    tracemalloc.start()  # eager's arrays are NumPy's
    out.backward(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes < peak < limit
