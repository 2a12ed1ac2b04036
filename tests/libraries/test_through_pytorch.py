"""Under `torch.compile`, cuDNN can be reached through PyTorch's own operators."""

import numpy as np
import pytest
import torch
from support import assert_same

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
    "batch": (MatrixProduct("matrix"), [(2, 5, 7), (2, 7, 3), (2, 5, 3)], [(2, 5, 3)]),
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
