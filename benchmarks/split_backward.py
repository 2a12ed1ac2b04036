"""The two parts of a split backward, beside a whole one and beside two calls of `grad`.

    python -m benchmarks.split_backward [WORD...]

It takes the rows whose names have all the words, such as `compiled gpt`. Times are one thread's CPU
time: the backwards take turns, and each figure is the median of its ratios to the whole one.
"""

import statistics
import sys
import time

import numpy as np
import torch

import tcompile
from tcompile.autograd import split_backward
from tcompile.torch_backend import backend

ROUNDS = 15
BATCH, LENGTH, WIDTH, HEADS, VOCABULARY = 4, 128, 256, 4, 8192


def attend(F, x, qkv, out):
    q, k, v = F.linear(x, qkv).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.linear(mixed.transpose(1, 2).flatten(2), out)


def gpt(xp, x, gain1, qkv, out, gain2, up, bias, down):
    F = xp.nn.functional
    x = x + attend(F, F.layer_norm(x, (WIDTH,), gain1), qkv, out)
    hidden = F.linear(F.layer_norm(x, (WIDTH,), gain2), up, bias)
    return x + F.linear(F.gelu(hidden, approximate="tanh"), down)


def llama(xp, x, gain1, qkv, out, gain2, gate, up, down):
    F = xp.nn.functional
    x = x + attend(F, F.rms_norm(x, (WIDTH,), gain1), qkv, out)
    h = F.rms_norm(x, (WIDTH,), gain2)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def last(xp, x, gain, table, *block):
    F, x = xp.nn.functional, gpt(xp, x, *block)
    logits = F.linear(F.layer_norm(x, (WIDTH,), gain), table).flatten(0, 1)
    return F.cross_entropy(logits, xp.arange(len(logits)))


def resnet(xp, x, first, gain, second):
    F = xp.nn.functional
    hidden = F.group_norm(F.conv2d(x, first, padding=1), 8, gain).relu()
    return (x + F.conv2d(hidden, second, padding=1)).relu()


TOKENS, GAIN = (BATCH, LENGTH, WIDTH), (WIDTH,)
ATTENTION = GAIN, (3 * WIDTH, WIDTH), (WIDTH, WIDTH), GAIN
GPT = *ATTENTION, (4 * WIDTH, WIDTH), (4 * WIDTH,), (WIDTH, 4 * WIDTH)
# A layer, how many of them a stage has, and the shapes of the input and of a layer's weights.
STAGES = [
    (gpt, 2, TOKENS, GPT),
    (llama, 2, TOKENS, [*ATTENTION, (704, WIDTH), (704, WIDTH), (WIDTH, 704)]),
    (last, 1, TOKENS, [GAIN, (VOCABULARY, WIDTH), *GPT]),
    (resnet, 2, (8, 64, 16, 16), [(64, 64, 3, 3), (64,), (64, 64, 3, 3)]),
]
WAYS = {
    "compiled": (tcompile, tcompile.compile),
    "eager": (tcompile, lambda function: function),
    "torch.compile": (torch, lambda function: torch.compile(function, backend=backend)),
}


def measure(xp, wrap, layer, depth, input_shape, shapes):
    """The whole backward's seconds, and as shares of that: the two parts, the first, two `grad`s."""
    rng = np.random.default_rng(0)

    def random(shape, scale=1.0):
        return xp.tensor(rng.normal(0, scale, shape), dtype=xp.float32)

    x = random(input_shape).requires_grad_()
    layers = [[random(shape, 0.05).requires_grad_() for shape in shapes] for _ in range(depth)]
    weights = [weight for own in layers for weight in own]

    @wrap
    def stage(x):
        for own in layers:
            x = layer(xp, x, *own)
        return x

    def whole(y):
        yield xp.autograd.grad(y, [x, *weights], seed)

    def split(y):
        first, finish = split_backward(y, seed, x, weights)
        yield first
        yield finish()

    def twice(y):
        yield xp.autograd.grad(y, x, seed, retain_graph=True)
        yield xp.autograd.grad(y, weights, seed)

    def run(backward):
        """Its gradients, and the time at which each part had ended."""
        y, grads, ends = stage(x), [], []
        start = time.process_time()
        for part in backward(y):
            ends.append(time.process_time() - start)
            grads += part
        return grads, ends

    seed = random(tuple(stage(x).shape))
    for backward in (split, twice):
        for got, expected in zip(run(backward)[0], run(whole)[0], strict=True):
            assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()
    rounds = []
    for _ in range(ROUNDS):
        (first, both), (total,), (_, two) = (run(each)[1] for each in (split, whole, twice))
        rounds.append((total, both / total, first / total, two / total))
    return map(statistics.median, zip(*rounds))


def main(*words):
    tcompile.set_num_threads(1)
    torch.set_num_threads(1)
    print(f"{'':22}{'whole':>10}{'both parts':>12}{'the first':>12}{'two grads':>12}")
    for way, (xp, wrap) in WAYS.items():
        for stage in STAGES:
            name = f"{way} {stage[0].__name__}"
            if set(words) <= set(name.split()):
                torch.compiler.reset()
                seconds, *shares = measure(xp, wrap, *stage)
                figures = "".join(f"{share:11.2f}x" for share in shares)
                print(f"{name:22}{seconds * 1e3:7.1f} ms{figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
