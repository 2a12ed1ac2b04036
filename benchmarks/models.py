"""GPT-2, a Llama, BERT and ResNet-50 as people train them, written once for `torch` and `tcompile`.

Each takes a batch and gives the loss. Attention is the fused operator, and nothing is random, so
both libraries must give the same losses.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np


class Shape(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    layers: int
    vocabulary: int


def _attention(xp: ModuleType, q: Any, k: Any, v: Any, **options: Any) -> Any:
    """From `[batch, length, heads, size]` to `[batch, length, width]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = xp.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    return mixed.transpose(1, 2).flatten(2)


def _tokens(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(shape.vocabulary, size=(shape.batch, shape.length))


def gpt2(xp: ModuleType, rng: np.random.Generator, *sizes: int) -> tuple:
    nn, F, shape = xp.nn, xp.nn.functional, Shape(*sizes)
    width = shape.width

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x):
            qkv = self.qkv(self.first(x)).unflatten(2, (3, shape.heads, -1)).unbind(2)
            x = x + self.out(_attention(xp, *qkv, is_causal=True))
            return x + self.down(F.gelu(self.up(self.second(x)), approximate="tanh"))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(shape.vocabulary, width)
            self.places = nn.Embedding(shape.length, width)
            self.layers = nn.Sequential(*[Layer() for _ in range(shape.layers)])
            self.norm = nn.LayerNorm(width)

        def forward(self, tokens, labels):
            x = self.norm(self.layers(self.words(tokens) + self.places.weight))
            return F.cross_entropy(F.linear(x, self.words.weight).flatten(0, 1), labels.flatten())

    return Model(), (_tokens(shape, rng), _tokens(shape, rng))


def llama(xp: ModuleType, rng: np.random.Generator, *sizes: int) -> tuple:
    nn, F, shape = xp.nn, xp.nn.functional, Shape(*sizes)
    width, size, hidden = shape.width, shape.width // shape.heads, shape.width * 11 // 4

    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False)

    def rotated(x, cos, sin):
        first, second = x.chunk(2, -1)
        return (x * cos + xp.cat([-second, first], -1) * sin).to(x.dtype)

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
            self.q, self.out = linear(width, width), linear(width, width)
            self.k, self.v = linear(width, width // 2), linear(width, width // 2)
            self.gate, self.up = linear(width, hidden), linear(width, hidden)
            self.down = linear(hidden, width)

        def forward(self, x, cos, sin):
            h = self.first(x)
            q, k, v = (each(h).unflatten(2, (-1, size)) for each in (self.q, self.k, self.v))
            q, k = rotated(q, cos, sin), rotated(k, cos, sin)
            x = x + self.out(_attention(xp, q, k, v, is_causal=True, enable_gqa=True))
            h = self.second(x)
            return x + self.down(F.silu(self.gate(h)) * self.up(h))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(shape.vocabulary, width)
            self.layers = nn.ModuleList([Layer() for _ in range(shape.layers)])
            self.norm, self.head = nn.RMSNorm(width, 1e-6), linear(width, shape.vocabulary)

        def forward(self, tokens, labels, angles):
            x, cos, sin = self.words(tokens), angles.cos(), angles.sin()
            for layer in self.layers:
                x = layer(x, cos, sin)
            return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), labels.flatten())

    angles = np.outer(np.arange(shape.length), 10000.0 ** (-np.arange(0, size, 2) / size))
    angles = np.tile(angles, 2)[:, None].astype(np.float32)
    return Model(), (_tokens(shape, rng), _tokens(shape, rng), angles)


def bert(xp: ModuleType, rng: np.random.Generator, *sizes: int) -> tuple:
    """With a padding mask, and a loss on every seventh token."""
    nn, F, shape = xp.nn, xp.nn.functional, Shape(*sizes)
    width = shape.width

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
            self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

        def forward(self, x, mask):
            qkv = [each(x).unflatten(2, (shape.heads, -1)) for each in (self.q, self.k, self.v)]
            x = self.first(x + self.out(_attention(xp, *qkv, attn_mask=mask)))
            return self.second(x + self.down(F.gelu(self.up(x))))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(shape.vocabulary, width)
            self.places, self.norm = nn.Embedding(shape.length, width), nn.LayerNorm(width)
            self.layers = nn.ModuleList([Layer() for _ in range(shape.layers)])
            self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
            self.bias = nn.Parameter(xp.zeros(shape.vocabulary))

        def forward(self, tokens, labels, is_token):
            x = self.norm(self.words(tokens) + self.places.weight)
            for layer in self.layers:
                x = layer(x, is_token[:, None, None])
            logits = F.linear(self.head(x), self.words.weight, self.bias)
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    lengths = rng.integers(shape.length // 2, shape.length + 1, size=(shape.batch, 1))
    is_token = np.arange(shape.length) < lengths
    is_asked = is_token & (np.arange(shape.length) % 7 == 0)
    return Model(), (_tokens(shape, rng), np.where(is_asked, _tokens(shape, rng), -100), is_token)


def resnet50(xp: ModuleType, rng: np.random.Generator, *sizes: int) -> tuple:
    nn, (batch, side, base, *depths) = xp.nn, sizes

    def unit(inputs, outputs, size, stride=1):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs)]

    class Bottleneck(nn.Module):
        def __init__(self, inputs, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                *(*unit(inputs, width, 1), nn.ReLU(), *unit(width, width, 3, stride), nn.ReLU()),
                *unit(width, 4 * width, 1),
            )
            changes = stride != 1 or inputs != 4 * width
            self.shortcut = nn.Sequential(*unit(inputs, 4 * width, 1, stride) if changes else ())

        def forward(self, x):
            return (self.body(x) + self.shortcut(x)).relu()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers, inputs = [*unit(3, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], base
            for stage, depth in enumerate(depths):
                for block in range(depth):
                    layers.append(
                        Bottleneck(inputs, base << stage, 2 if stage and not block else 1)
                    )
                    inputs = 4 * base << stage
            self.layers, self.head = nn.Sequential(*layers), nn.Linear(inputs, 1000)

        def forward(self, images, labels):
            features = self.layers(images).mean((2, 3))
            return nn.functional.cross_entropy(self.head(features), labels)

    images = rng.standard_normal((batch, side, side, 3), np.float32).transpose(0, 3, 1, 2)
    return Model().to(memory_format=xp.channels_last), (images, rng.integers(1000, size=batch))


# Each model's sizes: "gpu" are the real ones, and "tiny" show only that it works.
MODELS: dict[str, tuple[Callable[..., tuple], dict[str, tuple[int, ...]]]] = {
    "gpt2": (gpt2, {"gpu": (8, 1024, 768, 12, 12, 50257), "tiny": (2, 8, 32, 2, 1, 37)}),
    "llama": (llama, {"gpu": (4, 2048, 1024, 16, 8, 32000), "tiny": (2, 8, 32, 4, 1, 40)}),
    "bert": (bert, {"gpu": (16, 512, 768, 12, 12, 30522), "tiny": (2, 8, 32, 2, 1, 38)}),
    "resnet50": (resnet50, {"gpu": (128, 224, 64, 3, 4, 6, 3), "tiny": (4, 16, 4, 1, 1)}),
}


def make(xp: ModuleType, name: str, size: str, device: str) -> tuple[Any, list[Any]]:
    """The model and its batch, with the same values in either library."""
    (build, sizes), rng = MODELS[name], np.random.default_rng(0)
    model, batch = build(xp, rng, *sizes[size])
    with xp.no_grad():
        for key, parameter in model.named_parameters():
            if parameter.ndim > 1:
                values = rng.standard_normal(tuple(parameter.shape), np.float32)
                parameter.copy_(xp.from_numpy(values * np.float32(0.02)))
            else:
                parameter.fill_(float(key.endswith("weight")))
    return model.to(device), [xp.from_numpy(array).to(device) for array in batch]
