"""The ways in which a plan's launches go out: natively, from Python, as CUDA graphs, and tuned."""

import gc
from concurrent import futures

import pytest
from support import assert_same, normal

import tcompile as tc
from tcompile.runtime.cuda import calls, graph
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda.table import LaunchTable


def layers(x, weight):
    return ((x @ weight).tanh() @ weight).tanh()


@pytest.fixture
def weight(library):
    return normal(tc, 16, 16).cuda()


class Block(tc.nn.Module):
    """It has an index to check, random numbers, library calls and several phases."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = tc.nn.Embedding(40, 32), tc.nn.LayerNorm(32)
        self.up, self.down = tc.nn.Linear(32, 160), tc.nn.Linear(160, 40)

    def forward(self, ids):
        hidden = tc.nn.functional.dropout(self.up(self.norm(self.table(ids))).relu(), 0.25)
        return tc.nn.functional.cross_entropy(self.down(hidden), ids)


def train(device, steps, after_each=lambda: None, **options):
    tc.manual_seed(0)
    model, losses = Block().to(device), []
    step = tc.compile(model, **options) if options else model
    for number in range(steps):
        model.zero_grad()
        losses.append(step(((tc.arange(448) + number) % 40).to(device)))
        losses[-1].backward()
        after_each()
    return [x.detach().cpu() for x in losses], [x.grad.cpu() for x in model.parameters()]


def test_a_machine_with_no_c_compiler_launches_from_python(library, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(calls, "native_loop", calls.native_loop.__wrapped__)
    assert calls.native_loop() is None
    assert_same(train("cuda", 3, mode="reduce-overhead"), train("cpu", 3), 1e-4)


def test_a_step_is_two_graphs_whose_nodes_seldom_change(library):
    library.lazy, counts = True, []

    def count():
        counts.append(library.calls.copy())

    assert_same(train("cuda", 7, count, mode="reduce-overhead"), train("cpu", 7), 1e-4)
    rise = counts[-1] - counts[-2]
    assert rise["cuGraphLaunch"] == 2 and rise["cuLaunchKernel"] <= 1  # which makes the seed
    assert not rise["cuGraphInstantiateWithFlags"] and not rise["cuMemCreate"]
    # Every loss is kept, so each has a new address, and so have the few small inputs after it.
    assert not rise["cuGraphExecChildGraphNodeSetParams"]
    assert rise["cuGraphExecKernelNodeSetParams_v2"] <= 8


def test_a_cuda_graph_replaces_the_launches_and_overwrites_no_result(library, weight):
    compiled, library.lazy = tc.compile(layers, mode="reduce-overhead"), True
    inputs = [normal(tc, 16, 16, seed=seed) for seed in range(4)]
    held = [compiled(x.cuda(), weight) for x in inputs[:2]]
    library.calls.clear()
    held += [compiled(x.cuda(), weight) for x in inputs[2:]]
    assert (library.calls["cuGraphLaunch"], library.calls["cuLaunchKernel"]) == (2, 0)
    assert_same(held, [layers(x, weight.cpu()) for x in inputs], 1e-4)

    x = inputs[0].cuda()
    for _ in range(3):  # a steady loop gets the same addresses, and updates no node
        library.calls.clear()
        compiled(x, weight)
    assert set(library.calls) == {"cuCtxPushCurrent_v2", "cuGraphLaunch", "cuCtxPopCurrent_v2"}
    odd = tc.cat([tc.zeros(1), inputs[0].flatten()]).cuda()[1:].view(16, 16)
    assert_same(compiled(odd, weight), held[0])


def test_a_loop_that_holds_its_last_result_keeps_a_graph_for_each_place(library, weight):
    compiled, x = tc.compile(layers, mode="reduce-overhead"), normal(tc, 512, 16)
    there = x.cuda()
    for _ in range(8):
        library.calls.clear()
        result = compiled(there, weight)
    assert set(library.calls) == {"cuCtxPushCurrent_v2", "cuGraphLaunch", "cuCtxPopCurrent_v2"}
    assert_same(result, layers(x, weight.cpu()), 1e-4)


def test_tuning_keeps_the_fastest_and_leaves_the_inputs_alone(library, monkeypatch, tmp_path):
    def function(x):
        return x.add_(1)

    gpu, blocks = cuda_device.open_gpu(0), []
    work = library._work
    monkeypatch.setattr(library, "_work", lambda *a: blocks.append(a[4]) or work(*a))
    monkeypatch.setattr(gpu, "milliseconds", lambda run: run() or 1 / blocks[-1])
    monkeypatch.setattr("tcompile.runtime.cuda.tuning.disk.folder", lambda name: tmp_path)
    x = tc.zeros(4096).cuda()
    tc.compile(function, mode="max-autotune")(x)
    assert blocks[0] == 128 and blocks[-1] == max(blocks) > 128
    fastest, blocks[:] = blocks[-1], []
    tc.compile(function, mode="max-autotune")(x)
    tc.compile(function)(x)
    assert blocks == [fastest, 128] and x.tolist() == [3] * 4096


@pytest.mark.parametrize(
    ("mode", "graphs"), [("max-autotune", 2), ("max-autotune-no-cudagraphs", 0)]
)
def test_the_tuned_kernels_go_into_the_graph(library, monkeypatch, tmp_path, mode, graphs):
    def function(x, index):
        return x[index.add_(1)].sum(1).cumsum(0)

    gpu, blocks, work = cuda_device.open_gpu(0), [], library._work
    monkeypatch.setattr(library, "_work", lambda *a: blocks.append(a[4]) or work(*a))
    monkeypatch.setattr(gpu, "milliseconds", lambda run: run() or 1 / blocks[-1])
    monkeypatch.setattr("tcompile.runtime.cuda.tuning.disk.folder", lambda name: tmp_path)
    x, compiled = normal(tc, 8, 64), tc.compile(function, mode=mode)
    for _ in range(3):  # the trials add to their copy of the index until it is bad
        got = compiled(x.cuda(), tc.arange(7).cuda())
        assert_same(got, function(x, tc.arange(7)), 1e-4)
    assert library.calls["cuGraphLaunch"] == graphs and blocks[-1] > 32  # untuned, one warp


def test_another_thread_may_synchronise_while_a_graph_is_made(library, monkeypatch):
    def enqueue_beside_a_wait(*arguments):
        waits.append(pool.submit(tc.cuda.synchronize))
        futures.wait(waits[-1:], timeout=0.05)
        enqueue(*arguments)

    enqueue, waits = LaunchTable.enqueue, []
    monkeypatch.setattr(LaunchTable, "enqueue", enqueue_beside_a_wait)
    with futures.ThreadPoolExecutor(1) as pool:
        assert_same(train("cuda", 2, mode="reduce-overhead"), train("cpu", 2), 1e-4)
    assert waits and not any(wait.exception() for wait in waits)


def test_addresses_that_never_repeat_update_no_graph(library, weight):
    compiled, x = tc.compile(layers, mode="reduce-overhead"), normal(tc, 16, 16)
    inputs = [x.cuda() for _ in range(8)]
    held = [compiled(each, weight) for each in inputs]
    assert library.calls["cuGraphLaunch"] == graph.MOST_GRAPHS
    assert not library.calls["cuGraphExecKernelNodeSetParams_v2"]
    assert_same(held, [layers(x, weight.cpu())] * 8, 1e-4)
    for _ in range(3):
        library.calls.clear()
        compiled(inputs[0], weight)
    assert (library.calls["cuGraphLaunch"], library.calls["cuLaunchKernel"]) == (1, 0)


def test_a_gpus_graphs_have_a_limit(library, weight, monkeypatch):
    monkeypatch.setattr(graph, "MOST_NODES", 1)
    x = normal(tc, 16, 16)
    for _ in range(2):
        both = [tc.compile(lambda x: layers(x, weight), mode="reduce-overhead") for _ in range(2)]
        library.calls.clear()
        for compiled in both * 2:
            assert_same(compiled(x.cuda()), layers(x, weight.cpu()), 1e-4)
        assert library.calls["cuGraphInstantiateWithFlags"] == 1
        both = compiled = None  # which makes room
        tc.compiler.reset()
        gc.collect()
