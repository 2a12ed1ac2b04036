"""Matmuls go to cuBLAS, unless fusing their epilogue pays."""

from dataclasses import replace

import pytest
import torch
from library_steps import check_against_float64, meta, planned, steps, tensors, train
from simulated_gpu.cublas import FAULTY, GOOD
from support import assert_same, normal, sampled

import tcompile as tc
import tcompile.nn.functional as F
from examples.gpt import GPT
from tcompile.machine.backends import TRAITS, ChunkSizes
from tcompile.passes.library import matmul as matmul_pass
from tcompile.runtime.cuda.driver import CudaError

PRODUCTS = {
    "plain": ("a @ b", [(24, 40), (40, 16)]),
    "both transposed": ("a.T @ b.T", [(40, 24), (16, 40)]),
    "bias": ("xp.nn.functional.linear(a, b, c)", [(2, 12, 40), (16, 40), (16,)]),
    "matrix added": ("a @ b + c", [(24, 40), (40, 16), (24, 16)]),
    "odd sizes": ("a @ b", [(7, 13), (13, 5)]),
    "slices": ("a[1:, 3:20] @ b[2:, 1:]", [(9, 24), (19, 12)]),
    "every other column": ("a[:, ::2] @ b", [(8, 32), (16, 8)]),
    "batch": ("a @ b", [(2, 3, 8, 16), (2, 3, 16, 24)]),
    "shared operand": ("a @ b.expand(3, -1, -1).mT", [(3, 8, 16), (1, 24, 16)]),
    "rows repeated": ("a.expand(8, -1) @ b", [(1, 16), (16, 8)]),
    "with itself": ("a @ a.T", [(8, 16)]),
}
CASES = [
    (name, dtype) for dtype in ("bfloat16", "float32", "float64", "float16") for name in PRODUCTS
]


def function(text):
    return lambda xp: lambda a, b=None, c=None: eval(text, {"xp": xp, "a": a, "b": b, "c": c})


@pytest.mark.parametrize("case", sampled(CASES, 3, ids="-".join))
def test_products_are_pytorchs(cuda, case):
    (text, shapes), dtype = PRODUCTS[case[0]], case[1]
    fn, args = function(text), tensors(tc, shapes, dtype, "meta")
    assert any(step.startswith("cublas") for step in steps(planned(fn(tc), *args)))
    check_against_float64(fn, shapes, dtype, tc.compile)


def test_eager_and_changing_sizes_call_the_library(library):
    compiled = tc.compile(F.linear, dynamic=True)
    for rows in (5, 24, 9):
        shapes = [(rows, 16), (8, 16), (8,)]
        for wrap in (lambda fn: compiled, lambda fn: fn):
            library.cublas.calls.clear()
            check_against_float64(lambda xp: xp.nn.functional.linear, shapes, "float32", wrap)
            assert len(library.cublas.calls) >= 3


def test_an_operand_that_is_not_aligned(cuda):
    compiled, weight = tc.compile(lambda x, w: x @ w), normal(tc, 16, 8, dtype="bfloat16")
    flat = normal(tc, 200, dtype="bfloat16")
    for start in (0, 1, 4, 8):
        got = compiled(flat.cuda()[start : start + 128].view(8, 16), weight.cuda())
        assert_same(got, flat[start : start + 128].view(8, 16) @ weight)


def test_a_bias_is_taken_only_where_that_saves_a_launch():
    x, w, b = (meta(*shape, dtype=tc.float32) for shape in [(4096, 1024), (4096, 1024), (4096,)])
    assert steps(planned(F.linear, x, w, b))[0] == "cublas matmul_bias"
    forward = planned(lambda *a: F.layer_norm(F.linear(*a), (4096,)), x, w, b)["forward"]
    assert [kernel["name"][:6] for kernel in forward] == ["matmul", "rows_s"]


FOLLOWING = {
    "gelu": lambda x, y: F.gelu(y),
    "norm": lambda x, y: F.layer_norm(x + y, (2048,)),
    "value head": lambda x, y: y.relu() @ x[0, 0],
}


@pytest.mark.parametrize("libraries", [True, False])
@pytest.mark.parametrize("name", FOLLOWING)
def test_a_half_linear_keeps_its_unrounded_product_out_of_memory(name, libraries, monkeypatch):
    monkeypatch.setattr(tc.config, "libraries", libraries)
    x, w, b = meta(4, 1024, 2048), meta(2048, 2048), meta(2048)
    graph = planned(lambda x, w, b: FOLLOWING[name](x, F.linear(x, w, b)), x, w, b)
    assert steps(graph)[0].startswith("cublas matmul_bias" if libraries else "matmul_")
    stored = 2 if name == "gelu" and not libraries else 1  # its operand, and its result
    assert graph["forward"][0]["bytes_written"] == stored * x.nbytes
    assert graph["saved_bytes"] < 1.1 * x.nbytes


def test_half_logits_with_a_bias_are_chunked():
    def loss(x, w, b):
        return F.cross_entropy(F.linear(x, w, b), tc.zeros(8192, dtype=tc.int64, device=x.device))

    graph = planned(loss, meta(8192, 256), meta(50304, 256), meta(50304))
    assert steps(graph).count("cublas matmul_bias") > 1
    assert graph["peak_bytes"] < 8192 * 50304 * 2


def test_the_cost_model_chooses_between_the_library_and_fusion():
    def first_step(depth):
        graph = planned(lambda x, w: F.gelu(x @ w), meta(8192, depth), meta(depth, 4096))
        return graph["forward"][0], graph["not_in_library"]

    deep, shallow = first_step(2048), first_step(64)
    assert (deep[0]["kind"], deep[0]["library"], deep[0]["programs"]) == ("library", "cublas", None)
    assert (shallow[0]["kind"], shallow[0]["library"]) == ("triton", None)
    assert shallow[0]["programs"] == 64 * 32
    assert not deep[1] and shallow[1][0]["reason"] == "fusing its epilogue pays"


@pytest.mark.one_in(2)
@pytest.mark.parametrize("vocabulary", [50304, 50257])
def test_most_of_a_transformers_flops_are_in_libraries(vocabulary, monkeypatch):
    with tc.device("meta"):
        model, ids = GPT(2, vocabulary=vocabulary).bfloat16(), tc.zeros(8, 1024, dtype=tc.int64)
    graph = planned(model, ids, ids)
    kernels = graph["forward"] + graph["backward"]
    flops = sum(kernel["flops_run"] for kernel in kernels)
    assert sum(kernel["flops_run"] for kernel in kernels if kernel["library"]) > 0.95 * flops
    assert "cublas matmul_add" in steps(graph)  # the chunks of the loss add up in place
    assert graph["host_waits"] == 0

    monkeypatch.setattr(tc.config, "libraries", False)
    generated = planned(model, ids, ids)
    assert not any(k["library"] for k in generated["forward"] + generated["backward"])
    assert graph["peak_bytes"] < 1.5 * generated["peak_bytes"]


def test_other_vendors_get_no_nvidia_library():
    assert set(steps(planned(tc.matmul, meta(64, 64), meta(64, 64), target="gfx942"))) == {"matmul"}


def test_a_chunked_loss_over_an_odd_vocabulary(library, monkeypatch):
    """The vocabulary is filled up to whole vectors, and the weight's gradient adds up in place."""

    def loss(xp):
        def fn(x, w):
            labels = xp.arange(48, device=x.device) * 7 % 301
            return xp.nn.functional.cross_entropy((x @ w.T).float(), labels).to(x.dtype)

        return fn

    def always_padded(a, b, options):
        return tuple(320 if size == 301 else size for size in (*a.shape, b.shape[-1]))

    monkeypatch.setitem(TRAITS, "triton", replace(TRAITS["triton"], logits=ChunkSizes(8192, 6, 0)))
    monkeypatch.setattr(matmul_pass, "_padded_sides", always_padded)
    monkeypatch.setattr(matmul_pass._Chooser, "reason_to_generate", lambda *arguments: None)
    check_against_float64(loss, [(48, 32), (301, 32)], "bfloat16", tc.compile)
    assert any(call["in_place"] for call in library.cublas.calls)
    assert all(x.step % 8 == 0 for call in library.cublas.calls for x in call["layouts"])


def test_the_settings_mean_what_they_mean_in_pytorch(library, monkeypatch):
    matmul, compiled = tc.backends.cuda.matmul, tc.compile(tc.matmul)

    def asked(dtype):
        x = normal(tc, 16, 16, dtype=dtype).cuda()
        compiled(x, x.clone())
        return library.cublas.calls[-1]

    assert asked("float32")["compute"] == 68 and asked("bfloat16")["mask"] == 7
    monkeypatch.setattr(matmul, "allow_tf32", True)
    monkeypatch.setattr(matmul, "allow_bf16_reduced_precision_reduction", False)
    assert asked("float32")["compute"] == 77 and asked("float16")["mask"] == 7
    assert (asked("bfloat16")["compute"], asked("bfloat16")["mask"]) == (68, 2)
    for name in ("allow_fp16_reduced_precision_reduction", "allow_tf32"):
        assert hasattr(torch.backends.cuda.matmul, name)


def test_calls_follow_the_current_stream_and_gpu(library):
    library.lazy = True
    a, b = normal(tc, 8, 16), normal(tc, 16, 8)
    for device in ("cuda:0", "cuda:1"):
        with tc.cuda.device(device), tc.cuda.stream(tc.cuda.Stream()):
            got = ((a.to(device) * 2) @ b.to(device) * 2).cpu()
        assert_same(got, a @ b * 4)


@pytest.fixture
def one_graph(monkeypatch):
    """So a loop that settles at other addresses must update its nodes."""
    monkeypatch.setattr("tcompile.runtime.cuda.graph.MOST_GRAPHS", 1)


def test_a_cuda_graph_holds_library_calls(library, one_graph):
    def block(xp):
        return lambda x, w, b: (xp.nn.functional.linear(x, w, b).softmax(-1) @ w).softmax(-1)

    shapes, compiled = [(16, 16), (24, 16), (24,)], tc.compile(block(tc), mode="reduce-overhead")
    held = [check_against_float64(block, shapes, "float32", lambda fn: compiled) for _ in range(5)]
    for _ in range(5):
        check_against_float64(block, shapes, "float32", lambda fn: compiled)
    assert library.calls["cuGraphAddChildGraphNode"] >= 4
    assert library.calls["cuGraphExecChildGraphNodeSetParams"] > 0
    assert_same(held[2], held[0])  # no later run has written over it

    args = tensors(tc, shapes, "float32", "cuda")
    for _ in range(3):
        before = library.calls.copy()
        train(tc, compiled, args)
    rise = library.calls - before
    assert (rise["cuGraphLaunch"], rise["cuLaunchKernel"]) == (2, 0)


@pytest.mark.parametrize("step", ["AddChildGraphNode", "ExecChildGraphNodeSetParams"])
def test_calls_that_a_cuda_graph_refuses_run_outside_it(library, one_graph, monkeypatch, step):
    def block(xp):
        return lambda x, w: (x @ w) @ w.T

    driver = tc.runtime.cuda.device.open_gpu(0).driver
    call = driver.call

    def refusing(name, *arguments):
        if name == f"cuGraph{step}":
            raise CudaError("invalid value", 1)
        return call(name, *arguments)

    monkeypatch.setattr(driver, "call", refusing)
    compiled, held = tc.compile(block(tc), mode="reduce-overhead"), []
    with pytest.warns(UserWarning, match="a CUDA graph cannot hold these library calls"):
        for _ in range(7):
            shapes = [(16, 16), (16, 24)]
            held.append(check_against_float64(block, shapes, "float32", lambda fn: compiled))
            del held[3:]


def test_no_graph_is_launched_into_anothers_capture(library):
    compiled, x = tc.compile(lambda x: x @ x @ x, mode="reduce-overhead"), normal(tc, 16, 16)
    with tc.cuda.Stream() as stream:
        given = x.cuda()
        for _ in range(4):
            compiled(given)
        launched = library.calls["cuGraphLaunch"]
        library._objects[stream.cuda_stream].is_capturing = True
        got = compiled(given)
        library._objects[stream.cuda_stream].is_capturing = False
        assert library.calls["cuGraphLaunch"] == launched > 0
        assert_same(got.cpu(), x @ x @ x)


def test_a_split_inner_size_is_used_only_where_its_parts_are_whole_tiles(library):
    for depth, algorithm in ((384, FAULTY), (390, GOOD), (512, GOOD)):
        a, b = normal(tc, 8, depth), normal(tc, depth, 8)
        assert_same(tc.compile(tc.matmul)(a.cuda(), b.cuda()), a @ b)
        assert library.cublas.calls[-1]["algorithm"] == algorithm


def test_a_stack_is_no_more_aligned_than_its_second_matrix(library):
    a, b = normal(tc, 3, 129), normal(tc, 3, 16, 8)
    compiled = tc.compile(lambda a, b: a[:, :128].view(3, 8, 16) @ b)
    assert_same(compiled(a.cuda(), b.cuda()), a[:, :128].view(3, 8, 16) @ b)
    assert library.cublas.calls[-1]["layouts"][1].batch_stride == 129
