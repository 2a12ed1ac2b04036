"""Greedy decoding with rotary grouped-query attention, from a fixed cache and a growing one."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Decoder(nn.Module):
    def __init__(self, words=13, length=9):
        super().__init__()
        self.embed, self.norm = nn.Embedding(words, 16), nn.RMSNorm(16, eps=1e-6)
        self.qkv, self.head = nn.Linear(16, 32, bias=False), nn.Linear(16, words)
        angles = torch.outer(torch.arange(length), 100 ** -(torch.arange(0, 4, 2) / 4))
        self.register_buffer("angles", angles.repeat(1, 2), persistent=False)
        self.register_buffer("cache", torch.zeros(2, 2, 2, length, 4), persistent=False)
        self.register_buffer("visible", torch.ones(length, length).tril().bool(), persistent=False)

    def rotate(self, x, positions):
        first, second = x.chunk(2, dim=-1)
        angles = self.angles[positions]
        return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()

    def forward(self, tokens, positions, past=None):
        x = self.embed(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        q, new = self.rotate(q, positions), torch.stack([self.rotate(k, positions), v])
        if past is None:
            self.cache[:, :, :, positions] = new
            keys, values = self.cache
        else:
            keys, values = past = torch.cat([past, new], dim=-2)
        mask = self.visible[positions, : keys.size(2)]
        mixed = F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        return self.head(x + mixed.transpose(1, 2).flatten(2))[:, -1], past


@torch.no_grad()
def generate(model, tokens, past):
    fed, positions = tokens, torch.arange(tokens.size(1))
    for _ in range(5):
        logits, past = model(fed, positions, past)
        logits = logits.scatter(1, tokens, logits.gather(1, tokens) - 2.0)  # against repeats
        fed, positions = logits.argmax(-1, keepdim=True), positions[-1:] + 1
        tokens = torch.cat([tokens, fed], dim=1)
    return tokens, logits


def main(data):
    model, prompt = (
        torch.compile(data.initialise(Decoder()).eval(), fullgraph=True),
        data.randint(13, 2, 3),
    )
    return generate(model, prompt, None), generate(model, prompt, torch.empty(2, 2, 2, 0, 4))
