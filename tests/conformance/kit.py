"""Small tools shared by the cases. `xp` is always the module under test."""

import importlib
import weakref

import numpy as np

INF, NAN = float("inf"), float("nan")


def const(xp, data, dtype=None):
    return xp.tensor(data, dtype=dtype)


def leaf(xp, data=(0.5, -1.0, 2.0), dtype=None):
    return xp.tensor(data, dtype=dtype, requires_grad=True)


def grid(xp, *shape, phase=0, grad=True):
    """A float32 leaf of fixed, irregular values in [-1, 1]; `phase` picks other values."""
    values = np.round(np.sin(np.arange(int(np.prod(shape))) * 1.7 + phase + 0.4), 3)
    return xp.tensor(values.tolist(), dtype=xp.float32).reshape(shape).clone().requires_grad_(grad)


def edge(xp, tensor):
    return xp.autograd.graph.get_gradient_edge(tensor)


def checkpointing(xp):
    return importlib.import_module(f"{xp.__name__}.utils.checkpoint")


def snap(tensor):
    """The value now, for something (such as a .grad) that will change later."""
    return None if tensor is None else tensor.detach().clone()


def attempt(fn, *args, **kwargs):
    """fn's result, or the name of the nearest built-in class of what it raised."""
    try:
        return fn(*args, **kwargs)
    except (NameError, AttributeError, ImportError):
        raise  # a missing name is never the behaviour under test
    except Exception as error:
        return "raises " + next(
            c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins"
        )


def function(xp, forward, backward):
    """The `apply` of a new autograd.Function with these two static methods."""
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (xp.autograd.Function,), members).apply


def tap(xp, log, name, x):
    """A copy of x whose backward appends `name` to `log`."""

    def backward(ctx, g):
        log.append(name)
        return g

    return function(xp, lambda ctx, t: t.clone(), backward)(x)


def blocked(xp, x):
    """A copy of x whose backward returns None."""
    return function(xp, lambda ctx, t: t.clone(), lambda ctx, g: None)(x)


def tracked(xp, values):
    """A tensor over a numpy array, and a function that tells whether that memory is still held."""
    array = np.array(values, dtype=np.float32)
    ref = weakref.ref(array)
    return xp.from_numpy(array), lambda: ref() is not None


def tracked_double(xp, x):
    """2 * x as a non-leaf whose node saves nothing, and a function that tells whether its memory is still held."""
    probes = []

    def forward(ctx, t):
        out, alive = tracked(xp, (t * 2).tolist())
        probes.append(alive)
        return out

    out = function(xp, forward, lambda ctx, g: g * 2)(x)
    return out, probes[0]


def vjp(xp, fn, *args):
    """Call fn and pull 1, 2, 3, ... back from its differentiable outputs to its differentiable arguments."""
    out = fn(*args)

    def differentiable(items):
        return [t for t in items if isinstance(t, xp.Tensor) and t.requires_grad]

    roots, inputs = (
        differentiable(out if isinstance(out, (tuple, list)) else [out]),
        differentiable(args),
    )
    if not roots or not inputs:
        return {"out": out}
    cotangents = [
        xp.tensor([1.0 + i % 7 for i in range(r.numel())], dtype=r.dtype).reshape(r.shape)
        for r in roots
    ]
    return {"out": out, "grads": xp.autograd.grad(roots, inputs, cotangents, allow_unused=True)}


def both(xp, fn, *args):
    """vjp of fn, eagerly and compiled as one graph."""
    return {"eager": vjp(xp, fn, *args), "compiled": vjp(xp, xp.compile(fn, fullgraph=True), *args)}


def both_attempts(xp, fn, *calls):
    """The result or error of fn on each tuple of arguments, eagerly and compiled."""

    def finished(function, arguments):
        result = function(*arguments)
        if arguments[0].is_cuda:  # a GPU's errors are raised when the host waits
            xp.cuda.synchronize()
        return result

    compiled = xp.compile(fn)
    return {
        "eager": [attempt(finished, fn, c) for c in calls],
        "compiled": [attempt(finished, compiled, c) for c in calls],
    }
