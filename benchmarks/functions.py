"""A DeBERTa-style training step, with the tracing of custom Functions on and off.

    python -m benchmarks.functions [BATCH LENGTH WIDTH]

As in DeBERTa, the masked softmax and the dropout are `autograd.Function`s, and attention has
terms from content to position and back. With tracing off, each use of one is a graph break.
"""

import sys

import numpy as np
import torch

import tcompile

from .timing import race

VOCABULARY, HEADS, LAYERS, SPAN, DROPOUT = 256, 4, 4, 16, 0.1


def make_model(xp, width, rate):
    nn = xp.nn

    class MaskedSoftmax(xp.autograd.Function):
        @staticmethod
        def forward(ctx, scores, hidden):
            lowest = xp.finfo(scores.dtype).min
            weights = scores.masked_fill(hidden, lowest).softmax(-1).masked_fill(hidden, 0)
            ctx.save_for_backward(weights)
            return weights

        @staticmethod
        def backward(ctx, grad):
            (weights,) = ctx.saved_tensors
            return weights * (grad - (grad * weights).sum(-1, keepdim=True)), None

    class Dropout(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            dropped, ctx.scale = xp.rand_like(x) < rate, 1 / (1 - rate)
            ctx.save_for_backward(dropped)
            return x.masked_fill(dropped, 0) * ctx.scale

        @staticmethod
        def backward(ctx, grad):
            return grad.masked_fill(ctx.saved_tensors[0], 0) * ctx.scale

    def heads(x):
        return x.unflatten(-1, (HEADS, -1)).transpose(-2, -3)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

        def forward(self, x, hidden, positions, buckets):
            q, k, v = heads(self.q(x)), heads(self.k(x)), heads(self.v(x))
            to_position = (q @ heads(self.k(positions)).mT).gather(-1, buckets)
            from_position = (k @ heads(self.q(positions)).mT).gather(-1, buckets).mT
            scores = (q @ k.mT + to_position + from_position) * (3 * q.shape[-1]) ** -0.5
            mixed = Dropout.apply(MaskedSoftmax.apply(scores, hidden)) @ v
            x = self.norm1(x + Dropout.apply(self.out(mixed.transpose(1, 2).flatten(2))))
            return self.norm2(x + Dropout.apply(self.down(nn.functional.gelu(self.up(x)))))

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.positions = (nn.Embedding(n, width) for n in (VOCABULARY, 2 * SPAN))
            self.layers = nn.ModuleList([Layer() for _ in range(LAYERS)])
            self.head = nn.Linear(width, VOCABULARY)

        def forward(self, ids):
            batch, length = ids.shape
            places = xp.arange(length)
            buckets = (places[:, None] - places + SPAN).clamp(0, 2 * SPAN - 1)
            buckets = buckets.expand(batch, HEADS, length, length)
            x, hidden = self.words(ids), (ids == 0)[:, None, None]
            for layer in self.layers:
                x = layer(x, hidden, self.positions.weight, buckets)
            return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())

    model, rng = Encoder(), np.random.default_rng(0)
    with xp.no_grad():
        for parameter in model.parameters():
            parameter.copy_(xp.tensor(rng.normal(parameter.ndim == 1, 0.05, parameter.shape)))
    return model


def make_step(xp, traced, batch, length, width, rate=DROPOUT):
    model = make_model(xp, width, rate)
    optimizer = xp.optim.SGD(model.parameters(), lr=1e-3)
    loss_of = model if traced is None else xp.compile(model, fullgraph=traced)
    ids = xp.tensor(np.random.default_rng(1).integers(0, VOCABULARY, (batch, length)))

    def step():
        tcompile.config.capture_autograd_function = bool(traced)
        optimizer.zero_grad()
        loss = loss_of(ids)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def main(batch=8, length=64, width=128):
    contestants = {
        "PyTorch, eager": (torch, None),
        "tcompile, tracing off": (tcompile, False),
        "tcompile, tracing on": (tcompile, True),
    }
    # The libraries draw different masks, so they are compared without dropout.
    checks = [make_step(*who, batch, length, width, rate=0.0) for who in contestants.values()]
    losses = [[step().item() for _ in range(2)] for step in checks]
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, rtol=1e-3)
    best = race({name: make_step(*who, batch, length, width) for name, who in contestants.items()})
    for name, seconds in best.items():
        print(f"{name:24}{seconds * 1e3:8.2f} ms{best['tcompile, tracing off'] / seconds:7.2f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
