"""Which tier served a call, and quick ways to compile and compare."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

from support import assert_same

import tcompile
from tcompile.capture.compile import Compiled

# Capture is the same on every back end, and this one builds nothing.
quick = partial(tcompile.compile, backend="numpy")


@contextmanager
def python_runs():
    """A list that gets an item each time a compiled function's Python runs."""
    runs, run = [], Compiled._run

    def counting(self, *args, **kwargs):
        runs.append(self.name)
        return run(self, *args, **kwargs)

    with mock.patch.object(Compiled, "_run", counting):
        yield runs


def assert_guarded(function, *args, **kwargs):
    """It is one graph, its Python is skipped once it has settled, and its result is eager's."""
    compiled = quick(function, fullgraph=True)
    results = [compiled(*args, **kwargs) for _ in range(2)]
    with python_runs() as runs:
        results.append(compiled(*args, **kwargs))
    assert not runs
    for result in results:
        assert_same(result, function(*args, **kwargs))
    return compiled


def gradients(function, *args):
    """The results, and the gradients of their sum of sines."""
    result = function(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    loss = sum(y.sin().sum() for y in outputs if y.requires_grad)
    trained = [x for x in args if getattr(x, "requires_grad", False)]
    return result, tcompile.autograd.grad(loss, trained, allow_unused=True)
