"""Autograd's tools, applied to compiled functions and used inside them."""

from kit import attempt, checkpointing, edge, function, grid, leaf, vjp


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


def case_the_old_edge_of_a_written_view_gets_its_reads_alone(xp):
    """A write through a view reads the base. One function serves views and other tensors."""

    def change(t):
        read = (t * 3).sum()
        t[:1].mul_(4)
        t.exp_()
        return read

    seen = []
    for fullgraph in (False, True):
        compiled = xp.compile(change, fullgraph=fullgraph)
        for is_view in (False, False, True, True, False):
            x = grid(xp, 2, 3)
            base = x * 1 if is_view else x[1] * 1
            tensor = base[1] if is_view else base
            old = edge(xp, tensor), edge(xp, base)
            loss = compiled(tensor) + (base * base).sum()
            seen.append(xp.autograd.grad(loss, [*old, x]))
    return seen


def case_an_unrecorded_write_gives_a_view_a_new_edge(xp):
    def change(t):
        before = t * 2
        with xp.no_grad():
            t.mul_(3)
        return (before + t * 5).sum()

    compiled, seen = xp.compile(change, fullgraph=True), []
    for is_view in (False, False, True, True):
        x = grid(xp, 2, 3)
        tensor = (x * 1)[1] if is_view else x[1] * 1
        old = edge(xp, tensor)
        seen.append(xp.autograd.grad(compiled(tensor) + (tensor * 7).sum(), [old, x]))
    return seen


def case_versions_after_a_call(xp):
    """Each write counts, but not one through `.data`. A returned `.data` counts for itself."""

    def change(a, b):
        a.add_(1).mul_(2)
        b.data.sub_(1)
        return b.data, b[1:]

    compiled, seen = xp.compile(change), []
    for _ in range(3):
        a, b = xp.zeros(2), xp.zeros(2).data
        data, view = compiled(a, b)
        data.add_(1)
        seen += a._version, b._version
        view.add_(1)
        seen.append(b._version)
    return seen


def case_a_saved_input_with_a_version_of_its_own(xp):
    product, w, x = xp.compile(lambda w, x: (w * x).sum()), leaf(xp), xp.ones(3).data
    loss = product(w, x)
    x.mul_(2)
    return attempt(xp.autograd.grad, loss, w), xp.autograd.grad(product(w, x), w)


def case_a_view_made_with_gradients_off_is_no_leaf_to_train(xp):
    compiled, x, w = xp.compile(lambda a, b: (a * b).sum()), leaf(xp), leaf(xp)
    with xp.no_grad():
        view = x[:]
    return [xp.autograd.grad(compiled(a, w), [x, w], allow_unused=True) for a in (view, x, view)]
