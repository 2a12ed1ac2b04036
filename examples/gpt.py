"""A GPT to try the command line on, as in:

tcompile inspect 'examples/gpt.py:GPT().bfloat16()' -i 'i64[8,1024]' 'i64[8,1024]' --html gpt.html
"""

import tcompile as torch
import tcompile.nn.functional as F
from tcompile import nn


def add_rms_norm(x, residual, weight):
    h = (x + residual).float()
    scale = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (h * scale).to(x.dtype) * weight


class Block(nn.Module):
    def __init__(self, width=768, heads=12):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        qkv = self.qkv(self.norm1(x))
        q, k, v = qkv.view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        hidden = F.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + self.down(hidden)


class GPT(nn.Module):
    def __init__(self, layers=12, width=768, heads=12, vocabulary=50304, context=1024):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.places.weight[: ids.size(1)]
        x = self.norm(self.blocks(x))
        logits = x @ self.tokens.weight.T
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
