"""Pipeline stages in either library, and the ways to run them. A stage is `stage(xp, wrap, x, *weights)`,
and passes what it wants compiled through `wrap`."""

from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch
from support import normal

import tcompile
from tcompile.autograd import split_backward
from tcompile.ir import primitives as P
from tcompile.torch_backend import backend

WAYS = ("eager", "numpy", "c", "pytorch")
STAGES = {}  # each with the shapes of its input and its weights


def stage(*shapes):
    return lambda function: STAGES.setdefault(function.__name__, (function, shapes))[0]


def library(way):
    return torch if way in ("pytorch", "oracle") else tcompile


def wrapper(way, **options):
    if way in ("eager", "oracle"):
        return lambda function: function
    if way == "pytorch":
        dynamic = options.pop("dynamic", None)
        options = {"backend": "numpy"} | options
        return partial(torch.compile, backend=backend, dynamic=dynamic, options=options)
    return partial(tcompile.compile, backend=way, **options)


def leaves(xp, shapes, dtype="float64", device="cpu"):
    made = [normal(xp, *shape, seed=n, dtype=dtype) / 2 for n, shape in enumerate(shapes)]
    return [x.to(device).requires_grad_() for x in made]


def seed_for(xp, y):
    return normal(xp, *y.shape, seed=9, dtype="bfloat16").to(y.device, y.dtype)


def whole(xp, y, x, weights):
    return xp.autograd.grad(y, [x, *weights], seed_for(xp, y))


def in_parts(xp, y, x, weights):
    first, finish = split_backward(y, seed_for(xp, y), [x], weights)
    return (*first, *finish())


def gradients(name, way, backward, shapes=None, wrap=None, **placement):
    (function, own_shapes), xp = STAGES[name], library(way)
    x, *weights = leaves(xp, shapes or own_shapes, **placement)
    return backward(xp, function(xp, wrap or wrapper(way), x, *weights), x, weights)


@contextmanager
def multiplied():
    """A list that gets the multiply-adds of each matmul that NumPy runs, eagerly or in a graph."""
    work, meaning = [], P.Matmul.numpy

    def counting(a, b, *rest):
        result = meaning(a, b, *rest)
        work.append(np.size(result) * a.shape[-1])
        return result

    with patch.dict(vars(P.Matmul), numpy=counting):
        yield work


def checkpoint(xp):
    module = import_module(f"{xp.__name__}.utils.checkpoint")
    return partial(module.checkpoint, use_reentrant=False)


def layer(x, w):
    return (x @ w).tanh()


@stage((6, 4), (8, 4), (8,), (4, 8), (4,))
def perceptron(xp, wrap, *tensors):
    F = xp.nn.functional

    def forward(x, up, bias, down, gain):
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (4,), gain), up, bias)), down)

    return wrap(forward)(*tensors)


@stage((6, 4), (4, 4), (4, 4), (4, 4))
def several_calls(xp, wrap, x, a, b, c):
    call = wrap(layer)
    h = call(x, a)
    return call(call(h.sin() * 2, b) + h, c)[1:].T


@stage((6, 4), (4, 4), (4, 4))
def graph_break(xp, wrap, *tensors):
    def forward(x, a, b):
        h = layer(x, a)
        return layer(h, b) if h.sum().item() < 100 else h

    return wrap(forward)(*tensors)


@stage((6, 4), (4, 4), (4, 4))
def shared_weights(xp, wrap, x, a, b):
    """Within a call, between calls, and with an operator between those."""
    call = wrap(lambda x, a, b: layer(layer(layer(x, a), b), a.T))
    return call(call(x, a, b) @ b, a, b)


@stage((6, 4), (4, 2), (2, 4), (4,))
def computed_weights(xp, wrap, x, a, b, scale):
    w = wrap(lambda a, b: (a @ b).sin())(a, b)
    return wrap(layer)(wrap(layer)(x, w * scale), w)


@stage((6, 4), (6, 4), (9, 4), (4, 4))
def embeddings(xp, wrap, x, shift, table, w):
    ids = xp.tensor([3, 1, 1, 8, 0, 3], device=x.device)
    return wrap(lambda x, s, table, w: layer(x + table[ids], w) + s)(x, shift, table, w)


@stage((6, 4), (4, 4), (4, 4), (4, 4))
def checkpoint_inside(xp, wrap, *tensors):
    again = checkpoint(xp)

    def forward(x, a, b, c):
        return layer(again(lambda x: layer(layer(x, a), b.cos()), x), c)

    return wrap(forward)(*tensors)


@stage((6, 4), (4, 4), (4, 4))
def checkpoint_outside(xp, wrap, x, a, b):
    call = wrap(layer)
    return checkpoint(xp)(lambda x: call(call(x, a), b), x)


@cache
def product(xp):
    class Product(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return grad @ w.T, 3 * x.T @ grad  # not the true derivative, so it must be this one

    return Product


@stage((6, 4), (4, 4), (4, 4))
def custom_function(xp, wrap, *tensors):
    function = product(xp)
    return wrap(lambda x, a, b: layer(function.apply(x, a).sin(), b))(*tensors)


@cache
def product_operator(xp):
    @xp.library.custom_op(
        "stages::product", mutates_args=(), schema="(Tensor a, Tensor b) -> Tensor"
    )
    def multiply(a, b):
        return (a @ b).contiguous()

    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return multiply(grad, b.T), multiply(a.T, grad)

    multiply.register_fake(lambda a, b: a.new_empty(len(a), b.shape[1]))
    multiply.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
    )
    return multiply


@stage((6, 4), (4, 4), (4, 4))
def custom_operator(xp, wrap, *tensors):
    multiply = product_operator(xp)
    return wrap(lambda x, a, b: layer(multiply(x, a).sin(), b))(*tensors)


@stage((2, 40, 16), (48, 16), (16, 16))
def attention(xp, wrap, *tensors):
    def forward(x, qkv, out):
        q, k, v = (x @ qkv.T).view(len(x), -1, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2) @ out.T

    return wrap(forward)(*tensors)


@stage((2, 24, 8), (2, 40, 8), (2, 40, 8), (24, 40))
def learned_keys(xp, wrap, *tensors):
    """The weights' gradients come out of the same scores as the input's."""
    return wrap(lambda q, k, v, bias: (q @ k.mT + bias).softmax(-1) @ v)(*tensors)


@stage((6, 4), (3, 4, 4), (4, 4))
def mapped(xp, wrap, *tensors):
    each = xp.func.vmap(lambda x, a, b: layer(layer(x, a), b), (None, 0, None))
    return wrap(each)(*tensors)


def losses(xp, wrap, reduction, *tensors):
    labels = xp.arange(len(tensors[0]), device=tensors[0].device) * 7 % 83

    def forward(x, w, head):
        return xp.nn.functional.cross_entropy(layer(x, w) @ head.T, labels, reduction=reduction)

    return wrap(forward)(*tensors)


@stage((48, 5), (5, 5), (83, 5))
def mean_loss(xp, wrap, *tensors):
    return losses(xp, wrap, "mean", *tensors)


@stage((48, 5), (5, 5), (83, 5))
def loss_of_each_row(xp, wrap, *tensors):
    return losses(xp, wrap, "none", *tensors)


@stage((2, 8, 6, 6), (8, 8, 3, 3), (8,), (8, 8, 3, 3))
def convolutions(xp, wrap, *tensors):
    F = xp.nn.functional
    return wrap(lambda x, a, bias, b: F.conv2d(F.conv2d(x, a, bias, padding=1).tanh(), b))(*tensors)
