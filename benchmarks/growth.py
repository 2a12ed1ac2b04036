"""How a first step grows with the graph: ten times the operators may cost 12 times as much.

python -m benchmarks.growth [--gpu] [NAME ...]

Each figure is from a new process with an empty cache. Time is the CPU's, the C compiler's included.
Memory is the rise of the process's peak. With --gpu the step is planned for an H100, and not built.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile

import tcompile
import tcompile.nn.functional as F
from tcompile import nn
from tcompile.utils.checkpoint import checkpoint


def leaf(*shape):
    return tcompile.randn(*shape).mul(0.1).requires_grad_()


def gru(steps):
    model = nn.GRU(32, 32)
    return lambda x: model(x)[0].sum(), [leaf(steps, 4, 32)]


def lstm(steps):
    model = nn.LSTM(8, 8)
    return lambda x: model(x)[0].sum(), [leaf(steps, 2, 8)]


def indexed_loop(steps):
    """A recurrence as people write it, which reads and writes one row in each step."""

    def function(x, w):
        state, out = x[0] * 0, tcompile.zeros_like(x)
        for t in range(steps):
            state = (x[t] + state @ w).tanh()
            out[t] = state
        return out.square().sum()

    return function, [leaf(steps, 4, 16), leaf(16, 16)]


def stacked_loops(steps):
    """Two layers, of which the second indexes what the first has stacked."""

    def function(x, *weights):
        for w in weights:
            state = x[0]
            x = tcompile.stack([state := (row + state @ w).tanh() for row in x.unbind()])
        return x.square().sum()

    return function, [leaf(steps, 4, 16), leaf(16, 16), leaf(16, 16)]


def loss_at_each_step(steps):
    table, w, head = leaf(64, 8), leaf(8, 8), leaf(8, 64)

    def function(tokens):
        state, total = table[:4], 0
        for now, following in itertools.pairwise(tokens.unbind()):
            state = (table[now] + state @ w).tanh()
            total = total + F.cross_entropy(state @ head, following)
        return total

    return function, [tcompile.randint(64, (steps + 1, 4))]


def gated_layers(layers):
    """Llama's, whose wide matmuls could be taken for logits."""

    def function(x, *weights):
        for gate, up, down in zip(*[iter(weights)] * 3):
            h = F.rms_norm(x, (16,))
            x = x + (F.silu(h @ gate) * (h @ up)) @ down.T
        return x.sum()

    return function, [leaf(8, 16), *[leaf(16, 64) for _ in range(3 * layers)]]


def chain(operators):
    """No two of its numbers are the same."""

    def function(x):
        for number in range(operators // 4):
            x = (x * (1 + number / 9973)).tanh() + x * 0.5
        return x.sum()

    return function, [leaf(16, 16)]


def transformer(layers):
    blocks = [
        nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", batch_first=True) for _ in range(layers)
    ]
    model = nn.Sequential(*blocks)
    return lambda x: model(x).square().mean(), [leaf(2, 64, 32)]


def checkpoints(layers):
    def layer(x, w):
        return x + F.gelu(F.linear(F.layer_norm(x, (16,)), w))

    def function(x, *weights):
        for w in weights:
            x = checkpoint(layer, x, w, use_reentrant=False)
        return x.sum()

    return function, [leaf(16, 16) for _ in range(layers + 1)]


def convolutions(layers):
    parts = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(layers)]
    model = nn.Sequential(*[x for part in parts for x in part])
    return lambda x: model(x).mean(), [leaf(2, 4, 8, 8)]


def branches(count):
    """Wide, and not deep: all read one value, and are added up."""

    def function(x, *weights):
        return sum((x @ w).sigmoid().mean() for w in weights)

    return function, [leaf(16, 16) for _ in range(count + 1)]


def many_results(layers):
    def function(x, *weights):
        return [x := (x @ w).tanh() for w in weights]

    return function, [leaf(16, 16) for _ in range(layers + 1)]


def whole_step(layers):
    model = nn.Sequential(*[x for _ in range(layers) for x in (nn.Linear(16, 16), nn.Tanh())])
    optimizer = tcompile.optim.AdamW(model.parameters())

    def function(x):
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return function, [tcompile.randn(8, 16)]


# With the smaller of the two sizes.
GRAPHS = {
    gru: 30,
    lstm: 30,
    indexed_loop: 30,
    stacked_loops: 30,
    loss_at_each_step: 20,
    chain: 500,
    gated_layers: 12,
    transformer: 6,
    checkpoints: 30,
    convolutions: 10,
    branches: 50,
    many_results: 50,
    whole_step: 20,
}


def first_step(function, args, for_gpu: bool = False) -> None:
    if for_gpu:
        tcompile.explain(function, *args)
        return
    result = tcompile.compile(function)(*args)
    if result is not None:
        (sum(x.sum() for x in result) if isinstance(result, list) else result).backward()


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(name: str, size: int, for_gpu: bool) -> dict:
    tcompile.set_num_threads(1)
    first_step(lambda x: (x @ x).sum(), [leaf(16, 16)], for_gpu)  # what is built only once
    function, args = globals()[name](size)
    built, start = tcompile.stats()["kernels_built"], cpu_seconds()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    first_step(function, args, for_gpu)
    return {
        "seconds": cpu_seconds() - start,
        "megabytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024,
        "kernels": tcompile.stats()["kernels_built"] - built,
    }


def in_new_process(name: str, size: int, for_gpu: bool) -> dict:
    code = f"import json, benchmarks.growth as g; print(json.dumps(g.measure{name, size, for_gpu}))"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TCOMPILE_CACHE_DIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[graph.__name__ for graph in GRAPHS])
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    print(f"{'':18}{'size':>14}{'seconds':>24}{'MB':>22}{'kernels':>12}")
    for name in options.names:
        size = GRAPHS[globals()[name]]
        small, large = (in_new_process(name, n, options.gpu) for n in (size, 10 * size))
        row = f"{name:18}{size:7}{10 * size:7}"
        for key, digits in (("seconds", 2), ("megabytes", 0)):
            growth = large[key] / max(small[key], 0.01)
            row += f"{small[key]:9.{digits}f}{large[key]:7.{digits}f}{growth:6.1f}x"
        print(f"{row}{small['kernels']:7}{large['kernels']:5}", flush=True)


if __name__ == "__main__":
    main()
