"""The two parts of a split backward give PyTorch's gradients, and together do its work once."""

import gc
import threading
import tracemalloc
import weakref
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from memory.footprint import allocated
from stages import (
    STAGES,
    WAYS,
    checkpoint,
    gradients,
    in_parts,
    layer,
    leaves,
    library,
    multiplied,
    seed_for,
    whole,
    wrapper,
)
from support import assert_same, counted, sampled

import tcompile
from tcompile.autograd import split_backward

QUICK = ("eager", "numpy", "pytorch")
each_way = pytest.mark.parametrize("way", QUICK)


def two_layers(way, shapes=((6, 4), (4, 4), (4, 4))):
    """The library, the output, the hidden value and the leaves."""
    xp, call = library(way), wrapper(way)(layer)
    x, a, b = leaves(xp, shapes)
    hidden = call(x, a)
    return xp, call(hidden, b), hidden, x, a, b


def of_two_layers():
    _, y, _, x, a, b = two_layers("oracle")
    return whole(torch, y, x, [a, b])


# Gradients and work


@pytest.mark.one_in(3)
@each_way
@pytest.mark.parametrize("name", STAGES)
def test_gradients_are_pytorchs_and_no_matmul_runs_twice(name, way):
    work = {}

    def counting(backward):
        def run(*given):
            with multiplied() as work[backward]:
                return backward(*given)

        return run

    expected = gradients(name, "oracle", whole)
    with counted() as rise:
        assert_same(gradients(name, way, counting(in_parts)), expected)
    assert not rise["fallbacks"]
    gradients(name, way, counting(whole))
    assert sorted(work[in_parts]) == sorted(work[whole]) != []


@pytest.mark.parametrize("name", sampled(STAGES, 3))
def test_generated_c_gives_pytorchs_gradients(name, small_chunks):
    assert_same(gradients(name, "c", in_parts), gradients(name, "oracle", whole))


@pytest.mark.parametrize("name", sampled(["perceptron", "attention", "loss_of_each_row"], 3))
def test_generated_c_under_pytorch(name, small_chunks):
    got = gradients(name, "pytorch", in_parts, wrap=wrapper("pytorch", backend="c"))
    assert_same(got, gradients(name, "oracle", whole))


@each_way
@pytest.mark.parametrize(
    ("name", "postponed"),
    [
        ("perceptron", 2 * 6 * 4 * 8),
        ("several_calls", 3 * 6 * 4 * 4),
        ("graph_break", 2 * 6 * 4 * 4),
    ],
)
def test_the_weights_matmuls_wait_for_finish(name, postponed, way):
    def backward(xp, y, x, weights):
        with multiplied() as first:
            _, finish = split_backward(y, seed_for(xp, y), x, weights)
        with multiplied() as second:
            finish()
        return sum(first), sum(second)

    assert gradients(name, way, backward) == (postponed, postponed)


@pytest.mark.parametrize("way", ["numpy", "pytorch"])
def test_symbolic_sizes_compile_once(way):
    xp, call = library(way), wrapper(way, dynamic=True)(lambda x, a, b: layer(layer(x, a), b))
    built = []
    for rows in (6, 9, 13):
        shapes = (rows, 4), (4, 5), (5, 3)
        (x, *weights), (x0, *weights0) = leaves(xp, shapes), leaves(torch, shapes)
        with counted() as rise:
            got = in_parts(xp, call(x, *weights), x, weights)
        assert_same(got, whole(torch, layer(layer(x0, weights0[0]), weights0[1]), x0, weights0))
        built.append(rise["graphs_compiled"])
    assert built == [3, 0, 0]


@pytest.mark.parametrize("budget", [0.0, 0.5])
def test_a_memory_budget(budget):
    got = gradients("perceptron", "c", in_parts, wrap=wrapper("c", memory_budget=budget))
    assert_same(got, gradients("perceptron", "oracle", whole))


@pytest.mark.parametrize("way", WAYS)
def test_micro_batches_finish_in_any_order_and_on_any_thread(way):
    def scenario(way):
        xp, call = library(way), wrapper(way)(layer)
        *batches, w = leaves(xp, [(6, 4)] * 3 + [(4, 4)])
        return xp, [(call(x, w), x) for x in batches], w

    xp, pairs, w = scenario(way)
    parts = [split_backward(y, seed_for(xp, y), x, w) for y, x in pairs]
    late = {}
    for number in (1, 2, 0):
        thread = threading.Thread(target=lambda n=number: late.update({n: parts[n][1]()}))
        thread.start()
        thread.join()
    _, pairs, w = scenario("oracle")
    expected = [whole(torch, y, x, [w]) for y, x in pairs]
    assert_same([(*first, *late[n]) for n, (first, _) in enumerate(parts)], expected)


@each_way
@pytest.mark.parametrize(
    ("inputs", "weights"),
    [("", "xab"), ("xab", ""), ("h", "ab"), ("x", "hb"), ("xa", "aab"), ("b", "xy"), ("y", "a")],
)
def test_any_tensor_may_be_an_input_or_a_weight(inputs, weights, way):
    def chosen(way):
        xp, *tensors = two_layers(way)
        named = dict(zip("yhxab", tensors))
        named["h"].register_hook(lambda grad: grad * 3)
        return xp, named["y"], [named[n] for n in inputs], [named[n] for n in weights]

    xp, y, early, late = chosen(way)
    first, finish = split_backward(y, seed_for(xp, y), early, late)
    _, y, early, late = chosen("oracle")
    assert_same((*first, *finish()), torch.autograd.grad(y, early + late, seed_for(torch, y)))


@each_way
def test_several_outputs_of_which_one_needs_no_input(way):
    def scenario(way, backward):
        xp, wrap = library(way), wrapper(way)
        x, a, b = leaves(xp, [(6, 4), (4, 4), (4, 4)])
        y, penalty = wrap(lambda x, a: (layer(x, a), (a @ a).sum()))(x, a)
        return backward(
            [y, penalty, wrap(layer)(a, b).sum()], [seed_for(xp, y), None, None], x, a, b
        )

    def split(outputs, seeds, x, a, b):
        first, finish = split_backward(outputs, seeds, {"x": x}, {"a": a, "b": b})
        return first | finish()

    def plain(outputs, seeds, *tensors):
        return dict(zip("xab", torch.autograd.grad(outputs, tensors, seeds)))

    assert_same(scenario(way, split), scenario("oracle", plain))


def test_inside_a_compiled_function_it_is_a_graph_break():
    def step(x, a, b):
        y = layer(layer(x, a), b)
        first, finish = split_backward(y, seed, x, [a, b])
        return first[0] * 1, *finish()

    tensors = leaves(tcompile, [(6, 4), (4, 4), (4, 4)])
    seed, compiled = seed_for(tcompile, tensors[0]), tcompile.compile(step, backend="numpy")
    for _ in range(3):
        assert_same(compiled(*tensors), of_two_layers())
    with pytest.raises(tcompile.CaptureError, match="split_backward"):
        tcompile.compile(step, fullgraph=True)(*tensors)


def test_a_second_derivative_can_be_split():
    def scenario(way, backward):
        xp, y, _, x, a, b = two_layers(way)
        (slope,) = xp.autograd.grad(y.sum(), x, create_graph=True)
        return backward(xp, slope * y, x, [a, b])

    for way in QUICK:
        assert_same(scenario(way, in_parts), scenario("oracle", whole))


# Hooks and Functions


@each_way
def test_each_hook_fires_once_and_a_weights_fires_in_finish(way):
    def scenario(way, backward):
        xp, call, fired = library(way), wrapper(way)(layer), []
        x, a, b = leaves(xp, [(6, 4), (4, 4), (4, 4)])
        scaled = a * 2
        hidden = call(x, scaled)
        y = call(call(hidden, b), a)
        for name, tensor in dict(x=x, a=a, b=b, scaled=scaled, hidden=hidden, y=y).items():
            tensor.register_hook(lambda grad, name=name: fired.append(name) or grad * 1.5)
        hidden.grad_fn.register_prehook(lambda grads: fired.append("node"))
        hidden.retain_grad()
        return backward(xp, y, x, [a, b], fired), hidden.grad

    def split(xp, y, x, weights, fired):
        first, finish = split_backward(y, seed_for(xp, y), x, weights)
        assert fired == ["y", "hidden", "node", "x"]
        grads = (*first, *finish())
        assert sorted(fired[4:]) == ["a", "b", "scaled"]
        assert all(leaf.grad is None for leaf in (x, *weights))
        return grads

    assert_same(scenario(way, split), scenario("oracle", lambda *given: whole(*given[:-1])))


@pytest.mark.parametrize("way", ["eager", "numpy"])
def test_hooks_that_see_several_gradients_get_them_all(way):
    xp, y, _, x, a, b = two_layers(way)
    together, after = [], []
    xp.autograd.graph.register_multi_grad_hook([x, a, b], together.append)
    y.grad_fn.register_hook(lambda results, _: after.append([g is not None for g in results]))
    assert_same(in_parts(xp, y, x, [a, b]), of_two_layers())
    assert_same(together, [of_two_layers()])
    assert len(after) == 1 and all(after[0])


@each_way
def test_saved_tensors_are_unpacked_once(way):
    xp, unpacked = library(way), Counter()

    def unpack(packed):
        unpacked[id(packed)] += 1
        return packed[0]

    kept = []
    with xp.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append([t.clone()]) or kept[-1], unpack
    ):
        _, y, _, x, a, b = two_layers(way)
    assert_same(in_parts(xp, y, x, [a, b]), of_two_layers())
    assert set(unpacked.values()) == {1}


@each_way
def test_a_function_that_cannot_be_traced_runs_once(way):
    xp, calls = library(way), []

    class Noisy(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            calls.append(grad.sum().item())
            x, w = ctx.saved_tensors
            return grad @ w.T, x.T @ grad

    x, a, b = leaves(xp, [(6, 4), (4, 4), (4, 4)])
    y = wrapper(way)(lambda x, a, b: layer(Noisy.apply(x, a).tanh(), b))(x, a, b)
    assert_same(in_parts(xp, y, x, [a, b]), of_two_layers())
    assert len(calls) == 1


def test_a_traced_function_whose_backward_has_changed_is_followed():
    settings = {"factor": 1}

    class Scaled(tcompile.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * settings["factor"]

    x, a, b = leaves(tcompile, [(6, 4), (4, 4), (4, 4)])
    y = wrapper("numpy")(lambda x, a, b: Scaled.apply(layer(layer(x, a), b)))(x, a, b)
    settings["factor"] = 2
    assert_same(in_parts(tcompile, y, x, [a, b]), [2 * grad for grad in of_two_layers()])


# Memory


@contextmanager
def traced():
    """Gives a function that tells the bytes of the NumPy arrays that have been made, and are alive."""
    arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    tracemalloc.start()
    try:
        yield lambda: sum(x.size for x in tracemalloc.take_snapshot().filter_traces(arrays).traces)
    finally:
        tracemalloc.stop()


@each_way
def test_the_outputs_may_be_gone(way):
    xp, call = library(way), wrapper(way)(lambda x, w: x @ w)
    x, a, b = leaves(xp, [(6, 4), (4, 4), (4, 4)])
    y = call(x, call(a, b))
    edges = [xp.autograd.graph.get_gradient_edge(each) for each in (y, x, a, b)]
    seed, gone = seed_for(xp, y), weakref.ref(y)
    del y
    assert gone() is None
    first, finish = split_backward(edges[0], seed, edges[1], edges[2:])
    del edges
    gc.collect()
    x, a, b = leaves(torch, [(6, 4), (4, 4), (4, 4)])
    assert_same((*first, *finish()), whole(torch, x @ (a @ b), x, [a, b]))


@pytest.mark.parametrize("way", ["eager", "c"])
def test_only_the_operands_of_the_weights_matmuls_are_kept(way):
    """Of a gated layer's wide values, those are its output and the two gradients."""
    rows, width, wide = 512, 16, 256

    def forward(x, gate, up, down, gain):
        h = x.sin() * gain
        return (tcompile.nn.functional.silu(h @ gate) * (h @ up) @ down).tanh()

    call = wrapper(way)(forward)
    x, *weights = leaves(tcompile, [(rows, width), *[(width, wide)] * 2, (wide, width), (width,)])

    def start():
        y = call(x, *weights)
        return split_backward(y, seed_for(tcompile, y), x, weights)[1]

    start()()
    with allocated() as blocks, traced() as arrays:
        finish = start()
        kept = arrays() if way == "eager" else blocks.live
        finish()
        left = arrays() if way == "eager" else blocks.live
    assert (kept // (rows * 8), left // (rows * 8)) == (3 * wide + 2 * width, 0)


# Misuse


@each_way
def test_finish_runs_once_and_the_graph_is_freed(way):
    xp, y, _, x, a, b = two_layers(way)
    first, finish = split_backward(y, seed_for(xp, y), x, [a, b])
    with pytest.raises(RuntimeError, match="freed"):
        split_backward(y, seed_for(xp, y), x, [a, b])
    assert_same((*first, *finish()), of_two_layers())
    with pytest.raises(RuntimeError, match="already been called"):
        finish()


@each_way
def test_a_changed_weight_is_an_error(way):
    xp, y, _, x, a, b = two_layers(way)
    _, finish = split_backward(y, seed_for(xp, y), x, [a, b])
    with xp.no_grad():
        b.add_(1)
    with pytest.raises(RuntimeError, match="weight 1 was changed in place"):
        finish()


@each_way
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_changed_operand_is_an_error(way, checkpointed):
    xp, call = library(way), wrapper(way)(lambda x, w: x @ w)
    x, w = leaves(xp, [(6, 4), (4, 4)])
    y = checkpoint(xp)(call, x, w) if checkpointed else call(x, w)
    _, finish = split_backward(y, seed_for(xp, y), x, w)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match=r"finish\(\) needs was changed in place"):
        finish()


def test_a_changed_argument_of_a_checkpoint_is_an_error():
    x, data, w = leaves(tcompile, [(6, 4), (6, 4), (4, 4)])
    data = data.detach()
    y = checkpoint(tcompile)(lambda x, data: (x + data @ w).sin(), x, data)
    _, finish = split_backward(y, seed_for(tcompile, y), x, w)
    data.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        finish()


@each_way
@pytest.mark.parametrize("write", ["in place", "through numpy", "through an earlier array"])
def test_the_gradients_buffers_may_be_used_again(way, write):
    """A receive does that, and under PyTorch raises no version."""

    def forward(x, w, shift, direct):
        return x @ w + shift, direct

    def scenario(way):
        xp = library(way)
        x, *weights = leaves(xp, [(6, 4), (4, 4), (6, 4), (6, 4)])
        y, _ = wrapper(way)(forward)(x, *weights)
        extra = x.detach().clone().requires_grad_()
        return xp, [y + extra, weights[-1]], [x, extra], weights

    xp, outputs, inputs, weights = scenario(way)
    seed = seed_for(xp, outputs[0])
    earlier = seed.numpy() if "earlier" in write else None
    first, finish = split_backward(outputs, [seed, seed], inputs, weights)
    if earlier is not None:
        earlier.fill(np.nan)
    for x in (seed, *first):
        x.fill_(np.nan) if write == "in place" else x.numpy().fill(np.nan)
    _, outputs, _, weights = scenario("oracle")
    assert_same(finish(), torch.autograd.grad(outputs, weights, [seed_for(torch, outputs[0])] * 2))


@pytest.mark.parametrize("way", ["numpy", "pytorch"])
def test_an_input_that_eager_does_not_save_may_be_changed(way):
    def scenario(way, backward):
        xp = library(way)
        x, small, w = leaves(xp, [(6, 4), (4,), (4, 4)])
        data = small.detach()
        y = wrapper(way)(lambda x, data, w: x + (data + 1).expand(6, 4).exp() @ w)(x, data, w)
        return backward(xp, y, x, [w], data)

    def split(xp, y, x, weights, data):
        first, finish = split_backward(y, seed_for(xp, y), x, weights)
        data.zero_()
        return (*first, *finish())

    assert_same(scenario(way, split), scenario("oracle", lambda *given: whole(*given[:-1])))


@each_way
def test_unused_tensors_are_named_before_the_graph_is_used_up(way):
    xp, y, _, x, a, b = two_layers(way)
    (unused,), seed = leaves(xp, [(3,)]), seed_for(xp, y)
    with pytest.raises(RuntimeError, match=r"depend on input 1.*allow_unused"):
        split_backward(y, seed, [x, unused], [a, b])
    with pytest.raises(RuntimeError, match=r"depend on weight 2.*allow_unused"):
        split_backward(y, seed, x, [a, b, unused])
    first, finish = split_backward(y, seed, [unused, x], iter([a, b, unused]), allow_unused=True)
    assert_same((*first, *finish()), (None, *of_two_layers(), None))


@each_way
def test_bad_arguments_are_named(way):
    xp, y, _, x, a, _ = two_layers(way)
    seed, (foreign,) = seed_for(xp, y), leaves(tcompile if xp is torch else torch, [(6, 4)])
    for arguments, error, message in [
        ((y, seed, [], []), RuntimeError, "are empty"),
        (([], [], x, a), RuntimeError, "`outputs` is empty"),
        ((y, seed, x.detach(), a), RuntimeError, "element 0 of `inputs` does not require grad"),
        ((y, seed, x, [a, a.detach()]), RuntimeError, "element 1 of `weights` does not require"),
        ((y, seed, x, [3]), RuntimeError, "`weights` takes"),
        ((y, seed, x, foreign), RuntimeError, "`weights` takes"),
        ((y, [foreign], x, a), TypeError, "[tT]ensor"),
        ((y, None, x, a), RuntimeError, "scalar|needs a gradient"),
        ((y, seed[1:], x, a), RuntimeError, "shape"),
        ((y, [seed, seed], x, a), RuntimeError, "2 gradients were given for 1"),
    ]:
        with pytest.raises(error, match=message):
            split_backward(*arguments)


def test_a_reentrant_checkpoint_is_refused():
    x, w = leaves(tcompile, [(6, 4), (4, 4)])
    y = tcompile.utils.checkpoint.checkpoint(layer, x, w, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"split_backward.*use_reentrant=False"):
        split_backward(y, seed_for(tcompile, y), x, w)


def test_it_is_refused_inside_a_transform():
    xp, y, _, x, a, _ = two_layers("eager")
    with pytest.raises(NotImplementedError, match="inside vmap"):
        xp.func.vmap(lambda seed: split_backward(y, seed, x, a)[0])(xp.stack([y, y]).detach())
