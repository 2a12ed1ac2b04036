"""Running one scenario twice in PyTorch: eagerly, and with its function compiled by us."""

import torch
from support import assert_same, counted, normal

from tcompile.torch_backend import backend


def compiled(function, target="numpy", **options):
    """Most tests are of the bridge, and need no C compiler's time."""
    return torch.compile(function, backend=backend, options={"backend": target}, **options)


def leaf(*shape, seed=0):
    return normal(torch, *shape, seed=seed, grad=True)


def check(function, scenario, target="numpy", tolerance=None, fallbacks=0, breaks=0, **options):
    """`scenario(function)` must return the same both ways. Gives the counters' rise."""
    expected = scenario(function)
    with counted() as rise:
        got = scenario(compiled(function, target, **options))
    assert_same(got, expected, tolerance, floor=1e-2)
    assert (rise["fallbacks"], rise["graph_breaks"]) == (fallbacks, breaks), rise
    assert rise[target] > 0, rise
    return rise


def trained(*shapes):
    """The scenario of one step on leaves of these shapes: the results, and the gradients."""

    def scenario(function):
        leaves = [leaf(*shape, seed=seed) for seed, shape in enumerate(shapes)]
        results = function(*leaves)
        outputs = results if isinstance(results, tuple) else (results,)
        weighted = [y * normal(torch, *y.shape, seed=9) for y in outputs if y.requires_grad]
        sum(y.sum() for y in weighted).backward()
        return results, [y.requires_grad for y in outputs], [x.grad for x in leaves]

    return scenario
