"""Memory as it is really allocated, and as a report has it."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import tcompile as tc
from tcompile.autograd.graph import saved_tensors_hooks
from tcompile.runtime.memory import Block


@contextmanager
def allocated():
    """Counts the blocks that are made inside: the bytes `live` now, and their `peak`."""
    usage, sizes = SimpleNamespace(live=0, peak=0), {}
    make, drop = Block.__init__, Block.__del__

    def counted_make(block, nbytes):
        make(block, nbytes)
        sizes[id(block)] = nbytes
        usage.live += nbytes
        usage.peak = max(usage.peak, usage.live)

    def counted_drop(block):
        usage.live -= sizes.pop(id(block), 0)
        drop(block)

    with mock.patch.multiple(Block, __init__=counted_make, __del__=counted_drop):
        yield usage


def step(function, *args):
    """The loss and its gradients."""
    loss = function(*args)
    return loss.detach(), tc.autograd.grad(loss, [x for x in args if x.requires_grad])


def peak_of(function, *args):
    with allocated() as usage:
        function(*args)
    return usage.peak


def saved_bytes(function, *args):
    """What passes through the hooks, but for the arguments."""
    saved = []
    with saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*args)
    given = {x.data_ptr() for x in args}
    return sum(x.numel() * x.element_size() for x in saved if x.data_ptr() not in given)


def report(function, *args, target="cpu", **options):
    (graph,) = tc.explain(function, *args, target=target, **options).to_dict()["graphs"]
    return graph
