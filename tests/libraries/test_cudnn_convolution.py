"""On a GPU a convolution is one node, which cuDNN runs."""

import pytest
import torch
from library_steps import check_against_float64, meta, planned, steps, tensors
from support import assert_same, normal, sampled

import tcompile as tc
import tcompile.nn.functional as F

CASES = {
    "3x3": ("conv2d", [(2, 4, 6, 5), (6, 4, 3, 3)], {"padding": 1}),
    "strided": (
        "conv2d",
        [(2, 3, 8, 7), (4, 3, 3, 2), (4,)],
        {"stride": (2, 3), "padding": (1, 0)},
    ),
    "depthwise": ("conv2d", [(1, 4, 7, 7), (4, 1, 3, 3)], {"groups": 4, "dilation": 2}),
    "1x1": ("conv2d", [(2, 4, 1, 1), (1, 4, 1, 1)], {}),
    "uneven padding": ("conv2d", [(1, 2, 5, 5), (2, 2, 2, 4)], {"padding": "same"}),
    "1-D, no batch": ("conv1d", [(4, 9), (6, 2, 3)], {"groups": 2, "stride": 2}),
    "3-D": ("conv3d", [(2, 2, 4, 4, 5), (3, 2, 2, 3, 3)], {"padding": 1}),
    "transposed": (
        "conv_transpose2d",
        [(2, 4, 3, 4), (4, 3, 3, 3)],
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "output padding alone": (
        "conv_transpose2d",
        [(1, 2, 3, 3), (2, 2, 3, 3)],
        {"dilation": 2, "output_padding": 1},
    ),
}


def last(x):
    format = {4: "channels_last", 5: "channels_last_3d"}.get(x.ndim, "contiguous_format")
    return x.contiguous(memory_format=getattr(torch if torch.is_tensor(x) else tc, format))


def convolution(case, arrange):
    name, _, options = CASES[case]
    return lambda xp: lambda *args: getattr(xp.nn.functional, name)(*map(arrange, args), **options)


WAYS = [
    (case, layout, way)
    for way in ("compiled", "eager")
    for layout in ("channels-last", "contiguous")
    for case in CASES
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("way", sampled(WAYS, 14, ids="-".join))
def test_values_and_gradients_are_pytorchs(cuda, way):
    make = convolution(way[0], last if way[1] == "channels-last" else lambda x: x)
    wrap = tc.compile if way[2] == "compiled" else lambda fn: fn
    check_against_float64(make, CASES[way[0]][1], "float32", wrap)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("which", [(), (0,), (1,)])
def test_the_result_has_pytorchs_layout(case, which):
    def result(xp):
        args = tensors(xp, CASES[case][1], "float32")
        args = [last(x) if place in which else x for place, x in enumerate(args)]
        return convolution(case, lambda x: x)(xp)(*args)

    got, expected = result(tc), result(torch)
    assert_same(got, expected)
    assert all(n == 1 or a == b for n, a, b in zip(got.shape, got.stride(), expected.stride()))


def test_channels_last_takes_three_steps(monkeypatch):
    x, w = (
        last(meta(*shape, grad=False)).requires_grad_()
        for shape in [(32, 64, 56, 56), (64, 64, 3, 3)]
    )

    def fn(x, w):
        return F.conv2d(x, w, padding=1)

    names = ["convolution", "convolution_image_gradient", "convolution_weight_gradient"]
    assert steps(planned(fn, x, w)) == [f"cudnn {name}" for name in names]
    monkeypatch.setattr(tc.backends.cudnn, "enabled", False)
    graph = planned(fn, x, w)
    assert not any("cudnn" in step for step in steps(graph))
    assert "enabled is off" in graph["not_in_library"][0]["reason"]


def test_with_no_library_it_is_generated(library, monkeypatch):
    monkeypatch.setattr(tc.config, "libraries", False)
    monkeypatch.setattr(tc.backends.cudnn, "allow_tf32", False)
    check_against_float64(convolution("3x3", last), CASES["3x3"][1], "float32", tc.compile)
    assert not library.cudnn.built and not library.cublas.calls


def test_a_second_derivative(cuda):
    def penalty(xp):
        def fn(x, w):
            y = xp.nn.functional.conv2d(x, w, stride=2, padding=1)
            return xp.autograd.grad(y.square().sum(), x, create_graph=True)[0]

        return fn

    check_against_float64(penalty, CASES["3x3"][1], "float32", lambda fn: fn)


def test_the_settings_mean_what_they_mean_in_pytorch(library, monkeypatch):
    x, w = (normal(tc, *shape).cuda() for shape in CASES["3x3"][1])

    def barred():
        F.conv2d(x, w)
        return set(library.cudnn.calls[-1].notes) - {"DOWN_CONVERT_INPUTS"}

    assert tc.backends.cudnn.conv.fp32_precision == torch.backends.cudnn.conv.fp32_precision
    assert barred() == set()
    monkeypatch.setattr(tc.backends.cuda.matmul, "allow_tf32", True)
    monkeypatch.setattr(tc.backends.cudnn.conv, "fp32_precision", "ieee")
    monkeypatch.setattr(tc.backends.cudnn, "deterministic", True)
    assert barred() == {"TENSOR_CORE", "NONDETERMINISTIC"}


@pytest.mark.parametrize("allowed", [False, True])
def test_a_generated_convolution_follows_its_own_tf32_switch(allowed, monkeypatch):
    monkeypatch.setattr(tc.config, "libraries", False)
    monkeypatch.setattr(tc.backends.cudnn, "allow_tf32", allowed)
    monkeypatch.setattr(tc.backends.cuda.matmul, "allow_tf32", not allowed)
    x, w = (
        meta(*shape, dtype=tc.float32, grad=False) for shape in [(8, 16, 16, 16), (16, 16, 3, 3)]
    )
    forward = planned(lambda x, w: F.conv2d(x, w).softmax(-1) @ x[0, 0, :14], x, w)["forward"]
    products = [k["source"] for k in forward if "tl.dot" in k["source"]]
    assert ['"tf32"' in source for source in products] == [allowed, not allowed]


@pytest.mark.parametrize("wrap", [lambda fn: fn, tc.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (3, 2, 2), (2, 3, 1), (3, 4, 2)]
)
def test_an_infinity_reaches_only_what_the_kernel_covers(size, stride, dilation, wrap):
    def spread(xp, wrap):
        x, w = tensors(xp, [(1, 2, 4, 3), (2, 2, size, size)], "float32")
        x = x.detach().clone()
        x[0, 0, 1, 1] = float("inf")
        options = {"stride": stride, "dilation": dilation, "padding": 1}
        return wrap(lambda x, w: xp.nn.functional.conv_transpose2d(x, w, **options))(x, w.detach())

    assert_same(spread(tc, wrap), spread(torch, lambda fn: fn))
