"""GradientEdge as an input and as a root of grad() and backward()."""

import weakref

from kit import attempt, const, edge, function, grid, leaf, snap, tap, tracked_double


def case_leaf_edge_in_grad(xp):
    """The edge of a leaf gives the leaf's gradient and leaves .grad alone."""
    x = leaf(xp)
    return xp.autograd.grad((x * x).sum(), edge(xp, x)), x.grad


def case_non_leaf_edge_in_grad(xp):
    """The edge of an intermediate gives the sum of the gradients of all its uses."""
    h = leaf(xp).sin()
    return xp.autograd.grad((h * h + 3 * h).sum(), [edge(xp, h)])


def case_edge_fields(xp):
    """An edge names a node and an output number, and can be built from grad_fn and output_nr."""
    a, b, c = grid(xp, 3, 2).unbind(0)
    made = xp.autograd.graph.GradientEdge(c.grad_fn, c.output_nr)
    return (
        [edge(xp, t).output_nr for t in (a, b, c)],
        edge(xp, b).node is b.grad_fn,
        isinstance(edge(xp, a), xp.autograd.graph.GradientEdge),
        xp.autograd.grad((a + b * c).sum(), made),
    )


def case_edge_needs_requires_grad(xp):
    """A tensor that does not require grad has no edge."""
    return attempt(edge, xp, const(xp, [1.0])), attempt(edge, xp, leaf(xp).detach())


def case_multi_output_node(xp):
    """Edges into the same node are told apart by their output number."""
    a, b = grid(xp, 5).split([2, 3])
    return xp.autograd.grad((a * 2).sum() + (b * b).sum(), [edge(xp, b), edge(xp, a)])


def case_edges_mixed_with_tensors(xp):
    """Edges and tensors can be mixed in inputs, and results keep that order."""
    x, w = leaf(xp), leaf(xp, [3.0, 4.0, 5.0])
    h = x * w
    return xp.autograd.grad(h.tanh().sum(), [w, edge(xp, h), edge(xp, x), h])


def case_edge_taken_before_inplace(xp):
    """An edge keeps pointing at the value from before an in-place op, while the tensor moves on."""
    h = leaf(xp) + 1
    first = edge(xp, h)
    h.mul_(3)
    second = edge(xp, h)
    h.mul_(-5)
    return xp.autograd.grad((h * const(xp, [1.0, 2.0, 4.0])).sum(), [first, second, h])


def case_tensor_object_dies_while_edge_lives(xp):
    """An edge does not keep the intermediate Tensor object alive."""
    h = leaf(xp) * 2
    e, ref, loss = edge(xp, h), weakref.ref(h), (h + 1).exp().sum()
    del h
    return ref() is None, xp.autograd.grad(loss, e)


def case_memory_freed_while_edge_lives(xp):
    """An edge does not keep the intermediate's memory alive."""
    h, alive = tracked_double(xp, leaf(xp))
    e, loss, before = edge(xp, h), (h + 1).sin().sum(), alive()
    del h
    return before, alive(), xp.autograd.grad(loss, e)


def case_edge_keeps_function_node_alive(xp):
    """An edge alone keeps a custom Function's node and saved tensors usable."""

    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t * t

    x = leaf(xp)
    e = edge(xp, function(xp, forward, lambda ctx, g: 2 * g * ctx.saved_tensors[0])(x.cos()))
    return xp.autograd.grad(e, x, const(xp, [1.0, 2.0, 3.0]))


def case_unused_edge(xp):
    """An edge that the outputs do not depend on is an error, or None with allow_unused."""
    x = leaf(xp)
    e = edge(xp, x.exp())
    return attempt(xp.autograd.grad, x.sum(), [e]), xp.autograd.grad(
        x.sum(), [e, x], allow_unused=True
    )


def case_materialize_grads_with_edges(xp):
    """materialize_grads fills in unused tensors and accepts a used edge, but refuses an unused edge."""
    x, spare = leaf(xp), grid(xp, 2, 2)
    h = x * 2
    used = xp.autograd.grad((h * h).sum(), [edge(xp, h), spare], materialize_grads=True)
    return used, attempt(xp.autograd.grad, x.sum(), [edge(xp, spare)], materialize_grads=True)


def case_create_graph_to_edge(xp):
    """A gradient taken at an edge with create_graph can be differentiated at that edge again."""
    x = leaf(xp)
    h = x * 2
    e = edge(xp, h)
    (g,) = xp.autograd.grad((h**3).sum(), e, create_graph=True)
    return g, g.requires_grad, xp.autograd.grad(g.sum(), [e, x])


def case_backward_with_leaf_edge(xp):
    """backward(inputs=[edge of a leaf]) accumulates into that leaf only."""
    x, w = leaf(xp), leaf(xp, [3.0, 4.0, 5.0])
    (x * w).sum().backward(inputs=[edge(xp, x)])
    xp.autograd.backward((x * w).sum(), inputs=edge(xp, x))
    return x.grad, w.grad


def case_backward_with_non_leaf_edge(xp):
    """backward(inputs=[edge of an intermediate]) runs that tensor's hooks but fills no .grad."""
    x, seen = leaf(xp), []
    h = x * 2
    h.register_hook(lambda g: seen.append(snap(g)))
    xp.autograd.backward((h * h).sum(), inputs=[edge(xp, h)])
    return seen, h.grad, x.grad


def case_grad_stops_at_edge(xp):
    """grad() runs neither the node that the edge points into nor anything behind it."""
    log = []
    h = tap(xp, log, "own", tap(xp, log, "behind", leaf(xp)))
    return xp.autograd.grad(tap(xp, log, "ahead", h).sum(), edge(xp, h)), log


def case_edge_as_root(xp):
    """An edge with a gradient can start grad() or backward()."""
    x, v = leaf(xp), const(xp, [1.0, -2.0, 3.0])
    e = edge(xp, x.sin())
    got = xp.autograd.grad(e, x, v, retain_graph=True)
    xp.autograd.backward([e], [v])
    return got, x.grad


def case_root_edge_checks_its_gradient(xp):
    """A root edge remembers its shape: only one element allows an implicit gradient, and a wrong shape is an error."""
    x = leaf(xp)
    return (
        xp.autograd.grad(edge(xp, (x * x).sum()), x),
        attempt(xp.autograd.grad, edge(xp, x * x), x),
        attempt(xp.autograd.grad, edge(xp, x * x), x, xp.ones(2)),
    )


def case_output_dropped_before_backward(xp):
    """A graph output can be freed before backward, which then starts from its edge."""
    x = leaf(xp)
    out, alive = tracked_double(xp, x.sin())
    e = edge(xp, out)
    del out
    held = alive()
    xp.autograd.backward(e, const(xp, [1.0, 2.0, 3.0]))
    return held, x.grad


def case_roots_mix_edges_and_tensors(xp):
    """Roots can mix edges and tensors, one behind another, and their gradients add up."""
    x = leaf(xp)
    h = x * x
    xp.autograd.backward([edge(xp, h), h.sum() * 10], [const(xp, [1.0, 2.0, 3.0]), None])
    return x.grad


def case_backward_in_two_stages(xp):
    """Stopping at an edge and resuming from it needs no retain_graph, and each stage frees its own part."""
    x = leaf(xp)
    h = x.exp()
    e, loss = edge(xp, h), h.sin().sum()
    (middle,) = xp.autograd.grad(loss, e)
    return middle, xp.autograd.grad(e, x, middle), attempt(xp.autograd.grad, e, x, middle)


def case_split_backward(xp):
    """Input gradients can be computed first and each layer's weight gradient later, from stored edges."""
    x, weights, log, edges = grid(xp, 2, 3), [grid(xp, 3, 3, phase=p) for p in (1, 2)], [], []
    h = x
    for i, w in enumerate(weights):
        h = h @ tap(xp, log, f"w{i}", w)
        edges.append(edge(xp, h))
        h = h.tanh()
    dx, *stored = xp.autograd.grad(h.sum(), [x] + edges, retain_graph=True)
    del h
    early = list(log), [w.grad for w in weights]
    for e, g, w in zip(edges, stored, weights):
        xp.autograd.backward(e, g, inputs=[w])
    return dx, early, log, [w.grad for w in weights], x.grad
