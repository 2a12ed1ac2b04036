"""The engine: hooks, graph lifetime, views, grad modes, checkpointing, threads and errors."""

import threading

from kit import attempt, checkpointing, const, function, grid, leaf, snap, tap, tracked


def case_tensor_hooks_chain(xp):
    """Tensor hooks run in order of registration on the summed gradient, may replace it, and can be removed."""
    x, seen = leaf(xp), []
    h = x * 2
    h.register_hook(lambda g: g + 1)
    h.register_hook(lambda g: g * 100).remove()
    h.register_hook(lambda g: seen.append(snap(g)))
    h.register_hook(lambda g: g * 10)
    (h * 3 + h * 4).sum().backward()
    return seen, x.grad


def case_order_of_hook_kinds(xp):
    """The order is tensor hook, node pre-hook, node, node post-hook, leaf hook, post-accumulate hook."""
    x, log = leaf(xp), []
    h = tap(xp, log, "node", x)
    x.register_post_accumulate_grad_hook(lambda t: log.append(["accumulated", snap(t.grad)]))
    x.register_hook(lambda g: log.append(["leaf", x.grad]))
    h.grad_fn.register_hook(lambda grad_inputs, grad_outputs: log.append("post"))
    h.grad_fn.register_prehook(lambda grad_outputs: log.append("pre"))
    h.register_hook(lambda g: log.append("tensor"))
    h.sum().backward()
    return log


def case_later_nodes_run_first(xp):
    """Of the nodes that are ready, the one created last runs first."""
    x, log = leaf(xp), []
    a = tap(xp, log, "a", x)
    b = tap(xp, log, "b", x)
    c = tap(xp, log, "c", a)
    d = tap(xp, log, "d", x)
    (d + b + c).sum().backward()
    return log


def case_hook_stays_with_the_old_value(xp):
    """A hook registered before an in-place op sees the gradient of the old value."""
    h, seen = leaf(xp) + 0, {}
    h.register_hook(lambda g: seen.update(old=snap(g)))
    h.mul_(4)
    h.register_hook(lambda g: seen.update(new=snap(g)))
    h.sum().backward()
    return seen


def case_retain_graph(xp):
    """A second backward needs retain_graph, unless the graph saved no tensor."""
    x, y = leaf(xp), leaf(xp)
    saving, plain = x.exp().sum(), (y + y).sum()
    saving.backward(retain_graph=True)
    saving.backward()
    plain.backward()
    return attempt(saving.backward), attempt(plain.backward), x.grad, y.grad


def case_buffers_freed_during_backward(xp):
    """A node's saved tensors are freed as soon as it has run, before the pass ends."""
    h, (c, alive), seen = leaf(xp) + 1, tracked(xp, [1, 2, 3]), []
    h.register_hook(lambda g: seen.append(alive()))
    loss = ((h + 1) * c).sum()
    del c
    seen.append(alive())
    loss.backward()
    return seen


def case_retain_grad(xp):
    """retain_grad makes a non-leaf accumulate a .grad; other non-leaves have none."""
    kept = leaf(xp) * 2
    other = kept * kept
    kept.retain_grad()
    other.sum().backward(retain_graph=True)
    other.sum().backward()
    return kept.grad, other.grad, attempt(xp.ones(2).retain_grad)


def case_grads_do_not_share_memory(xp):
    """Each .grad is its own memory, apart from other leaves' and from the gradient passed in."""
    a, b, v = leaf(xp), leaf(xp), xp.ones(3)
    (a + b).backward(v)
    a.grad.mul_(5)
    (a + 1).backward(v)
    return a.grad, b.grad, v


def case_root_checks(xp):
    """A root must require grad, and needs a gradient of its own shape unless it has one element."""
    x = leaf(xp)
    return (
        attempt((x * 2).backward),
        attempt((x * 2).backward, xp.ones(2)),
        attempt(xp.ones(()).backward),
        attempt(x[:1].reshape(1, 1).backward),
        x.grad,
    )


def case_higher_order(xp):
    """create_graph can be repeated to any order."""
    x, found = leaf(xp, dtype=xp.float64), []
    y = x.tanh() * x.exp()
    for _ in range(4):
        (y,) = xp.autograd.grad(y.sum(), x, create_graph=True)
        found.append(y)
    return found


def case_inplace_through_a_view(xp):
    """Writing through a view changes the history of the base and of its other views."""
    x, w = grid(xp, 2, 3), leaf(xp)
    base = x * 1
    column = base[:, 1]
    base[0].mul_(w)
    return base, column, xp.autograd.grad(base.sum() + (column * column).sum(), [x, w])


def case_assignment_into_a_constant(xp):
    """Assigning a differentiable value into a plain tensor makes it differentiable; overwritten parts get nothing."""
    x, out = leaf(xp), xp.zeros(4)
    out[1:] = x * x
    out[2] = 9.0
    return out, out.requires_grad, xp.autograd.grad(out.sum(), x)


def case_inplace_on_a_leaf(xp):
    """A leaf that requires grad, or a view of it, can be changed in place only with grad mode off."""
    x = leaf(xp)
    refused = attempt(x.add_, 1), attempt(x[:2].add_, 1)
    with xp.no_grad():
        x.add_(1)
    return refused, x, x.is_leaf, x.requires_grad


def case_version_check_is_exact(xp):
    """Changing a tensor breaks backward only if backward needs that tensor."""
    x = leaf(xp)
    needs_output, needs_input = x.exp(), x.sin()
    needs_output[:1].add_(1)
    needs_input.add_(1)
    return attempt(xp.autograd.grad, needs_output.sum(), x), xp.autograd.grad(needs_input.sum(), x)


def case_detach(xp):
    """detach cuts the gradient but shares memory and the version counter."""
    x = leaf(xp)
    cut, y = xp.autograd.grad((x * x.detach()).sum(), x), x.exp()
    y.detach().zero_()
    return cut, y, attempt(y.sum().backward)


def case_grad_modes_nest(xp):
    """no_grad, enable_grad and set_grad_enabled nest, work as decorators, and are undone by an exception."""
    x, seen = leaf(xp), []

    @xp.no_grad()
    def body():
        seen.append((x * 2).requires_grad)
        with xp.enable_grad():
            seen.append((x * 2).requires_grad)
            with xp.set_grad_enabled(False):
                seen.append((x * 2).requires_grad)
        seen.append(xp.is_grad_enabled())
        raise KeyError("stop")

    return attempt(body), seen, xp.is_grad_enabled()


def case_inference_mode(xp):
    """A tensor made in inference mode can be read later, but not saved for backward or changed."""
    x = leaf(xp)
    with xp.inference_mode():
        t = x * 2
    return (
        t.requires_grad,
        t.is_inference(),
        xp.autograd.grad((x + t).sum(), x),
        attempt(lambda: x * t),
        xp.autograd.grad((x * t.clone()).sum(), x),
        attempt(t.add_, 1),
    )


def case_saved_tensors_hooks(xp):
    """pack runs once when a tensor is saved, and backward uses what unpack returns, even after the block."""
    x, log = leaf(xp), []

    def pack(t):
        log.append("pack")
        return t.tolist()

    def unpack(values):
        log.append("unpack")
        return xp.tensor(values) * 2

    with xp.autograd.graph.saved_tensors_hooks(pack, unpack):
        y = x.sin()
    log.append("forward done")
    y.exp().sum().backward()
    return log, x.grad


def case_checkpoint_recomputes(xp):
    """Both kinds of checkpoint run the body again in backward and reach captured weights."""

    def run(reentrant):
        x, w, calls = grid(xp, 2, 3), grid(xp, 3, 2, phase=1), []

        def body(t):
            calls.append(xp.is_grad_enabled())
            return (t @ w).tanh()

        checkpointing(xp).checkpoint(body, x, use_reentrant=reentrant).sum().backward()
        return calls, x.grad, w.grad

    return run(False), run(True)


def case_checkpoint_with_grad(xp):
    """grad() works through a non-reentrant checkpoint and is refused by a reentrant one."""
    x = leaf(xp)
    return [
        attempt(
            xp.autograd.grad,
            checkpointing(xp).checkpoint(lambda t: t.sin().exp(), x, use_reentrant=r).sum(),
            x,
        )
        for r in (False, True)
    ]


def case_deep_chain(xp):
    """A chain of 20,000 nodes can be differentiated and dropped."""
    x = leaf(xp, [1.0], xp.float64)
    y = x
    for _ in range(20000):
        y = y * 1.0001
    y.backward(retain_graph=True)
    del y
    return x.grad


def case_threads_accumulate(xp):
    """Backward passes in several threads add into one leaf without losing updates."""
    x = leaf(xp)

    def work(k):
        for _ in range(50):
            (x * k).sum().backward()

    threads = [threading.Thread(target=work, args=(k,)) for k in (1, 2, 3, 4)]
    [t.start() for t in threads]
    [t.join() for t in threads]
    return x.grad


def case_grad_mode_is_per_thread(xp):
    """no_grad in one thread does not affect another."""
    x, seen = leaf(xp), []
    with xp.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
    return seen


def case_error_in_backward(xp):
    """An error in backward reaches the caller with its class, and a retained graph can be run again."""
    x, armed = leaf(xp), [True]

    def backward(ctx, g):
        if armed:
            raise ValueError(armed.pop())
        return g

    loss = function(xp, lambda ctx, t: t.clone(), backward)(x * x).exp().sum()
    first = attempt(loss.backward, retain_graph=True), x.grad, xp.is_grad_enabled()
    loss.backward()
    return first, x.grad


def case_anomaly_mode(xp):
    """In anomaly mode a NaN made by a backward step is an error; outside it the NaN just flows."""

    def run():
        x = leaf(xp, [0.0, 4.0])
        return xp.autograd.grad((x.sqrt() * x).sum(), x)

    with xp.autograd.detect_anomaly():
        inside = xp.is_anomaly_enabled(), attempt(run)
    return inside, xp.is_anomaly_enabled(), run()


def case_optimizer_skips_missing_grads(xp):
    """An optimizer leaves a parameter without a .grad alone, and zero_grad resets to None."""
    used, idle = xp.nn.Parameter(const(xp, [1.0, -2.0])), xp.nn.Parameter(const(xp, [3.0]))
    optimizer = xp.optim.SGD([used, idle], lr=0.1, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        (used * used).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return used, idle, used.grad


def case_which_graphs_can_run_twice(xp):
    """A number that multiplies or divides counts as saved, but not inside another operator."""
    steps = (
        *(lambda t: t * 2, lambda t: 2.5 * t, lambda t: t / 2, lambda t: t.clone().mul_(2)),
        *(lambda t: t + 1, lambda t: 1 - t, lambda t: -t, lambda t: t.add(t, alpha=2)),
        *(lambda t: t.mean(), lambda t: t.cumsum(0), lambda t: t[1:], lambda t: xp.cat([t, t])),
    )
    losses = [step(leaf(xp)).sum() for step in steps]
    return [[attempt(loss.backward) for _ in range(2)] for loss in losses]


def case_no_roots(xp):
    """With no roots, nothing gets a gradient."""
    return xp.autograd.backward([]), xp.autograd.grad([], leaf(xp), allow_unused=True)
