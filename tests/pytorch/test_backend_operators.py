"""Operators that reach us under other names than our own, or with other arguments."""

import pytest
import torch
import torch.nn.functional as F
from support import sampled
from torch import nn
from twins import check, leaf, trained

aten, native = torch.ops.aten, torch._C._nn

# Each takes an x of [2, 4, 6, 6], and a w of [4].
SPELLINGS = {
    "aten": lambda x, w: aten.sum.dim_IntList(aten.add.Tensor(x, x.sin(), alpha=2), [2, 3]) * w,
    "aten.slice": lambda x, w: aten.slice.Tensor(x, -1, 1, 2**63 - 1, 2) + aten.slice(w, 0, 1),
    "constructors": lambda x, w: (w * torch.Tensor([1, 2, 3, 4]))[torch.LongTensor([3, 1])],
    "aten transposes": lambda x, w: (
        aten.mT(x).sin(),
        aten.mH(x),
        aten.numpy_T(x[0, 0]),
        aten.matrix_H(x[1, 1]),
    ),
    "aten packets": lambda x, w: aten.gelu(aten.mul(aten.permute(x, [0, 2, 3, 1]), w)),
    "unbound methods": lambda x, w: torch.Tensor.mul(x.mT, torch.Tensor.sum(w)),
    "named results": lambda x, w: x.max(1).values + x.topk(2, 1)[0][:, 1] + w.sort().values[0],
    "in place": lambda x, w: torch.sqrt_(torch.abs_(x + 9)) + torch.fill_(w * 1, 2.0).sum(),
    "addcmul_": lambda x, w: (x * 2).addcmul_(x, w[0], value=0.3).add_(x, alpha=w.detach()[1]),
    "foreach with scalars": lambda x, w: (
        *torch._foreach_pow(0.9, [x, w]),
        *torch._foreach_norm([x, w], 3),
        *torch._foreach_addcdiv([x, w], [x, w], [x.exp(), w.exp()], [0.5, 2]),
    ),
    "attributes": lambda x, w: x.data * x.mT.type(x.dtype).to(x.device) + w.T.real[0],
    "formats": lambda x, w: x.to(memory_format=torch.channels_last).clone() * w[:, None, None],
    "masked write": lambda x, w: (x * w[0]).index_put_((x > 0,), torch.tensor(1.0)),
    "layer_norm": lambda x, w: torch.layer_norm(x.transpose(1, 3), [4], w, w, 1e-3, False),
    "group_norm": lambda x, w: torch.group_norm(x, 2, w, w, 1e-3, False),
    "batch_norm": lambda x, w: torch.batch_norm(x, w, w * 2, None, None, True, 0.1, 1e-3, False),
    "instance_norm": lambda x, w: torch.instance_norm(x, w, -w, None, None, True, 0.1, 1e-3, False),
    "embedding": lambda x, w: torch.embedding(x[0, 0], torch.tensor([1, 2, 2]), 1) * w[0],
    "dropout": lambda x, w: torch.dropout(x, 0.5, False) + torch.dropout(w, 1.0, True).sum(),
    "weight_norm": lambda x, w: torch._weight_norm(x, w[None, :, None, None], 1),
    "pads": lambda x, w: torch.constant_pad_nd(native.pad(x, [1, 2, 0, 1], "reflect"), [1, 0], 3),
    "convolution": lambda x, w: torch.convolution(
        x, x[..., :2, :2], None, [2, 1], [1, 0], [1, 2], False, [0, 0], 1
    ),
    "transposed": lambda x, w: torch.convolution(
        x[:, :2], x, w, [2, 1], [1, 0], [1, 2], True, [1, 0], 1
    ),
    "activations": lambda x, w: (
        native.hardswish_(native.leaky_relu(x, 0.3)) + native.silu(x) + native.log_sigmoid(x)
    ),
    "pools": lambda x, w: (
        *F.max_pool2d(x, 2, return_indices=True),
        torch.max_pool2d(x, 3, 1),
        native.adaptive_avg_pool2d(x, 4),
    ),
    "adaptive pools": lambda x, w: (
        *F.adaptive_max_pool2d(x, 4, True),
        *torch.adaptive_max_pool1d(x[0], 4),
    ),
    "upsampling": lambda x, w: (
        native.upsample_nearest2d(x, None, [1.5, 2.0]),
        native.upsample_bilinear2d(x, [7, 4], True, None),
    ),
    "interpolate": lambda x, w: tuple(
        F.interpolate(x, (4, 9), mode=mode) for mode in ("nearest", "bicubic", "area")
    ),
    "copies": lambda x, w: (
        torch.transpose_copy(x, 1, 2),
        *torch.split_copy(w, 3),
        torch.fill(w, 2),
    ),
    "linalg": lambda x, w: (
        torch.linalg.multi_dot([x[0, 0]] * 3)
        + torch.linalg.diagonal(x).sum()
        + torch.linalg.vector_norm(w)
    ),
    "foreach": lambda x, w: tuple(
        torch._foreach_addcmul([x, w], torch._foreach_mul([x, w], [2, 3]), [x, w], value=0.5)
    ),
}


@pytest.mark.parametrize("name", sampled(SPELLINGS, 2))
def test_spellings(name):
    check(SPELLINGS[name], trained((2, 4, 6, 6), (4,)), fullgraph=True)


def tensors_of(result):
    if isinstance(result, tuple):
        return tuple(x for item in result for x in tensors_of(item))
    return () if result is None else (result,)


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL = torch.ones(5, 5).triu(1).bool()


def encoder(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, **options)


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


# A module, and how to call it on an x of [2, 5, 4].
LAYERS = {
    "LSTM": (lambda: nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True), lambda m, x: m(x)),
    "LSTM projected": (lambda: nn.LSTM(4, 3, bias=False, proj_size=2), lambda m, x: m(x)),
    "GRU": (lambda: nn.GRU(4, 3, 2), lambda m, x: m(x)),
    "RNN": (lambda: nn.RNN(4, 3, nonlinearity="relu"), lambda m, x: m(x)),
    "LSTMCell": (lambda: nn.LSTMCell(4, 3), lambda m, x: m(x[0], m(x[1]))),
    "GRUCell": (lambda: nn.GRUCell(4, 3), lambda m, x: m(x[0], m(x[1]))),
    "encoder": (encoder, lambda m, x: m(x, src_key_padding_mask=PADDING)),
    "encoder, norm first": (
        lambda: encoder(norm_first=True, activation="gelu"),
        lambda m, x: m(x, CAUSAL),
    ),
    "attention": (attention, lambda m, x: m(x, x, x, PADDING)),
    "attention, two masks": (attention, lambda m, x: m(x, x, x, PADDING, False, CAUSAL)),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", sampled(LAYERS, 3))
def test_layers_in_training_and_inference(name):
    torch.manual_seed(0)
    module, call = LAYERS[name][0](), LAYERS[name][1]

    def scenario(f):
        module.train().zero_grad()
        found = trained((2, 5, 4))(f), [p.grad for p in module.parameters()]
        with torch.no_grad():
            module.eval()
            return found, f(leaf(2, 5, 4).detach())

    with torch._dynamo.config.patch(allow_rnn=True):
        check(lambda x: tensors_of(call(module, x)), scenario, fullgraph=True, tolerance=1e-4)
