"""Nested transforms on the CPU, beside JAX and compiled `torch.func`.

    python -m benchmarks.transforms [--only NAME] [--peers jax,torch] [--all-cores]

`clipped` sums a small transformer's per-sample gradients, each clipped to norm 1. `laplacian` is the
trace of a network's Hessian at each point. By default the process keeps to one core and counts CPU
time, which a busy machine disturbs least. Every library's result is checked against ours.
"""

import argparse
import itertools
import os
import platform
import time

import numpy as np

SAMPLES, LENGTH, WIDTH, HEADS, LAYERS, WORDS = 32, 64, 128, 4, 2, 512
POINTS, FIELD = 2048, (8, 128, 128, 128, 1)


def clipped_inputs(rng):
    shapes = {"words": (WORDS, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, WORDS)}
    for n in range(LAYERS):
        shapes |= {f"qkv{n}": (WIDTH, 3 * WIDTH), f"out{n}": (WIDTH, WIDTH)}
        shapes |= {f"up{n}": (WIDTH, 4 * WIDTH), f"down{n}": (4 * WIDTH, WIDTH)}
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    weights |= {f"gain{n}": np.ones(WIDTH) for n in range(2 * LAYERS)}
    weights = {name: x.astype(np.float32) for name, x in weights.items()}
    return weights, *rng.integers(WORDS, size=(2, SAMPLES, LENGTH))


def clipped(xp):
    F = xp.nn.functional

    def loss(w, tokens, targets):
        x = F.embedding(tokens, w["words"]) + w["places"]
        for n in range(LAYERS):
            qkv = F.layer_norm(x, (WIDTH,), w[f"gain{2 * n}"]) @ w[f"qkv{n}"]
            q, k, v = qkv.view(LENGTH, 3, HEADS, -1).permute(1, 2, 0, 3)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + mixed.transpose(0, 1).flatten(1) @ w[f"out{n}"]
            hidden = F.layer_norm(x, (WIDTH,), w[f"gain{2 * n + 1}"]) @ w[f"up{n}"]
            x = x + F.gelu(hidden, approximate="tanh") @ w[f"down{n}"]
        return F.cross_entropy(x @ w["head"], targets)

    def step(w, tokens, targets):
        grads = xp.vmap(xp.func.grad(loss), (None, 0, 0))(w, tokens, targets)
        norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
        scales = (1 / norms).clamp(max=1)
        return [xp.tensordot(scales, grads[name], 1) for name in sorted(grads)]

    return step


def clipped_in_jax(jax):
    jnp = jax.numpy

    def norm(x, gain):
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain

    def loss(w, tokens, targets):
        x = w["words"][tokens] + w["places"]
        for n in range(LAYERS):
            qkv = norm(x, w[f"gain{2 * n}"]) @ w[f"qkv{n}"]
            q, k, v = qkv.reshape(LENGTH, 3, HEADS, -1).transpose(1, 2, 0, 3)
            scores = jnp.where(
                jnp.tri(LENGTH, dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf
            )
            mixed = jax.nn.softmax(scores) @ v
            x = x + mixed.swapaxes(0, 1).reshape(LENGTH, -1) @ w[f"out{n}"]
            x = x + jax.nn.gelu(norm(x, w[f"gain{2 * n + 1}"]) @ w[f"up{n}"]) @ w[f"down{n}"]
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ w["head"]), targets[:, None], 1).mean()

    def step(w, tokens, targets):
        grads = jax.vmap(jax.grad(loss), (None, 0, 0))(w, tokens, targets)
        norms = jnp.sqrt(sum((g.reshape(SAMPLES, -1) ** 2).sum(1) for g in grads.values()))
        scales = jnp.minimum(1 / norms, 1)
        return [jnp.tensordot(scales, grads[name], 1) for name in sorted(grads)]

    return step


def laplacian_inputs(rng):
    weights = {}
    for n, shape in enumerate(itertools.pairwise(FIELD)):
        weights[f"weight{n}"] = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        weights[f"bias{n}"] = rng.normal(0, 0.1, shape[1]).astype(np.float32)
    return weights, rng.uniform(-1, 1, (POINTS, FIELD[0])).astype(np.float32)


def _laplacian(tanh, vmap, hessian):
    def field(x, w):
        for n in range(len(FIELD) - 1):
            x = (tanh(x) if n else x) @ w[f"weight{n}"] + w[f"bias{n}"]
        return x[0]

    return lambda w, points: [vmap(lambda x: hessian(field)(x, w).diagonal().sum())(points)]


def laplacian(xp):
    return _laplacian(xp.tanh, xp.vmap, xp.func.hessian)


def laplacian_in_jax(jax):
    return _laplacian(jax.numpy.tanh, jax.vmap, jax.hessian)


WORKLOADS = {
    "clipped": (clipped_inputs, clipped, clipped_in_jax),
    "laplacian": (laplacian_inputs, laplacian, laplacian_in_jax),
}


def contestant(library, name):
    """A function that runs the compiled workload, and gives arrays or tensors."""
    make_inputs, make_step, make_jax_step = WORKLOADS[name]
    weights, *data = make_inputs(np.random.default_rng(0))
    xp = __import__(library)
    if library == "jax":
        step, given = xp.jit(make_jax_step(xp)), xp.device_put((weights, *data))
        return lambda: xp.block_until_ready(step(*given))
    step = xp.compile(make_step(xp), fullgraph=True)
    given = {key: xp.tensor(x) for key, x in weights.items()}, *map(xp.tensor, data)
    return lambda: step(*given)


def least_times(steps, clock, rounds):
    best = dict.fromkeys(steps, float("inf"))
    for library in [*steps] * rounds:
        start = clock()
        steps[library]()
        best[library] = min(best[library], clock() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--peers", default="jax,torch")
    parser.add_argument("--all-cores", action="store_true", help="and count time on the clock")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if not options.all_cores:  # before any library counts its cores
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    clock = time.perf_counter if options.all_cores else time.process_time
    print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores")
    for name in [options.only] if options.only else WORKLOADS:
        steps = {"tcompile": contestant("tcompile", name)}
        ours = steps["tcompile"]()
        for peer in filter(None, options.peers.split(",")):
            steps[peer] = contestant(peer, name)
            for a, b in zip(map(np.asarray, steps[peer]()), map(np.asarray, ours)):
                np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
        best = least_times(steps, clock, options.rounds)
        for library, seconds in best.items():
            print(f"{name:12}{library:10}{seconds * 1e3:9.2f} ms{seconds / best['tcompile']:7.2f}x")


if __name__ == "__main__":
    main()
