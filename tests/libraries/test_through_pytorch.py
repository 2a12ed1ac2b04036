"""Under `torch.compile`, cuDNN can be reached through PyTorch's own operators."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_same
from torch.utils._python_dispatch import TorchDispatchMode

from tcompile.ir import dtypes
from tcompile.ir.extern import Strided, definition
from tcompile.ir.interpret import interpret
from tcompile.ir.layout import inverse
from tcompile.ir.routines import AttentionBackward, AttentionForward, Convolution, MatrixProduct
from tcompile.machine.settings import Settings
from tcompile.ops.convolve import plain_definition
from tcompile.runtime.cuda.provider import Problem
from tcompile.torch_backend import library, library_calls

Q, K, ROWS = (2, 4, 24, 16), (2, 2, 32, 16), (2, 4, 24, 1)
IMAGE, WEIGHT, OUTPUT = (2, 4, 7, 6), (6, 2, 3, 2), (2, 6, 4, 6)


def convolution(gives):
    return Convolution(gives, (2, 1), (1, 0), (1, 1), (1, 1), 2, True, plain_definition)


PROBLEMS = {
    "bias": (MatrixProduct("bias"), [(5, 7), (7, 3), (3,)], [(5, 3)]),
    "batch": (MatrixProduct("matrix", 0.5, -2.0), [(2, 5, 7), (2, 7, 3), (2, 5, 3)], [(2, 5, 3)]),
    "forward": (AttentionForward(0.3, True), [Q, K, K], [Q, ROWS]),
    "backward": (AttentionBackward(0.3, False), [Q, K, K, Q, Q, ROWS], [Q, K, K]),
    "output": (convolution("output"), [IMAGE, WEIGHT], [OUTPUT]),
    "image": (convolution("image"), [OUTPUT, WEIGHT], [IMAGE]),
    "weight": (convolution("weight"), [IMAGE, OUTPUT], [WEIGHT]),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_each_operator_gives_the_plain_definition_at_raw_addresses(name):
    routine, *shapes = PROBLEMS[name]
    order = getattr(routine, "order", (0, 2, 1, 3))
    operands, results = (
        tuple(
            Strided.dense(s, order if len(s) == 4 else range(len(s)), dtypes.float32) for s in each
        )
        for each in shapes
    )
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.empty_strided(*x[:2]).normal_(generator=generator) for x in operands + results]
    arrays = [x.numpy().copy() for x in tensors[: len(operands)]]
    operator = library._Operator(
        Problem(routine, operands, results, Settings(), 16), torch.device("cpu")
    )
    operator.enqueue([x.data_ptr() for x in tensors], 0, 0)

    values = interpret(definition(routine, operands, results), arrays, {})
    expected = [np.transpose(x, inverse(r.order)).copy() for x, r in zip(values, results)]
    assert_same(tensors[len(operands) :], list(map(torch.from_numpy, expected)))


def test_the_cudnn_operators_take_our_arguments():
    """PyTorch's own shape functions check them."""
    q, k = (torch.empty(s, dtype=torch.bfloat16, device="meta") for s in (Q, K))
    rows, options = torch.empty(ROWS, device="meta"), {"scale": 0.3, "causal": True}
    library_calls.library_attention(q, k, k, q.clone(), rows, **options)
    gradients = q.clone(), k.clone(), k.clone()
    library_calls.library_attention_backward(q, k, k, q, q, rows, *gradients, **options)
    forward = torch.ops.aten._scaled_dot_product_cudnn_attention
    assert forward(q, k, k, None, True)[1].shape == ROWS  # as the backward is given it


@pytest.mark.parametrize("batch", [1, 2])
def test_pytorchs_plan_for_a_backward_fits_every_call_that_finds_it(batch):
    """It is kept by the layouts of q, k and v and by the dropout rate's bits, but has more in it."""
    plans = {}

    class Plans(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "cudnn" in function.__name__:
                grad, q, k, v, output, rows, *_, rate, causal = args
                key = q.stride(), k.stride(), v.stride(), rate.hex(), causal
                plans.setdefault(key, set()).add((grad.stride(), output.stride(), rows.stride()))
                assert all(s % 8 == 0 for x in args[:5] for s in x.stride()[:3])
            return function(*args, **kwargs or {})

    def laid_out(order, shape=(batch, 4, 24, 16), dtype=torch.bfloat16):
        strides = Strided.dense(shape, order, dtypes.bfloat16).strides
        strides = [3 if size == 1 else stride for size, stride in zip(shape, strides)]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    orders = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)
    rows = laid_out(range(4), (batch, 4, 24, 1), torch.float32)
    with Plans():
        for q, output, grad in itertools.product(map(laid_out, orders), repeat=3):
            given = q, q, q, output, grad, rows, *[q.clone()] * 3
            library_calls.library_attention_backward(*given, scale=0.3, causal=True)
    assert len(plans) > 1 and all(len(layouts) == 1 for layouts in plans.values())
    assert all(key[3] != (0.0).hex() for key in plans)  # which PyTorch's own calls have
