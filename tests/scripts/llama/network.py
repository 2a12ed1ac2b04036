"""A small Llama as people write one: complex rotary embeddings, einops and profiler ranges."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange, repeat
from einops.layers.torch import EinMix, Rearrange, Reduce
from torch import nn
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, TOKENS = 32, 4, 19


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.merge = Rearrange("b h n d -> b n (h d)")
        self.mix = EinMix("b n d -> b n e", weight_shape="d e", bias_shape="e", d=WIDTH, e=WIDTH)

    @record_function("block")
    def forward(self, x, turns):
        y = self.norm(x)
        q = rearrange(self.query(y), "b n (h d) -> b h n d", h=HEADS)
        k, v = repeat(self.key_value(y), "b n (kv g d) -> kv b (g r) n d", kv=2, g=2, r=HEADS // 2)
        scores = einsum(rotated(q, turns), rotated(k, turns), "b h i d, b h j d -> b h i j")
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return x + F.silu(self.mix(self.merge(scores.masked_fill(later, -1e9).softmax(-1) @ v)))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(TOKENS, WIDTH), Block()
        self.head = nn.Sequential(nn.Linear(WIDTH, 2 * TOKENS), Reduce("b n (v 2) -> b v n", "max"))
        angles = torch.outer(torch.arange(16.0), 100 ** -(torch.arange(4) / 4))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens):
        x, turns = self.embedding(tokens[:, :-1]), self.turns[: tokens.shape[1] - 1]
        x = checkpoint(self.block, x, turns, use_reentrant=False)
        with torch.autograd.profiler.record_function("loss"):
            return F.cross_entropy(self.head(x), tokens[:, 1:])
