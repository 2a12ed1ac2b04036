"""Autograd's tools, applied to compiled functions and used inside them."""

from kit import attempt, checkpointing, function, grid, leaf, vjp


def layer(x, w):
    return (x @ w).tanh() * x


def case_checkpoint_around_a_region(xp):
    """A compiled function can be checkpointed, by either kind, on its first call and on later ones."""
    checkpoint, compiled = checkpointing(xp).checkpoint, xp.compile(layer, fullgraph=True)

    def run(reentrant):
        x, w = grid(xp, 2, 2), grid(xp, 2, 2, phase=1)
        for _ in range(2):
            y = checkpoint(lambda t: compiled(compiled(t, w), w), x, use_reentrant=reentrant)
            y.sum().backward()
        return x.grad, w.grad

    return run(False), run(True)


def case_checkpoint_around_a_graph_break(xp):
    """The second run may end early inside a compiled function that is several graphs."""
    compiled = xp.compile(lambda t: (t.sin() * t.max().item()).exp() + 1)
    checkpoint = checkpointing(xp).checkpoint
    return [
        vjp(xp, lambda t: checkpoint(compiled, t, use_reentrant=False), grid(xp, 3, phase=phase))
        for phase in range(3)
    ]


def case_checkpoint_inside_a_region(xp):
    """checkpoint and checkpoint_sequential are captured whole."""
    tools = checkpointing(xp)

    def f(x, w):
        h = tools.checkpoint(layer, x, w, use_reentrant=False)
        return tools.checkpoint_sequential([xp.sin, xp.exp, xp.tanh], 2, h, use_reentrant=False)

    compiled = xp.compile(f, fullgraph=True)
    return [vjp(xp, compiled, grid(xp, 2, 2, phase=p), grid(xp, 2, 2)) for p in range(2)]


def case_gradcheck_of_a_region(xp):
    """A compiled function passes gradcheck and gradgradcheck."""
    compiled = xp.compile(lambda a, b: (a.sin() * b, a * a), fullgraph=True)
    inputs = leaf(xp, dtype=xp.float64), leaf(xp, 0.5, xp.float64)
    return xp.autograd.gradcheck(compiled, inputs), xp.autograd.gradgradcheck(compiled, inputs)


def case_functional_of_a_region(xp):
    """A compiled function has a Jacobian, a Hessian and their products."""
    F, x, v = xp.autograd.functional, leaf(xp), grid(xp, 3, grad=False)
    compiled = xp.compile(lambda t: (t.sin() * t.sum()).sum(), fullgraph=True)
    return (
        F.jacobian(compiled, x),
        F.hessian(compiled, x),
        F.jvp(compiled, x, v),
        F.hvp(compiled, x, v),
    )


def case_functional_inside_a_region(xp):
    """A compiled function may take a Jacobian or a product itself."""
    F = xp.autograd.functional
    compiled = xp.compile(lambda t: (F.jacobian(xp.cos, t), F.vhp(lambda u: u.exp().sum(), t, t)))
    return [compiled(grid(xp, 3, phase=phase, grad=False)) for phase in range(3)]


def case_batched_gradients_of_a_region(xp):
    """is_grads_batched goes through a compiled function."""
    x, rows = leaf(xp), grid(xp, 2, 3, grad=False)
    y = xp.compile(lambda t: t.exp() * t, fullgraph=True)(x)
    return xp.autograd.grad(y, x, rows, is_grads_batched=True)


def case_region_inside_a_function(xp):
    """A Function's forward and backward may call compiled functions."""
    value, slope = xp.compile(lambda t: t.sin() * 2), xp.compile(lambda t, g: t.cos() * g)
    op = function(
        xp,
        lambda ctx, t: ctx.save_for_backward(t) or value(t),
        lambda ctx, g: slope(ctx.saved_tensors[0], g),
    )
    x = leaf(xp)
    (g,) = xp.autograd.grad(op(x).sum(), x, create_graph=True)
    return g, xp.autograd.grad(g.sum(), x)


def case_anomaly_mode_around_a_region(xp):
    """A NaN in a compiled function's backward is an error in anomaly mode only."""
    compiled, x = xp.compile(lambda t: t.sqrt() * t), leaf(xp, [0.0, 4.0])
    before = vjp(xp, compiled, x)
    with xp.autograd.detect_anomaly():
        return before, attempt(vjp, xp, compiled, x)


def case_allowed_mutation_around_a_region(xp):
    """What a compiled function saves may be changed under allow_mutation_on_saved_tensors."""
    x = leaf(xp)
    with xp.autograd.graph.allow_mutation_on_saved_tensors():
        h = x * 1
        y = xp.compile(lambda t: t.sin(), fullgraph=True)(h)
        h.mul_(3)
        return xp.autograd.grad(y.sum(), x)


def case_write_after_a_region_under_hooks(xp):
    """Under hooks that keep the tensor itself, an input that eager would not save may still change."""
    x = leaf(xp)
    h = x * 1
    with xp.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        y = xp.compile(lambda t: (t + 1).sin(), fullgraph=True)(h)
    h.mul_(3)
    return xp.autograd.grad(y.sum(), x)
