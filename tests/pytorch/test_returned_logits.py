"""Logits that are returned beside their loss: chunked, lazy, and still eager PyTorch's in every use.

Each scenario runs in eager PyTorch, and then natively or under `torch.compile`.
"""

import copy
import gc
import io
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from architectures import build, text
from support import assert_same, counted, normal, sampled
from tiny_losses import chunk_tiny_losses
from torch.utils.checkpoint import checkpoint

import tcompile as tc
from tcompile.aot import lazy
from tcompile.aot.node import CompiledNode
from tcompile.torch_backend import backend
from tcompile.torch_backend.lazy import LazyTensor

WIDTH, VOCAB = 5, 83


@pytest.fixture
def chunked(monkeypatch):
    """Takes tiny logits for large ones. Gives a list with a None for each loss that is chunked."""
    monkeypatch.setattr(lazy, "LEAST_BYTES", 1024)
    return chunk_tiny_losses(monkeypatch, 512)


def compiled(xp, function, is_lazy, target="numpy", **options):
    if xp is tc:
        return tc.compile(function, backend=target, lazy_outputs=is_lazy, **options)
    settings = {"backend": target, "lazy_outputs": is_lazy}
    return torch.compile(function, backend=backend, options=settings, **options)


def plain(F, x, w, b, y):
    logits = x.tanh() @ w.T
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()), logits


def shifted(F, x, w, b, y):
    logits = F.linear(x.tanh(), w, b)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), y[:, 1:].flatten()), logits


def soft_capped(F, x, w, b, y):
    logits = 3 * (x @ w.T / 3).tanh()
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()), logits


def saved_loss(F, x, w, b, y):
    loss, logits = plain(F, x, w, b, y)
    return loss.sqrt(), logits


def a_copy(F, x, w, b, y):
    loss, logits = plain(F, x, w, b, y)
    return loss, logits.double()


def a_part(F, x, w, b, y):
    loss, logits = shifted(F, x, w, b, y)
    return loss, logits[:, :-1] * 2


def a_view(F, x, w, b, y):
    logits = (x.flatten(0, 1) @ w.T).view(2, -1, VOCAB)
    return F.cross_entropy(logits.flatten(0, 1), y.flatten()), logits


def beside(F, x, w, b, y):
    return x.square().mean(), (x @ w.T).transpose(0, 1)


def operands(xp, length=11):
    shapes = (2, length, WIDTH), (VOCAB, WIDTH), (VOCAB,)
    labels = np.random.default_rng(0).integers(VOCAB, size=(2, length))
    labels[0, 2] = -100
    leaves = [normal(xp, *shape, dtype="float32", grad=True).clone() for shape in shapes]
    return *(x.detach().requires_grad_() for x in leaves), xp.tensor(labels)


def backward(xp, loss, logits, leaves):
    (3 * loss).backward()


def second_loss(xp, loss, logits, leaves):
    (loss + logits.square().mean()).backward()


def logits_alone(xp, loss, logits, leaves):
    logits.sin().sum().backward()


def hook_that_changes(xp, loss, logits, leaves):
    logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    loss.backward()


def hook_that_keeps(xp, loss, logits, leaves):
    kept = []
    logits.register_hook(kept.append)
    loss.backward()
    leaves[1].data.zero_()
    return kept


def retained(xp, loss, logits, leaves):
    logits.retain_grad()
    (loss + logits.mean()).backward()
    return logits.grad


def grad_of_logits(xp, loss, logits, leaves):
    first = xp.autograd.grad(loss, logits, retain_graph=True)
    return first, xp.autograd.grad(loss, [leaves[1], logits])


def edge_of_dropped_logits(xp, loss, logits, leaves):
    edge = xp.autograd.graph.get_gradient_edge(logits)
    return xp.autograd.grad(loss, [edge, leaves[0]])


def second_derivative(xp, loss, logits, leaves):
    seen = []
    logits.register_hook(lambda grad: seen.append(grad.detach().clone()))
    loss.register_hook(lambda grad: seen.append(grad.detach().clone()))
    (first,) = xp.autograd.grad(loss, leaves[0], create_graph=True)
    (first.square().sum() + loss).backward()
    return seen


def twice(xp, loss, logits, leaves):
    loss.backward(retain_graph=True)
    loss.backward()


def logits_overwritten(xp, loss, logits, leaves):
    logits.mul_(2)
    loss.backward()


def hooked_and_overwritten(xp, loss, logits, leaves):
    """Where eager's logits are a view, the hook does not see what comes after the write."""
    logits.register_hook(lambda grad: grad * 2)
    before = logits.mean()
    logits[:, 1::3] = 2
    (loss + before + logits.square().mean()).backward()


def after_the_optimizer(xp, loss, logits, leaves):
    loss.backward()
    xp.optim.SGD(leaves, lr=1.0).step()


def after_unannounced_writes(xp, loss, logits, leaves):
    loss.backward()
    leaves[1].data.mul_(2)
    leaves[0].detach().numpy()[...] = 0


USES = [
    *(backward, second_loss, logits_alone, hook_that_changes, hook_that_keeps, retained),
    *(grad_of_logits, edge_of_dropped_logits, second_derivative, twice, logits_overwritten),
    *(hooked_and_overwritten, after_the_optimizer, after_unannounced_writes),
]


def outcome(xp, function, use, **sizes):
    *leaves, labels = operands(xp, **sizes)
    loss, logits = function(xp.nn.functional, *leaves, labels)
    extra = use(xp, loss, logits, leaves)
    return extra, loss.detach() + 0, logits.detach() + 0, [x.grad for x in leaves]


def name(x):
    return x.__name__


ENGINES = pytest.mark.parametrize("xp", [tc, torch], ids=name)
LAZINESS = pytest.mark.parametrize("is_lazy", [False, True], ids=["whole", "lazy"])


@ENGINES
@LAZINESS
@pytest.mark.parametrize("model", sampled([saved_loss, shifted, a_view], 3, name))
def test_every_use(xp, is_lazy, model, chunked):
    function = compiled(xp, model, is_lazy)
    for use in USES:
        with counted() as rise:
            got = outcome(xp, function, use)
        assert_same(got, outcome(torch, model, use), 2e-5)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0


@pytest.mark.one_in(3)
@ENGINES
@LAZINESS
@pytest.mark.parametrize("target", sampled(["c", "triton"], 2))
@pytest.mark.parametrize(
    "model", sampled([shifted, soft_capped, plain, a_copy, a_part, a_view], 3, name)
)
def test_the_loss_is_chunked(xp, is_lazy, target, model, chunked):
    function = compiled(xp, model, is_lazy, target, dynamic=True)
    for length, use in (11, after_the_optimizer), (14, backward):
        assert_same(
            outcome(xp, function, use, length=length),
            outcome(torch, model, use, length=length),
            2e-5,
        )
    assert chunked.count(None) == 1


@ENGINES
def test_a_lazy_result_that_is_a_view(xp, chunked):
    function = compiled(xp, beside, True)
    for use in (backward, logits_alone, hooked_and_overwritten, after_the_optimizer):
        assert_same(outcome(xp, function, use), outcome(torch, beside, use), 2e-5)
    _, result = function(xp.nn.functional, *operands(xp))
    assert xp is tc or not result.later.is_computed


@pytest.mark.parametrize(
    "reader", sampled([backend, "eager", "aot_eager"], 3, lambda x: getattr(x, "__name__", x))
)
@pytest.mark.parametrize("dynamic", sampled([False, True], 2))
@pytest.mark.parametrize("model", [plain, a_view, beside], ids=name)
def test_another_compiled_function_reads_a_lazy_result(model, dynamic, reader, chunked):
    def read(xp, loss, logits, leaves):
        (loss + penalty(logits) + penalty(logits[1:])).backward()

    def penalty(logits):
        return logits.square().mean()

    expected = outcome(torch, model, read)
    torch.compiler.reset()
    penalty = torch.compile(penalty, backend=reader, dynamic=dynamic)
    assert_same(outcome(torch, compiled(torch, model, True), read), expected, 2e-5)


@pytest.mark.parametrize("use", [backward, hook_that_changes, second_derivative], ids=name)
@pytest.mark.parametrize("outer", ["checkpoint", "hooks"])
def test_with_saved_tensors_hooks(use, outer, chunked):
    def wrapped(function):
        def run(*args):
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
            if outer == "checkpoint":
                return checkpoint(function, *args, use_reentrant=False)
            with hooks:
                return function(*args)

        return run

    got = outcome(torch, wrapped(compiled(torch, plain, False)), use)
    assert_same(got, outcome(torch, wrapped(plain), use), 2e-5)


@ENGINES
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("model", [plain, a_view], ids=name)
def test_unread_logits_are_never_computed(xp, grad, model, chunked):
    function = compiled(xp, model, True, "c")
    with nullcontext() if grad else xp.no_grad():
        loss, logits = function(xp.nn.functional, *operands(xp))
    if grad:
        loss.backward()
    with counted() as looked:
        alias = logits.detach()
        assert (alias.shape, alias.dtype, logits.requires_grad) == (
            (2, 11, VOCAB),
            xp.float32,
            grad,
        )
    with counted() as read:
        alias.tolist()
    with counted() as again:
        logits.tolist()
    assert (looked["c"], read["c"] > 0, again["c"]) == (0, True, 0)


def test_a_backward_that_fails_leaves_nothing_behind(chunked):
    def nodes():
        gc.collect()
        return sum(type(x) is CompiledNode for x in gc.get_objects())

    before, inputs = nodes(), operands(torch)
    loss, logits = compiled(torch, plain, False)(torch.nn.functional, *inputs)
    logits.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss, inputs[0], create_graph=True)
    del loss, logits
    assert nodes() == before


def through_a_file(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


READS = [
    repr,
    through_a_file,
    copy.deepcopy,
    lambda x: torch.tensor(np.asarray(x)),
    torch.from_dlpack,
    lambda x: torch.tensor(x.numpy()),
    lambda x: torch.tensor(x.tolist()),
    lambda x: torch.cat([x, x]),
    lambda x: x.transpose_(0, 1).contiguous(),
    lambda x: (x.view(-1).zero_(), x + 1),
    lambda x: torch.add(torch.ones(x.shape), 1, out=x) + 0,
    lambda x: torch.compile(lambda y: y.sin(), backend=backend, fullgraph=True)(x),
]


def test_a_lazy_tensor_is_read_as_any_other(chunked):
    function = compiled(torch, plain, True)
    for read in READS:
        with torch.no_grad():
            ours, theirs = (f(torch.nn.functional, *operands(torch))[1] for f in (function, plain))
        assert type(ours) is LazyTensor
        assert_same(read(ours), read(theirs), 2e-5)


def test_a_parameter_keeps_its_memory_and_is_copied_only_when_it_changes(chunked):
    *leaves, labels = operands(torch)
    address, function = leaves[1].data_ptr(), compiled(torch, plain, True)
    results = [function(torch.nn.functional, *leaves, labels) for _ in range(2)]
    (results[0][0] + results[1][0]).backward()
    assert torch._C._is_cow_tensor(leaves[1])
    torch.optim.SGD(leaves, lr=1.0).step()
    assert leaves[1].data_ptr() == address


@ENGINES
def test_a_bad_index_is_raised_by_the_call(xp, chunked):
    function = compiled(xp, lambda table, ids: table[ids], True, "c")
    with pytest.raises(IndexError):
        function(xp.ones(4, 512), xp.arange(5))


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="lazy_outputs must be True or False"):
        tc.compile(plain, lazy_outputs="yes")


@pytest.mark.one_in(2)
@LAZINESS
@pytest.mark.parametrize("model", sampled(["LlamaForCausalLM", "Gemma2ForCausalLM"], 18))
def test_a_hugging_face_model(model, is_lazy, chunked):
    def steps(wrap):
        (net, _), arguments = build(model, vocab_size=600, use_cache=False), text(4, 11)
        forward, optimizer, results = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1), []
        for _ in range(2):
            results.append(forward(**arguments))
            results[-1].loss.backward()
            optimizer.step()
        return [(x.loss, x.logits + 0) for x in results], [p.grad for p in net.parameters()]

    got = steps(lambda net: compiled(torch, net, is_lazy, "c"))
    assert_same(got, steps(lambda net: net), 2e-4, floor=1e-3)
    assert chunked.count(None) == 1


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm_90", marks=pytest.mark.long)])
def test_returned_logits_cost_only_themselves(target):
    def head(h, w, y):
        logits = h @ w.T
        return tc.nn.functional.cross_entropy(logits.float(), y), logits

    def peak(function, **options):
        h, w = (tc.empty(n, 64, device="meta").bfloat16().requires_grad_() for n in (16384, 32000))
        labels = tc.empty(16384, dtype=tc.int64, device="meta")
        report = tc.explain(function, h, w, labels, target=target, **options)
        return report.to_dict()["graphs"][0]["peak_bytes"]

    logits = 16384 * 32000 * 2
    alone = peak(lambda *args: head(*args)[0])
    assert peak(head) - alone < 1.05 * logits
    assert peak(head, lazy_outputs=True) - alone < 0.01 * logits
