"""Hooks on tensors and nodes, retained gradients, and how `.grad` is kept."""

import weakref

from kit import attempt, blocked, const, edge, function, grid, leaf, snap, tap


def case_hooks_see_missing_gradients(xp):
    """Hooks of every kind run where no gradient came, and are given None."""
    x, log = leaf(xp), []
    h = x * 2
    x.register_hook(lambda g: log.append(["leaf", g]))
    x.register_post_accumulate_grad_hook(lambda t: log.append("accumulated"))
    h.register_hook(lambda g: log.append(["h", g]))
    h.retain_grad()
    h.grad_fn.register_prehook(lambda gs: log.append(["pre", gs]))
    h.grad_fn.register_hook(lambda gi, go: log.append(["post", gi, go]))
    blocked(xp, h).sum().backward()
    return log, h.grad, x.grad


def case_hook_on_an_unused_output(xp):
    """The hook of an unused output of a node that runs is given None."""
    (a, b), log = (leaf(xp) * 1).split(2), []
    b.register_hook(log.append)
    a.sum().backward()
    return log


def case_bad_replacements(xp):
    """A hook may not change a gradient's shape or dtype, nor make one out of None."""

    def run(hook, through=lambda h: h):
        h = leaf(xp) * 2
        h.register_hook(hook)
        return attempt(through(h).sum().backward)

    return (
        run(lambda g: g[:2]),
        run(lambda g: g.double()),
        run(lambda g: 3),
        run(lambda g: xp.ones(3), lambda h: blocked(xp, h)),
    )


def case_node_hooks_replace_gradients(xp):
    """A pre-hook replaces what a node gets and a post-hook what it sends, None included."""
    a, b = leaf(xp), grid(xp, 3)
    y = a * b
    y.grad_fn.register_prehook(lambda gs: (gs[0] * 2,))
    y.grad_fn.register_hook(lambda gi, go: (gi[0] + go[0], None))
    y.sum().backward()
    return a.grad, b.grad


def case_node_hooks_are_checked(xp):
    """A node's hook must return as many gradients as it was given."""
    found = []
    for register, hook in (("register_prehook", lambda gs: ()), ("register_hook", lambda i, o: o)):
        y = leaf(xp) * leaf(xp)
        getattr(y.grad_fn, register)(hook)
        found.append(attempt(y.sum().backward))
    return found


def case_post_hook_sees_summed_gradients(xp):
    """A post-hook gets gradients in the inputs' shapes, and None for those that are not wanted."""
    a, b, log = grid(xp, 2, 3), leaf(xp), []
    y = a * b
    y.grad_fn.register_hook(lambda gi, go: log.append([snap(g) for g in gi]))
    xp.autograd.grad(y.sum(), b)
    return log


def case_hooks_under_grad(xp):
    """grad() runs an input's hooks, and returns their result only if it stops there."""
    x, log = leaf(xp), []
    h = x * 2
    h.retain_grad()
    h.register_hook(lambda g: g * 5)
    x.register_hook(lambda g: g + 1)
    h.grad_fn.register_prehook(lambda gs: log.append("pre"))
    first = xp.autograd.grad(h.sum(), h), snap(h.grad), list(log)
    return first, xp.autograd.grad(h.sum(), [x, h]), h.grad, log


def case_hooks_on_a_root(xp):
    """The hooks of a root apply to the gradient passed in, for a leaf too."""
    x = leaf(xp)
    x.register_hook(lambda g: g * 3)
    x.backward(xp.ones(3))
    return x.grad, xp.autograd.grad(x, x, xp.ones(3))


def case_hook_removes_itself(xp):
    """A hook may remove itself as it runs, and a handle may be removed twice."""
    x, log = leaf(xp), []
    handle = x.register_hook(lambda g: log.append(handle.remove()))
    with x.register_hook(lambda g: log.append("in the block")):
        x.sum().backward()
    x.sum().backward()
    return log, handle.remove()


def case_hook_outlives_its_tensor(xp):
    """A hook stays with the graph when its tensor has gone, and does not keep the tensor."""
    x = leaf(xp)
    h = x * 2
    h.register_hook(lambda g: g * 7)
    h.retain_grad()
    loss, ref = (h + 1).sum(), weakref.ref(h)
    del h
    loss.backward()
    return ref() is None, x.grad


def case_hooks_need_gradients(xp):
    """A hook needs a tensor that requires grad, and a post-accumulate hook a leaf and no result."""
    x = leaf(xp)
    x.register_post_accumulate_grad_hook(lambda t: t * 2)
    return (
        attempt(xp.ones(2).register_hook, print),
        attempt((x * 2).register_post_accumulate_grad_hook, print),
        attempt(x.sum().backward),
    )


def case_optimizer_in_a_hook(xp):
    """A post-accumulate hook may change its leaf, and clear its gradient."""
    x = leaf(xp)

    def step(t):
        t.sub_(t.grad * 0.1)
        t.grad = None

    x.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        (x * x).sum().backward()
    return x, x.grad


def case_hooks_on_an_accumulator(xp):
    """A leaf's node is one object while it is held, knows its leaf, and takes hooks."""
    x, log = leaf(xp), []
    node = (x * 2).grad_fn.next_functions[0][0]
    node.register_prehook(lambda gs: (gs[0] * 2,))
    node.register_hook(lambda gi, go: log.append([gi, snap(go[0]), snap(x.grad)]))
    (x * 3).sum().backward()
    return node is edge(xp, x).node, node.variable is x, node.next_functions, log


def case_leaves_accumulate_as_soon_as_they_can(xp):
    """A leaf's turn comes right after the last node that sends to it, in the order of the operands."""
    leaves, log = [leaf(xp) for _ in range(3)], []
    for number, x in enumerate(leaves):
        x.register_hook(lambda g, number=number: log.append(number))
    a, b, c = leaves
    (tap(xp, log, "early", b * a) * c).sum().backward()
    return log


def case_differentiable_hook(xp):
    """Under create_graph, what a hook does is part of the graph."""
    x = leaf(xp)
    h = x * x
    handle = h.register_hook(lambda g: g * x)
    (g,) = xp.autograd.grad(h.sum(), x, create_graph=True)
    handle.remove()
    return g, xp.autograd.grad(g.sum(), x)


def case_retained_gradient_follows_inplace(xp):
    """After an in-place op, retain_grad gives the gradient of the new value, through views too."""
    h, base = leaf(xp) * 1, grid(xp, 2, 3) * 1
    row = base[0]
    for t in (h, base, row):
        t.retain_grad()
    h.mul_(3)
    base[1].mul_(2)
    (h * 5 + row * 7 + base).sum().backward()
    return h.grad, base.grad, row.grad, h.retains_grad, row.retains_grad


def case_retained_gradient_comes_after_hooks(xp):
    """A retained gradient is what the hooks made, even those added later; a leaf never retains."""
    x = leaf(xp)
    h = x * 2
    x.retain_grad()
    h.retain_grad()
    h.retain_grad()
    h.register_hook(lambda g: g * 4)
    h.sum().backward()
    return h.grad, x.grad, x.retains_grad


def case_grad_is_laid_out_like_its_leaf(xp):
    """A new .grad has a dense leaf's strides, and one that was set by hand keeps its own."""
    turned = grid(xp, 3, 2, grad=False).t().requires_grad_()
    gappy = grid(xp, 2, 6, grad=False)[:, ::2].requires_grad_()
    plain, preset = grid(xp, 2, 3), grid(xp, 2, 3)
    preset.grad = xp.zeros(3, 2).t()
    leaves = turned, gappy, plain, preset
    for x in leaves:
        (x * 2).backward(grid(xp, 3, 2, grad=False).t())
    return [(x.grad, x.grad.stride()) for x in leaves]


def case_grad_accumulates_in_place(xp):
    """.grad stays one object, except under create_graph."""
    x = leaf(xp)
    x.sum().backward()
    first = x.grad
    x.sum().backward()
    same = x.grad is first
    (x * x).sum().backward(create_graph=True)
    return same, x.grad is first, first, x.grad, x.grad.requires_grad


def case_grad_that_someone_holds_is_copied(xp):
    """A gradient that a hook or a Function has kept is not changed by later accumulation."""
    x, w, kept, constant = leaf(xp), leaf(xp), [], const(xp, [1.0, 2.0, 3.0])
    x.register_hook(kept.append)
    for _ in range(2):
        (x * 2).sum().backward()
        function(xp, lambda ctx, t: t * 1, lambda ctx, g: constant)(w).sum().backward()
    return kept, constant, x.grad, w.grad


def case_assigning_grad(xp):
    """.grad takes None or another tensor of the same shape and dtype."""
    x = leaf(xp)
    values = xp.ones(2), xp.ones(3).double(), x, 1.0, xp.ones(3), None
    return [attempt(setattr, x, "grad", value) for value in values]


def case_multi_grad_hook(xp):
    """A multi-grad hook runs once a backward, with None for the tensors that this does not reach."""
    a, b, log = leaf(xp), grid(xp, 3), []
    c, d = a * b, a + b
    register = xp.autograd.graph.register_multi_grad_hook
    handle = register((a, b, c, d), lambda gs: log.append([snap(g) for g in gs]))
    first = register((a, c), lambda g: log.append(snap(g)), mode="any")
    c.sum().backward(retain_graph=True)
    c.sum().backward(inputs=[a], retain_graph=True)
    handle.remove()
    first.remove()
    c.sum().backward()
    return log


def case_the_node_of_a_listed_tensor_runs_its_hooks(xp):
    """Under `backward`, with no gradients for the node's own inputs. Under `grad` it does not."""
    log, h = [], leaf(xp) * 2
    h.grad_fn.register_prehook(lambda grads: log.append(("before", grads[0].clone())))
    h.grad_fn.register_hook(lambda sent, grads: log.append(("after", sent[0])))
    xp.autograd.grad((h * h).sum(), h)
    log.append("backward")
    (h * h).sum().backward(inputs=[h])
    return log, h.grad
