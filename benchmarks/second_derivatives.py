"""A physics-informed training step, whose loss holds second derivatives, beside eager PyTorch.

    python -m benchmarks.second_derivatives [POINTS]

The network solves Burgers' equation. A step is the residual, backward and Adam. It is timed with
only the network compiled, so that each derivative is taken of a compiled node, and with the whole
step as one graph.
"""

import itertools
import sys

import numpy as np
import torch

import tcompile

from .timing import race

WIDTHS = (2, 64, 64, 64, 64, 1)


def make_step(xp, points, compile_network=False, compile_step=False):
    rng, layers = np.random.default_rng(0), []
    for fan_in, fan_out in itertools.pairwise(WIDTHS):
        layer = xp.nn.Linear(fan_in, fan_out)
        with xp.no_grad():
            layer.weight.copy_(xp.tensor(rng.normal(0, fan_in**-0.5, (fan_out, fan_in))))
            layer.bias.zero_()
        layers += [layer, xp.nn.Tanh()]
    network = xp.nn.Sequential(*layers[:-1])
    optimizer = xp.optim.Adam(network.parameters(), lr=1e-4)
    x, t = (xp.tensor(rng.uniform(-1, 1, (points, 1)), dtype=xp.float32) for _ in range(2))
    x.requires_grad_(), t.requires_grad_()
    parameters = list(network.parameters())

    def field(x, t):
        return network(xp.cat([x, t], 1))

    solution = xp.compile(field, fullgraph=True) if compile_network else field

    def step():
        optimizer.zero_grad()
        u = solution(x, t)
        u_x, u_t = xp.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = xp.autograd.grad(u_x.sum(), x, create_graph=True)
        loss = (u_t + u * u_x - 0.01 * u_xx).pow(2).mean()
        loss.backward(inputs=parameters)
        optimizer.step()
        return loss.detach()

    return xp.compile(step, fullgraph=True) if compile_step else step


def main(points=2048):
    steps = {
        "PyTorch, eager": make_step(torch, points),
        "tcompile, the network compiled": make_step(tcompile, points, compile_network=True),
        "tcompile, the step compiled": make_step(tcompile, points, compile_step=True),
    }
    losses = [[step().item() for _ in range(3)] for step in steps.values()]
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, rtol=1e-3)
    best = race(steps)
    for name, seconds in best.items():
        print(f"{name:32}{seconds * 1e3:8.2f} ms{best['PyTorch, eager'] / seconds:7.2f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
