"""backward(inputs=...), and what sets grad() apart from backward()."""

from kit import attempt, const, function, grid, leaf, snap, tap


def case_only_listed_leaves(xp):
    """Only the listed leaves get a .grad."""
    a, b, c = (grid(xp, 3, phase=p) for p in range(3))
    xp.autograd.backward((a * b * c).sum(), inputs=[a, c])
    return a.grad, b.grad, c.grad


def case_accumulates_and_spares_others(xp):
    """A listed leaf adds to its .grad and an unlisted leaf keeps the .grad it had."""
    a, b = leaf(xp), grid(xp, 3)
    a.grad, b.grad = xp.ones(3), xp.ones(3)
    for _ in range(2):
        (a * b).sum().backward(inputs=[a])
    return a.grad, b.grad


def case_forms_of_inputs(xp):
    """inputs may be one tensor, a tuple or a generator."""
    a, b, seen = grid(xp, 2, 2), grid(xp, 2, 2, phase=1), []
    for inputs in (a, (b,), (t for t in (a, b))):
        (a * b).backward(xp.ones(2, 2), inputs=inputs)
        seen.append([snap(a.grad), snap(b.grad)])
    return seen


def case_empty_inputs(xp):
    """An empty inputs list is an error and accumulates nothing, whereas None means every leaf."""
    x = leaf(xp)
    seen = [attempt(x.sum().backward, inputs=[]), attempt(xp.autograd.grad, x.sum(), []), x.grad]
    x.sum().backward(inputs=None)
    return seen, x.grad


def case_non_leaf_input(xp):
    """A listed non-leaf gets a .grad and the leaf behind it does not."""
    x = leaf(xp)
    h = x * 3
    (h * h).sum().backward(inputs=[h])
    return h.grad, h.retains_grad, x.grad


def case_duplicate_inputs(xp):
    """A tensor listed twice is accumulated once by backward() and returned twice by grad()."""
    x = leaf(xp)
    (x * x).sum().backward(inputs=[x, x])
    return x.grad, xp.autograd.grad((x * x).sum(), [x, x])


def case_unreachable_input(xp):
    """backward() ignores a listed leaf that the roots do not depend on; grad() objects."""
    x, spare = leaf(xp), leaf(xp)
    (x * 2).sum().backward(inputs=[spare, x])
    return x.grad, spare.grad, attempt(xp.autograd.grad, (x * 2).sum(), [spare, x])


def case_input_without_requires_grad(xp):
    """Listing a tensor that does not require grad is an error, before anything accumulates."""
    x, c = leaf(xp), const(xp, [1.0, 2.0, 3.0])
    return (
        attempt((x * c).sum().backward, inputs=[x, c]),
        x.grad,
        attempt(xp.autograd.grad, (x * c).sum(), c, allow_unused=True),
    )


def case_unneeded_nodes_do_not_run(xp):
    """Only nodes on a path from the roots to the inputs run."""
    a, b, log = leaf(xp), grid(xp, 3), []
    loss = tap(xp, log, "joint", tap(xp, log, "a", a) * tap(xp, log, "b", b)).sum()
    loss.backward(inputs=[a], retain_graph=True)
    log.append("then")
    xp.autograd.grad(loss, b)
    return log


def case_unneeded_hooks_do_not_fire(xp):
    """Hooks on tensors off the needed paths stay silent."""
    a, b, log = leaf(xp), grid(xp, 3), []
    ha, hb = a.exp(), b.exp()
    for name, t in {"a": a, "b": b, "ha": ha, "hb": hb}.items():
        t.register_hook(lambda g, name=name: log.append(name))
    (ha * hb).sum().backward(inputs=[a])
    return log


def case_pruned_branch_keeps_its_buffers(xp):
    """A branch that did not run is not freed and can be differentiated later."""
    a, b = leaf(xp), grid(xp, 3)
    left, right = a.sin().sum(), b.sin().sum()
    (left + right).backward(inputs=[a])
    right.backward()
    return a.grad, b.grad, attempt(left.backward)


def case_grad_never_touches_dot_grad(xp):
    """grad() neither sets nor changes any leaf's .grad, and runs no post-accumulate hook."""
    a, b, log = leaf(xp), grid(xp, 3), []
    a.grad = xp.ones(3)
    a.register_post_accumulate_grad_hook(lambda t: log.append("accumulated"))
    return xp.autograd.grad((a * b).sum(), [a, b]), a.grad, b.grad, log


def case_needs_input_grad(xp):
    """ctx.needs_input_grad has a flag for each argument, true for the tensors that require grad."""
    seen = []

    def forward(ctx, a, k, b, c):
        seen.append(ctx.needs_input_grad)
        return a * k + b + c

    def backward(ctx, g):
        seen.append(ctx.needs_input_grad)
        return g, None, None, g

    function(xp, forward, backward)(leaf(xp), 2, xp.ones(3), leaf(xp) * 2).sum().backward()
    return seen


def case_inputs_with_create_graph(xp):
    """With create_graph the accumulated .grad is differentiable, also towards unlisted leaves."""
    x, w = leaf(xp), grid(xp, 3)
    (x * x * w).sum().backward(inputs=[x], create_graph=True)
    return x.grad, w.grad, xp.autograd.grad(x.grad.sum(), [x, w])
