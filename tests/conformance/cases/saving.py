"""Hooks on saved tensors, and checkpointing."""

from kit import attempt, checkpointing, edge, function, grid, leaf, tracked_double, vjp


def lean(xp, body, *args, **options):
    return checkpointing(xp).checkpoint(body, *args, use_reentrant=False, **options)


def case_innermost_hooks_apply(xp):
    """Only the innermost pair of hooks applies, to Functions too, and unpack runs in each backward."""
    x, log = leaf(xp), []

    def hooks(name):
        return xp.autograd.graph.saved_tensors_hooks(
            lambda t: log.append(f"pack {name}") or t.detach(),
            lambda t: log.append(f"unpack {name}") or t,
        )

    op = function(
        xp,
        lambda ctx, t: ctx.save_for_backward(t, None) or t * 1,
        lambda ctx, g: g * ctx.saved_tensors[0],
    )
    with hooks("outer"):
        h = x.exp()
        with hooks("inner"):
            h = op(h)
        loss = (h + 1).sin().sum()
    return [xp.autograd.grad(loss, x, retain_graph=keep) for keep in (True, False)], log


def case_second_derivative_through_hooks(xp):
    """An unpacked tensor gets its history back."""
    x = leaf(xp)
    with xp.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), xp.tensor):
        y = (x * x).exp().sum()
    (g,) = xp.autograd.grad(y, x, create_graph=True)
    return xp.autograd.grad(g.sum(), x)


def case_misbehaving_hooks(xp):
    """unpack must return a tensor, and pack may not change the one that it is given."""

    def run(pack, unpack):
        with xp.autograd.graph.saved_tensors_hooks(pack, unpack):
            y = (leaf(xp) * 1).sin()
        y.sum().backward()

    return attempt(run, lambda t: t, lambda t: 3), attempt(run, lambda t: t.mul_(2), lambda t: t)


def case_disabled_hooks(xp):
    """Hooks can be forbidden for a block."""
    graph = xp.autograd.graph
    with graph.disable_saved_tensors_hooks("not here"):
        refused = attempt(graph.save_on_cpu().__enter__)
    with graph.save_on_cpu():
        return refused, vjp(xp, lambda x: x.exp() * x, leaf(xp))


def case_allowed_mutation(xp):
    """Under allow_mutation_on_saved_tensors, backward uses the values as they were saved."""
    with xp.autograd.graph.allow_mutation_on_saved_tensors():
        x = leaf(xp)
        h = x * 1
        y = (h * h).exp()
        loss = y.sum()
        h.sin_()
        y.mul_(3)
        loss.backward()
    return x.grad


def case_increment_version(xp):
    """increment_version makes a saved tensor count as changed."""
    y = leaf(xp).exp()
    xp.autograd.graph.increment_version(y)
    return attempt(y.sum().backward)


def case_checkpoint_frees_intermediates(xp):
    """What a checkpointed function would save is not kept, before or after a retained backward."""
    x, probes = leaf(xp), []

    def body(t):
        h, alive = tracked_double(xp, t)
        probes.append(alive)
        return h.sin()

    loss = lean(xp, body, x).sum()
    before = [alive() for alive in probes]
    loss.backward(retain_graph=True)
    return before, [alive() for alive in probes], x.grad


def case_checkpoint_runs_once_a_backward(xp):
    """Each backward runs the function once more, up to its last saved tensor unless told otherwise."""
    found = []
    for early in (True, False):
        x, log = leaf(xp), []

        def body(t, log=log):
            log.append("start")
            h = t.sin().cos().sin()
            log.append("end")
            return h

        with checkpointing(xp).set_checkpoint_early_stop(early):
            loss = lean(xp, body, x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        found.append([log, x.grad, attempt(loss.backward)])
    return found


def case_nested_checkpoints(xp):
    """Checkpoints of either kind nest."""
    checkpoint = checkpointing(xp).checkpoint

    def run(outer, inner):
        x, calls = leaf(xp), []

        def core(t):
            calls.append("core")
            return t.sin().exp()

        def shell(t):
            calls.append("shell")
            return checkpoint(core, t.cos(), use_reentrant=inner).sin()

        checkpoint(shell, x, use_reentrant=outer).sum().backward()
        return x.grad, calls

    return [run(outer, inner) for outer in (False, True) for inner in (False, True)]


def case_checkpoint_with_structures(xp):
    """A non-reentrant checkpoint takes keywords and containers, and gives unused inputs None."""

    def body(pair, scale, *, shift):
        return {"y": (pair[0] * scale).sin() + shift, "n": 3, "z": pair[1].exp()}

    a, b, shift = leaf(xp), leaf(xp), leaf(xp)
    out = lean(xp, body, (a, b), 2.0, shift=shift)
    out["y"].sum().backward()
    return out, a.grad, b.grad, shift.grad


def case_checkpoint_keeps_the_whole_contract(xp):
    """Edges, inputs= and second derivatives work through a non-reentrant checkpoint."""
    x, w = leaf(xp), grid(xp, 3)
    root = edge(xp, lean(xp, lambda t: (t * w).tanh().sum(), x))
    xp.autograd.backward(root, inputs=[w], retain_graph=True)
    (g,) = xp.autograd.grad(root, x, create_graph=True)
    return x.grad, w.grad, xp.autograd.grad((g * g).sum(), [x, w])


def case_grad_inside_a_checkpoint(xp):
    """A checkpointed function may call grad() itself."""

    def body(t):
        (g,) = xp.autograd.grad(t.sin().exp().sum(), t, create_graph=True)
        return g.cos()

    return vjp(xp, lambda x: lean(xp, body, x), leaf(xp))


def case_checkpoint_with_inplace_ops(xp):
    """A checkpointed function may change its own intermediates, but its argument may not change."""

    def body(t):
        h = t * 2
        h[1:].sin_()
        return h.relu_()

    h = leaf(xp) * 1
    y = lean(xp, xp.sin, h)
    h.add_(1)
    return vjp(xp, lambda x: lean(xp, body, x), leaf(xp)), attempt(y.sum().backward)


def case_checkpoint_notices_a_different_run(xp):
    """It is an error if the second run saves other shapes, or fewer tensors."""

    def run(second):
        bodies = [second, lambda t: t.sin().sin()]
        return attempt(lean(xp, lambda t: bodies.pop()(t), leaf(xp)).sum().backward)

    return run(lambda t: t[:2].sin().sin()), run(xp.sin)


def case_checkpoint_replays_random_numbers(xp):
    """The second run draws the same numbers if asked to, and then leaves the generator alone."""

    def run(reentrant, preserve):
        x = xp.ones(64, requires_grad=True)
        y = checkpointing(xp).checkpoint(
            lambda t: t * xp.rand(64), x, use_reentrant=reentrant, preserve_rng_state=preserve
        )
        xp.manual_seed(1)
        expected = xp.rand(4)
        xp.manual_seed(1)
        y.sum().backward()
        return bool((x.grad == y).all()), bool((xp.rand(4) == expected).all())

    return [run(reentrant, preserve) for reentrant in (False, True) for preserve in (False, True)]


def case_reentrant_checkpoint_limits(xp):
    """The reentrant kind passes plain values, refuses keywords and inputs=, and needs a trained argument."""
    checkpoint, x, w = checkpointing(xp).checkpoint, leaf(xp), leaf(xp)
    y, label = checkpoint(lambda t, k: (t.sin() * k, "label"), x, 2, use_reentrant=True)
    refused = attempt(y.sum().backward, inputs=[x], retain_graph=True)
    y.sum().backward()
    return (
        (label, refused, x.grad),
        attempt(checkpoint, lambda t, k: t, x, k=1, use_reentrant=True),
        checkpoint(lambda t: t * w, xp.ones(3), use_reentrant=True).requires_grad,
    )


def case_checkpoint_sequential(xp):
    """Every segment but the last is run again."""

    def run(reentrant):
        x, log = leaf(xp), []
        steps = [lambda t, n=n: log.append(n) or t.sin() for n in range(7)]
        checkpointing(xp).checkpoint_sequential(
            steps, 3, x, use_reentrant=reentrant
        ).sum().backward()
        return x.grad, log

    return run(False), run(True)


def case_what_is_packed(xp):
    """Each operator packs the tensors that its derivative needs, in a fixed order."""

    def packed(operator):
        seen = []
        with xp.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t.tolist()), xp.tensor):
            operator(grid(xp, 2, 2), grid(xp, 2, 2, phase=1))
        return seen

    unary = xp.exp, xp.relu, xp.sigmoid, lambda t: t**2, lambda t: t * 2, lambda t: (t + 1).sin_()
    binary = xp.mul, xp.div, xp.matmul, xp.maximum, lambda a, b: (a + 1).mul_(b)
    return [packed(f) for f in binary], [packed(lambda a, b, f=f: f(a)) for f in unary]


def case_checkpoint_keeps_autocast(xp):
    """The second run has the first one's autocast."""

    def run(reentrant):
        x, seen = grid(xp, 2, 2), []

        def body(t):
            h = t @ t
            seen.append(h.dtype == xp.bfloat16)
            return h.tanh()

        with xp.autocast("cpu", dtype=xp.bfloat16):
            y = checkpointing(xp).checkpoint(body, x, use_reentrant=reentrant)
        y.sum().backward()
        return seen

    return run(False), run(True)
