"""Launches write their results where they are wanted, so that no kernel has to move them there."""

import random

import pytest
import torch
from library_steps import check_against_float64, meta, planned, steps, tensors, train
from support import assert_same, normal, sampled

import tcompile as tc
import tcompile.nn.functional as F
from examples.gpt import GPT
from tcompile.passes.library import matmul as matmul_pass


def copies(graph):
    """The generated kernels that compute nothing."""
    kernels = graph["forward"] + graph["backward"]
    return [k for k in kernels if k["name"].startswith(("pointwise", "bundle")) and not k["flops"]]


def packed(xp):
    def fn(x, w, out):
        q, k, v = (x @ w).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = xp.nn.functional.scaled_dot_product_attention(q / 8, k / 8, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2) @ out

    return fn


def unscaled(xp):
    def fn(qkv):
        heads = (x.unflatten(2, (2, 16)).transpose(1, 2) for x in qkv.split(32, 2))
        return xp.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2)

    return fn


@pytest.mark.one_in(2)
@pytest.mark.parametrize("libraries", [True, False])
@pytest.mark.parametrize("batch", [1, 2])
def test_attentions_gradients_are_written_into_their_cat(cuda, monkeypatch, libraries, batch):
    monkeypatch.setattr(tc.config, "libraries", libraries)
    graph = planned(unscaled(tc), meta(batch, 40, 96))
    assert not copies({**graph, "forward": []})
    assert not libraries or steps(graph)[-1] == "cudnn attention_backward"
    check_against_float64(unscaled, [(batch, 40, 96)], "bfloat16", tc.compile)


def test_a_refused_call_fills_the_same_places(library):
    library.cudnn.refuses = lambda graph: graph.inputs[0].dim[2] == 48
    check_against_float64(unscaled, [(2, 48, 96)], "bfloat16", tc.compile)
    assert all(graph.inputs[0].dim[2] != 48 for graph in library.cudnn.calls)


def test_a_cuda_graph_fills_the_same_places(library):
    def make(xp):
        return lambda x, w, out: unscaled(xp)(x @ w / 8).flatten(2) @ out

    compiled = tc.compile(make(tc), mode="reduce-overhead")
    shapes = [(2, 40, 32), (32, 96), (32, 32)]
    for _ in range(5):
        check_against_float64(make, shapes, "bfloat16", lambda fn: compiled)
    assert library.calls["cuGraphLaunch"] >= 2


def test_places_follow_changing_sizes(cuda):
    compiled = tc.compile(unscaled(tc), dynamic=True)
    for length in (40, 56):
        check_against_float64(unscaled, [(3, length, 96)], "bfloat16", lambda fn: compiled)


def test_a_library_that_ignores_a_results_strides_is_not_trusted(
    library, own_verdicts, monkeypatch
):
    def set_dense_strides(tensor, strides):
        tensor.stride, step = list(strides), 1
        for dim in sorted(range(4), key=lambda dim: (strides[dim], tensor.dim[dim])):
            tensor.stride[dim], step = step, step * tensor.dim[dim]
        return tensor

    monkeypatch.setattr("simulated_gpu.cudnn.Tensor.set_stride", set_dense_strides)
    with pytest.warns(UserWarning, match="attention_backward.* writes between the elements"):
        check_against_float64(unscaled, [(2, 40, 96)], "bfloat16", tc.compile)


def test_generated_attention_saves_its_output_with_the_heads_merged(cuda, no_libraries):
    shapes = [(2, 40, 32), (32, 96), (32, 32)]
    assert not copies(planned(packed(tc), *tensors(tc, shapes, "bfloat16", "meta")))
    check_against_float64(packed, shapes, "bfloat16", tc.compile)


def test_a_value_that_is_saved_in_another_order_has_second_derivatives():
    def fn(a, b, w):
        return ((a @ b).transpose(0, 1).reshape(5, 12) @ w).sin()

    found = []
    for xp, function in ((tc, tc.compile(fn)), (torch, fn)):
        args = tensors(xp, [(3, 5, 6), (3, 6, 4), (12, 7)], "float64")
        first = xp.autograd.grad(function(*args).sum(), args, create_graph=True)
        found.append((first, xp.autograd.grad(sum(x.square().sum() for x in first), args)))
    assert_same(*found)
    graph = planned(fn, *tensors(tc, [(3, 5, 6), (3, 6, 4), (12, 7)], "float64"), target="cpu")
    assert "f64[5, 3, 4]" in [value["type"] for value in graph["saved"]]


JOINED = {
    "rows": ("xp.cat([a @ b, c @ b])", 0),
    "columns": ("xp.cat([a @ b, c @ b], 1)", 0),
    "stack": ("xp.stack([a @ b, c @ b], 1)", 0),
    "within a cat": ("xp.cat([xp.cat([a @ b, c @ b], 1), xp.cat([c, a], 1) @ b.repeat(2, 2)])", 1),
    "interleaved": ("xp.stack([a @ b, c @ b], 2)", 2),
    "twice": ("xp.cat([a @ b] * 2) + c[0, 0]", 2),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", JOINED)
def test_products_are_written_into_their_cat(cuda, name):
    def make(xp):
        return lambda a, b, c: eval(JOINED[name][0], {"xp": xp, "a": a, "b": b, "c": c})

    shapes = [(8, 16), (16, 24), (8, 16)]
    check_against_float64(make, shapes, "float32", tc.compile)
    if not JOINED[name][1]:
        large = [meta(*(256 * n for n in shape), grad=False) for shape in shapes]
        assert steps(planned(make(tc), *large)) == ["cublas matmul"] * 2


def random_joins(seed):
    """Cats of cats and of matmuls, through views. Some of the pieces have other uses."""

    def fn(xp, a, b):
        rng, extras = random.Random(seed), []

        def block(shape, depth):
            kind = rng.choice(
                ["cat", "cat", "permute", "reshape", "matmul"] if depth else ["matmul"]
            )
            dim = rng.randrange(3)
            if kind == "cat" and shape[dim] > 1:
                cut = rng.choice([1, shape[dim] // 2])
                sizes = [(*shape[:dim], n, *shape[dim + 1 :]) for n in (cut, shape[dim] - cut)]
                made = xp.cat([block(size, depth - 1) for size in sizes], dim)
            elif kind == "permute":
                order = rng.choice([(1, 0, 2), (1, 0, 2), (0, 2, 1)])
                made = block([shape[d] for d in order], depth - 1).permute(order).contiguous()
            elif kind == "reshape":
                made = block((shape[1], shape[0], shape[2]), depth - 1).reshape(shape)
            else:
                start = rng.randrange(8)
                made = a[: shape[0], start : start + shape[1]] @ b[: shape[0], :, : shape[2]]
            if rng.random() < 0.15:
                extras.append(rng.choice([made, made.sum(0), made.sin(), made @ made.mT]))
            return made

        return block((4, 8, 16), 4), *extras

    return fn


@pytest.mark.parametrize("seed", sampled(range(60), 12))
def test_random_joins(cuda, monkeypatch, seed):
    monkeypatch.setattr(matmul_pass._Chooser, "reason_to_generate", lambda *arguments: None)
    fn, shapes = random_joins(seed), [(16, 24, 8), (16, 8, 16)]
    expected = fn(torch, *(normal(torch, *shape) for shape in shapes))
    for device in ("cuda", "cpu"):
        compiled = tc.compile(lambda a, b: fn(tc, a, b))
        got = compiled(*(normal(tc, *shape).to(device) for shape in shapes))
        assert_same(got, expected)
        assert [x.stride() for x in got] == [x.stride() for x in expected]


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_padding_two_sides_writes_each_element_once(target):
    x = meta(8, 16, 64, 64, dtype=tc.float32, grad=False)
    kernels = planned(lambda x: F.pad(x.sin(), (1, 1, 1, 1)), x, target=target)["forward"]
    assert sum(kernel["bytes_written"] for kernel in kernels) == 8 * 16 * 66 * 66 * 4


def test_a_cat_is_not_begun_early_where_that_would_raise_the_peak():
    def fn(x, up, down):
        return tc.cat([x[:64] @ down[:512], (x @ up) @ down, x[64:] @ down[:512]])

    args = [meta(*shape, grad=False) for shape in [(4096, 512), (512, 16384), (16384, 512)]]
    assert planned(fn, *args)["peak_bytes"] <= 2 * (4096 * 16384 + 2 * 4096 * 512 - 4032 * 512)


@pytest.mark.parametrize(("dtype", "casts"), [("bfloat16", 0), ("float16", 1)])
def test_a_weights_gradient_leaves_cublas_as_float32(cuda, dtype, casts):
    """But for float16, whose overflow a `GradScaler` must see."""

    def fn(x, w):
        return x @ w.to(x.dtype)

    half = getattr(tc, dtype)
    graph = planned(fn, meta(8192, 1024, dtype=half, grad=False), meta(1024, 4096, dtype=tc.float))
    assert [k["name"] for k in graph["backward"]] == ["matmul", *["pointwise_copy"] * casts]

    x, w = tc.full((16, 16), 256.0, dtype=half).cuda(), normal(tc, 16, 8).cuda().requires_grad_()
    (grad,) = tc.autograd.grad(tc.compile(fn)(x, w), w, tc.full((16, 8), 256.0, dtype=half).cuda())
    assert_same(grad, torch.full((16, 8), 2.0**20).to(getattr(torch, dtype)).float())


def test_a_widened_product_that_has_other_uses_is_rounded(cuda, monkeypatch):
    def fn(a, b):
        product = (a @ b).float()
        return product, product.bfloat16().float() == product

    monkeypatch.setattr(matmul_pass._Chooser, "reason_to_generate", lambda *arguments: None)
    a, b = (normal(tc, 16, 16, seed=seed, dtype="bfloat16").cuda() for seed in range(2))
    assert tc.compile(fn)(a, b)[1].all()


SCALED = {
    "matrix": ("addmm", (24, 16), {"beta": -0.5, "alpha": 3}),
    "bias": ("addmm", (16,), {"alpha": 0.25}),
    "scaled bias": ("addmm", (16,), {"beta": 2}),
    "stack": ("baddbmm", (2, 24, 16), {"beta": 0.5}),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", SCALED)
def test_factors_go_into_the_librarys_call(cuda, monkeypatch, name, dtype):
    operator, added, factors = SCALED[name]

    def make(xp):
        return lambda c, a, b: getattr(xp, operator)(c, a, b, **factors)

    monkeypatch.setattr(matmul_pass._Chooser, "reason_to_generate", lambda *arguments: None)
    shapes = [added, (*added[:-2], 24, 40), (*added[:-2], 40, 16)]
    check_against_float64(make, shapes, dtype, tc.compile)
    args = tensors(tc, shapes, dtype, "meta")
    forward = planned(make(tc), *args)["forward"]
    assert len(forward) == 1 + (name == "scaled bias")
    assert all(k["bytes_written"] == make(tc)(*args).nbytes for k in forward)


def test_a_factor_of_zero_keeps_nans(cuda):
    a, c = normal(tc, 16, 16).cuda(), tc.full((16, 16), float("nan")).cuda()
    assert tc.compile(lambda a, c: a @ a + c * 0)(a, c).isnan().all()
    assert tc.compile(lambda a, c: (c @ c) * 0 + a)(a, c).isnan().all()


@pytest.mark.parametrize("cudnn", [True, False])
def test_a_padded_product_is_returned_where_it_lies(cuda, monkeypatch, cudnn):
    """Within a convolution's plain definition it is not: that buffer has no room to spare."""

    def padded_rows(a, b, options):
        return a.shape[-2] + (a.shape[-2] == 63), *b.shape[-2:]

    def make(xp):
        return xp.matmul if cudnn else lambda w, x: xp.conv1d(x[None], w[..., None])

    monkeypatch.setattr(tc.backends.cudnn, "enabled", cudnn)
    monkeypatch.setattr(matmul_pass, "_padded_sides", padded_rows)
    monkeypatch.setattr(matmul_pass._Chooser, "reason_to_generate", lambda *arguments: None)
    shapes = [(63, 16), (16, 512)]
    last = steps(planned(make(tc), *(meta(*shape, grad=False) for shape in shapes)))[-1]
    assert last == ("cublas matmul" if cudnn else "pointwise_copy")
    check_against_float64(make, shapes, "float32", tc.compile)


def test_padded_logits_are_overwritten_by_their_gradient():
    def peak(vocabulary):
        labels = tc.zeros(8192, dtype=tc.int64, device="meta")
        graph = planned(
            lambda x, w: F.cross_entropy(x @ w.T, labels), meta(8192, 768), meta(vocabulary, 768)
        )
        return graph["peak_bytes"]

    assert peak(50257) <= peak(50304) + 50304 * 768 * 2  # the padded weight


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("autocast", "libraries", "launches", "moving"),
    [(False, True, 68, 3), (True, True, 70, 5), (False, False, 68, 0), (True, False, 70, 2)],
)
def test_the_launches_of_a_transformer(monkeypatch, autocast, libraries, launches, moving):
    monkeypatch.setattr(tc.config, "libraries", libraries)
    with tc.device("meta"):
        model, ids = GPT(2), tc.zeros(8, 1024, dtype=tc.int64)

    def step(ids):
        with tc.autocast("cuda", dtype=tc.bfloat16, enabled=autocast):
            return model(ids, ids)

    model.to(tc.float32 if autocast else tc.bfloat16)
    graph = planned(step, ids)
    assert (len(steps(graph)), len(copies(graph))) == (launches, moving)


def test_a_transformer_under_autocast_is_pytorchs(cuda):
    def make(xp):
        def fn(x, *weights):
            w, out = (each.bfloat16() for each in weights)
            return packed(xp)(x.bfloat16(), w, out).float()

        return fn

    shapes = [(2, 40, 32), (32, 96), (32, 32)]
    got = train(tc, tc.compile(make(tc)), tensors(tc, shapes, "float32", "cuda"))
    assert_same(got, train(torch, make(torch), tensors(torch, shapes, "float32")), 3e-2)
