import collections
import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import sys
import tracemalloc
import types

import numpy as np
import pytest
from support import assert_same, counted, normal

import tcompile
import tcompile.nn.functional as F


def meta(*shape):
    return tcompile.zeros(shape, device="meta", requires_grad=True)


def block(x, weight):
    return F.gelu(F.linear(x, weight)).softmax(-1)


def test_a_gpu_plan_is_compiled_and_nothing_runs(no_libraries):
    with counted() as rise:
        report = tcompile.explain(block, meta(4096, 512), meta(1024, 512))
    assert rise["triton"] == rise["c"] == rise["numpy"] == 0
    (graph,) = json.loads(json.dumps(report.to_dict()))["graphs"]
    product, rows = graph["forward"]
    assert product["flops"] == 2 * 4096 * 512 * 1024
    assert rows["bytes_read"] == 4096 * 1024 * 4 == pytest.approx(rows["bytes_written"], rel=0.01)
    eager_saves = 2 * 4096 * 1024 * 4  # the product and the result; ours has two numbers a row too
    assert graph["saved_bytes"] <= eager_saves + 2 * 4096 * 4 <= graph["peak_bytes"]
    for kernel in graph["forward"] + graph["backward"]:
        assert kernel["kind"] == "triton" and "@triton.jit" in kernel["source"]
        assert kernel["registers"] > 0 and kernel["spill_bytes"] == 0
    assert rows["name"] in str(report)


def pointers(kernel):
    compile(kernel["source"], "kernel", "exec")
    return set(
        kernel["source"].rpartition("\ndef ")[2].partition("(")[2].partition(")")[0].split(", ")
    )


def test_pointers_are_named_after_the_tensors():
    def scaled(mask, x, gain):
        in0 = x * gain * mask
        return in0.sin()

    (graph,) = tcompile.explain(scaled, meta(64, 64).detach(), meta(64, 64), meta(64)).to_dict()[
        "graphs"
    ]
    (forward,), (first, second) = graph["forward"], graph["backward"]
    assert pointers(forward) == {"mask_ptr", "x_ptr", "gain_ptr", "result_ptr"}
    assert (
        "in0 = x * gain * mask" in forward["source"] and "# gain_ptr: f32[64]" in forward["source"]
    )
    assert pointers(first) > {"grad0_ptr", "x_grad_ptr", "temp_ptr"}
    assert pointers(second) == {"temp_ptr", "gain_grad_ptr"}


def test_a_kernel_of_several_layers_has_the_names_that_they_share(no_libraries):
    layers = [tcompile.nn.Linear(64, 64, bias=False, device="meta") for _ in range(3)]
    (graph,) = tcompile.explain(tcompile.nn.Sequential(*layers), meta(128, 64)).to_dict()["graphs"]
    assert [pointers(k) for k in graph["forward"]] == [{"in0", "weight_ptr", "out0"}] * 3


def test_any_name_gives_a_pointer_of_its_own():
    model = tcompile.nn.ParameterDict({k: meta(64) for k in ("a b", "a\n#b", "重み", "in0", "x")})
    report = tcompile.explain(lambda x, m: sum(m.values(), x), meta(64), model)
    (kernel,) = report.to_dict()["graphs"][0]["forward"]
    assert len(pointers(kernel)) == 7 and all(map(str.isidentifier, pointers(kernel)))


def test_the_cpu_plan_has_no_gpu_figures():
    (graph,) = tcompile.explain(block, meta(64, 32), meta(16, 32), target="cpu").to_dict()["graphs"]
    assert [(k["kind"], k["registers"]) for k in graph["forward"]] == [
        ("library", None),
        ("c", None),
    ]


def test_it_stops_where_a_value_is_needed():
    def branch(x):
        return x if x.sum() > 0 else -x

    (found,) = tcompile.explain(branch, meta(3), target="cpu").to_dict()["breaks"]
    assert (found["file"], found["line"]) == (__file__, branch.__code__.co_firstlineno + 1)


def test_it_changes_no_tensor_and_draws_no_random_number():
    def step(x):
        F.dropout(x).sum().backward()
        x.detach().add_(1)

    x = tcompile.ones(3, requires_grad=True)
    expected = tcompile.rand(2, generator=tcompile.Generator().manual_seed(1)).tolist()
    tcompile.manual_seed(1)
    tcompile.explain(step, x, target="cpu")
    assert (x.tolist(), x.grad, tcompile.rand(2).tolist()) == ([1, 1, 1], None, expected)


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="sm_90"):
        tcompile.explain(block, target="h100")


def test_what_is_saved_and_recomputed_has_its_line():
    def layer(x, weight):
        h = x @ weight
        return h.sin().cos()

    line = layer.__code__.co_firstlineno
    report = tcompile.explain(layer, meta(256, 64), meta(64, 64), target="cpu")
    (graph,) = report.to_dict()["graphs"]
    (saved,) = (entry for entry in graph["saved"] if not entry["is_input"])
    assert (saved["line"], saved["bytes"]) == (line + 1, 256 * 64 * 4) and "matmul" in saved[
        "reason"
    ]
    assert [(entry["op"], entry["line"]) for entry in graph["recomputed"]] == [("sin", line + 2)]
    assert graph["peak_bytes"] == max(k["live_bytes"] for k in graph["forward"] + graph["backward"])
    assert "# recomputed" in report.stage("partition") and "cos backward" in report.stage("joint")


def test_a_rewrite_is_reported_with_the_lines_that_it_swallowed():
    def attend(q, k, v):
        scores = q @ k.mT
        weights = scores.softmax(-1)
        return weights @ v

    line, args = attend.__code__.co_firstlineno, [meta(2, 128, 32) for _ in range(3)]
    report = tcompile.explain(attend, *args, target="cpu")
    (graph,) = report.to_dict()["graphs"]
    assert any(note["fired"] and note["line"] == line + 2 for note in graph["rewrites"])
    assert [at["line"] - line for at in graph["forward"][0]["lines"]] == [1, 2, 3]
    assert "fired" in str(report)
    deep = [meta(2, 1024, 2048) for _ in range(3)]
    assert "missed: a head has 2048" in str(tcompile.explain(attend, *deep, target="cpu"))


def test_dropout_is_no_reason_to_replay():
    assert tcompile.explain(F.dropout, meta(4), target="cpu").to_dict()["replayed"] is None


def training(noisy):
    tcompile.manual_seed(0)
    model, losses = tcompile.nn.Sequential(tcompile.nn.Linear(3, 3), tcompile.nn.BatchNorm1d(3)), []
    optimizer = tcompile.optim.Adam(model.parameters(), lr=0.1)
    schedule = tcompile.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x):
        if noisy:
            print("a step")  # no guard can be written from here on
        optimizer.zero_grad()
        losses.append(model(x).sin().sum())
        losses[-1].backward()
        optimizer.step()
        schedule.step()

    return step, lambda: (model.state_dict(), optimizer.state_dict(), losses)


@pytest.mark.parametrize("noisy", [False, True])
def test_a_whole_step_leaves_no_trace(noisy, monkeypatch):
    monkeypatch.setenv("TCOMPILE_BACKEND", "numpy")
    x = normal(tcompile, 4, 3)
    (step, state), (twin, expected) = training(noisy), training(noisy)
    for _ in range(2):  # the optimizer has no state at first
        assert tcompile.explain(step, x, target="cpu").to_dict()["graphs"]
        assert_same(state(), expected())
        step(x), twin(x)
    assert_same(state(), expected())


@pytest.mark.parametrize("ending", ["a result", "a break", "an error"])
def test_a_cache_that_cannot_be_undone_gets_its_values(ending):
    mask = functools.lru_cache(lambda n: tcompile.ones(n, n).tril())
    buffer, draws = tcompile.zeros(2, 2), tcompile.get_rng_state()

    def function(x):
        tcompile.manual_seed(5)
        tcompile.set_grad_enabled(True)
        y = buffer.add_(x * mask(2))
        tcompile.set_grad_enabled(False)
        return y.sum().item() if ending == "a break" else y.view(-1 if ending == "a result" else 3)

    with pytest.raises(RuntimeError) if ending == "an error" else contextlib.nullcontext():
        tcompile.explain(function, tcompile.ones(2, 2, requires_grad=True), target="cpu")
    assert mask(2).tolist() == [[1, 0], [1, 1]] and tcompile.is_grad_enabled()
    assert not buffer.any() and not buffer.requires_grad
    assert_same(tcompile.get_rng_state(), draws)


def test_every_kind_of_place_is_put_back_but_for_what_an_import_changed(tmp_path, monkeypatch):
    home = types.ModuleType("home_of_a_registry")
    home.registry, home.calls = {}, 0
    monkeypatch.setitem(sys.modules, home.__name__, home)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_plugin.py").write_text(f"import {home.__name__} as home\nhome.registry['k'] = 3")

    class Slots:
        __slots__ = ("empty", "full")

    slots, array, count = Slots(), np.zeros((2, 2)).T, 0
    slots.full, ring, ordered = 1, collections.deque([1], 1), collections.OrderedDict(a=1, b=2)

    def function(x):
        nonlocal count
        count, home.calls, array[0, 1], Slots.shared, slots.empty, slots.full = 1, 1, 1, x, x, x
        ring.append(x), ordered.move_to_end("a")
        if "k" not in home.registry:
            import a_plugin  # noqa: F401
        return x * home.registry["k"]

    tcompile.explain(function, tcompile.ones(2), target="cpu")
    assert sys.modules.pop("a_plugin") and home.registry == {"k": 3}
    assert (count, home.calls, slots.full, list(ring), list(ordered)) == (0, 0, 1, [1], ["a", "b"])
    assert not (array.any() or hasattr(Slots, "shared") or hasattr(slots, "empty"))


def test_a_folder_named_triton_is_not_taken_for_the_package(monkeypatch):
    folder = importlib.machinery.ModuleSpec("triton", None, is_package=True)
    monkeypatch.setitem(sys.modules, "triton", importlib.util.module_from_spec(folder))
    (graph,) = tcompile.explain(tcompile.sin, meta(3)).to_dict()["graphs"]
    assert graph["forward"][0]["registers"] is None and graph["forward"][0]["source"]


def test_a_refusal_computes_nothing():
    def function(x):
        huge = x.expand(2**24) + 1
        return huge.sum().item()

    tracemalloc.start()
    try:
        with pytest.raises(tcompile.CaptureError, match="item"):
            tcompile.explain(function, tcompile.ones(1), target="cpu", fullgraph=True)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(tcompile.cuda.is_available(), reason='"cuda" is then the real GPU')
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_code_for_a_gpu_is_explained_without_one(device):
    def function(x):
        assert x.is_cuda
        with tcompile.autocast("cuda", dtype=tcompile.bfloat16):
            return (x.cuda() @ x) * tcompile.arange(2, device="cuda")

    x = tcompile.ones(2, 2, device=device)
    assert "bf16[2, 2]" in tcompile.explain(function, x).stage("graph")
    assert not x.is_cuda
    with pytest.raises((RuntimeError, AssertionError), match=r"CUDA|GPU"):
        tcompile.compile(lambda: tcompile.arange(2, device="cuda"))()
