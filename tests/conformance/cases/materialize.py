"""Missing gradients: when they become zeros and when they stay None."""

from kit import attempt, blocked, function, grid, leaf, snap, tap


def fork(xp, seen, materialize):
    """A Function x -> (2x, 3 * sum(x)) that records the gradients it is given."""

    def forward(ctx, x):
        if materialize is not None:
            ctx.set_materialize_grads(materialize)
        ctx.shape = x.shape
        return x * 2, x.sum() * 3

    def backward(ctx, g, h):
        seen.append([snap(g), snap(h)])
        return (0 if g is None else g * 2) + (0 if h is None else (h * 3).expand(ctx.shape))

    return function(xp, forward, backward)


def case_zeros_by_default(xp):
    """By default, and with True, an unused output's gradient is zeros of its shape and dtype."""
    seen, x = [], leaf(xp, dtype=xp.float64)
    fork(xp, seen, None)(x)[1].backward()
    fork(xp, seen, True)(x)[0].sum().backward()
    return seen, x.grad


def case_none_when_switched_off(xp):
    """After set_materialize_grads(False) an unused output's gradient is None."""
    seen, x = [], leaf(xp)
    fork(xp, seen, False)(x)[1].backward()
    return seen, x.grad


def case_decided_for_each_backward(xp):
    """Which gradients are None is decided anew on each backward over a retained graph."""
    seen, x = [], leaf(xp)
    a, b = fork(xp, seen, False)(x)
    return [
        xp.autograd.grad(root, x, retain_graph=True) for root in (a.sum(), b, a.sum() + b)
    ], seen


def case_real_zeros_are_not_none(xp):
    """A gradient that happens to be zero is still a tensor."""
    seen = []
    a, b = fork(xp, seen, False)(leaf(xp))
    (a.sum() * 0 + b).backward()
    return seen


def case_none_return_leaves_grad_unset(xp):
    """A None from backward travels through built-in ops and leaves .grad as None."""
    x, w = leaf(xp), grid(xp, 3)
    (blocked(xp, (x * w).exp()) + w).sum().backward()
    return x.grad, w.grad


def case_none_return_counts_as_unused(xp):
    """For grad(), an input that only receives None is unused."""
    x = leaf(xp)
    return [
        attempt(xp.autograd.grad, blocked(xp, x).sum(), x, **options)
        for options in ({}, {"allow_unused": True}, {"materialize_grads": True})
    ]


def case_function_behind_none_still_runs(xp):
    """A Function whose only gradient is None still runs, and by default turns it into zeros."""
    x, log = leaf(xp), []
    blocked(xp, tap(xp, log, "ran", x)).sum().backward()
    return log, x.grad


def case_builtin_multi_output_ops(xp):
    """Unused outputs of split, chunk and unbind contribute zeros."""
    x = grid(xp, 3, 2)
    return [
        xp.autograd.grad((part * part).sum(), x)
        for part in (x.split(2)[1], x.chunk(2, dim=1)[0], x.unbind(0)[1])
    ]


def case_mark_non_differentiable(xp):
    """A marked output does not require grad, and its slot in backward is zeros or None according to the flag."""
    seen = []

    def forward(ctx, x, materialize):
        ctx.set_materialize_grads(materialize)
        side = x + 1
        ctx.mark_non_differentiable(side)
        return x * 2, side

    def backward(ctx, g, h):
        seen.append(snap(h))
        return g * 2, None

    x = leaf(xp)
    for materialize in (True, False):
        main, side = function(xp, forward, backward)(x, materialize)
        (main * side).sum().backward()
    return seen, side.requires_grad, side.grad_fn is None, x.grad


def case_non_tensor_output_slot(xp):
    """A non-tensor output has a slot in backward, and it is always None."""
    seen = []

    def backward(ctx, first, g, last):
        seen.append([first, last])
        return g * 2

    x = leaf(xp)
    label, y, count = function(xp, lambda ctx, t: ("label", t * 2, 7), backward)(x)
    y.sum().backward()
    return label, count, seen, x.grad


def case_materialize_grads_argument(xp):
    """grad(materialize_grads=True) gives zeros for unused inputs and conflicts with allow_unused=False."""
    x, spare = leaf(xp), leaf(xp, [[1.0, 2.0]], xp.float64)
    return (
        xp.autograd.grad(x.sum(), [x, spare], materialize_grads=True),
        attempt(xp.autograd.grad, x.sum(), [x, spare], materialize_grads=True, allow_unused=False),
    )
