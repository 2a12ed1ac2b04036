"""Written for PyTorch, which runs these as the oracle. `export` reads them as tcompile's."""

import math

import torch
import torch.nn.functional as F
from torch import nn

TABLE = torch.tensor([0.5, -1.0, 2.0, float("inf")])


def norm_mlp(x, gain, weight):
    return F.gelu(F.linear(F.rms_norm(x, (16,), gain, 1e-6), weight)).softmax(-1)


def by_size(x):
    n = x.shape[0]
    return (x / n + x * n**-0.5).sum(0) / math.sqrt(n * 16) + x[: (n + 1) // 2].sum() / (n + 1)


def loss(logits, labels, smoothing):
    return F.cross_entropy(logits, labels, label_smoothing=smoothing)


def gathered(scores, labels):
    return scores.gather(1, labels.unsqueeze(1)).exp().sum()


def indexed(scores, labels):
    return scores[torch.arange(len(labels)), labels].exp().sum()


def many(x, y):
    h = (x * y).tanh()
    return {"h": h, "part": [h.t()[1:], x], "best": h.argmax(1), "n": (3, None, "'\n")}


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def tied_loss(hidden, table, labels):
    return F.cross_entropy(hidden @ table.T, labels)


def half(x, weight):
    return F.silu(x @ weight) * 0.37


def described(x, weight):
    return (x @ weight.T).tanh()


def product(x, torch):
    return (x.prod(1, keepdim=True) + torch).minimum(TABLE)


def wide(x):
    return x.exp().sum(0) / x.shape[0]


def halves(x):
    a, b = x.view(2, -1, 4).unbind(0)
    return a * b + x[: len(x) // 2]


def dropout(x):
    return F.dropout(x, 0.5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 5), nn.BatchNorm1d(5)

    def forward(self, x):
        return self.norm(self.first(x)).relu()


def add_norm(x, residual, weight):
    h = (x + residual).float()
    scale = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (h * scale).to(x.dtype) * weight


def heads(x, y, z):
    return x * y, (x.log() + z).sum(1), z


def image(x, gain):
    return F.silu(x * gain[:, None, None])


def running(x):
    return x.cumsum(1).tanh() + x.flip(0).cumsum(0)


def squeezed(x):
    return x.squeeze().softmax(0).view(x.shape)


def first_two(x):
    return x[:2].sum(0) + x.sum(0)


def ramp(x):
    return x * torch.linspace(1, 2, len(x))[:, None]


def unbiased(x):
    return x.var(0)


def apart(x):
    return x + 1 if len(x) == 1 else x - 1


def clamped(x):
    return x / min(x.shape[0], 512)


def branching(x):
    return x + 1 if len(x) == 77 else x - 1


def looping(x):
    return sum(x[i] for i in range(len(x)))


def as_data(x):
    return x / torch.tensor(float(len(x)))


def breaking(x):
    return x * x.sum().item()
