"""Code run through compile must behave as it does eagerly. fullgraph=True marks what must also be captured whole."""

import contextlib
import io

from kit import attempt, const, edge, function, grid, leaf, snap, vjp

SCALE = 2.0


def activation(x):
    return x.sin()


# ---- custom Functions that can be captured ----


def case_function_is_captured(xp):
    """A self-contained Function is captured whole, and its own backward is the one that runs."""

    class Gate(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, k):
            h = x * w
            ctx.save_for_backward(x, w, h)
            ctx.k = k
            return h.floor()

        @staticmethod
        def backward(ctx, g):
            x, w, h = ctx.saved_tensors
            return g * w * ctx.k, g * x + h, None

    f = xp.compile(lambda x, w, k: Gate.apply(x.exp(), w, k) * x, fullgraph=True)
    return [vjp(xp, f, leaf(xp), grid(xp, 3), k) for k in (2, 5)]


def case_function_with_setup_context(xp):
    """A Function with setup_context and a saved output is captured."""

    class Soft(xp.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sigmoid()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    return vjp(xp, xp.compile(lambda x: Soft.apply(Soft.apply(x) * 3), fullgraph=True), leaf(xp))


def case_function_reads_shape_and_dtype(xp):
    """backward may read its gradient's shape and dtype, which are known from the output."""

    def backward(ctx, g):
        return (g * g.shape[0] * (2 if g.dtype == xp.float64 else 3)).to(g.dtype)

    op = function(xp, lambda ctx, x: x + 1, backward)
    f = xp.compile(lambda x: op(x), fullgraph=True)
    return vjp(xp, f, leaf(xp)), vjp(xp, f, leaf(xp, [1.0, 2.0], xp.float64))


def case_function_needs_input_grad(xp):
    """A captured backward sees the needs_input_grad of each call."""

    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return g * b if ctx.needs_input_grad[0] else None, g * a if ctx.needs_input_grad[
            1
        ] else None

    op = function(xp, forward, backward)
    f = xp.compile(lambda a, b: op(a, b), fullgraph=True)
    return [
        vjp(xp, f, grid(xp, 3, grad=p), grid(xp, 3, phase=1, grad=q))
        for p, q in ((True, False), (False, True), (True, True))
    ]


def case_function_given_one_tensor_twice(xp):
    """A tensor passed to a Function twice gets both gradients."""
    op = function(xp, lambda ctx, a, b: a - b * 2, lambda ctx, g: (g * 10, g * 200))
    return vjp(xp, xp.compile(lambda x: op(x, x)), leaf(xp))


def case_function_grads_are_summed_and_cast(xp):
    """Gradients from a captured backward are summed to shape and cast, as in eager."""
    op = function(xp, lambda ctx, a, b: a + b, lambda ctx, g: (g, g))
    return vjp(
        xp,
        xp.compile(lambda a, b: op(a * 2, b), fullgraph=True),
        leaf(xp),
        leaf(xp, [[1.0], [2.0]], xp.float64),
    )


def case_function_forward_is_guarded(xp):
    """A closure value that a captured forward reads is checked on each call."""
    k = 2

    def forward(ctx, x):
        ctx.k = k
        return x * k

    op = function(xp, forward, lambda ctx, g: g * ctx.k)
    f = xp.compile(lambda x: op(x) + 1, fullgraph=True)
    first = vjp(xp, f, leaf(xp))
    k = 7
    return first, vjp(xp, f, leaf(xp))


# ---- custom Functions that are unsound to capture: the result must still be eager's ----


def case_backward_reads_strides(xp):
    """A backward that reads its gradient's strides sees the real ones."""
    op = function(xp, lambda ctx, x: x * 2, lambda ctx, g: g * (10 * g.stride(0) + g.stride(1)))
    f, x = xp.compile(lambda x: op(x + 1)), grid(xp, 2, 3)
    return [
        xp.autograd.grad(f(x), x, v)
        for v in (xp.ones(2, 3), xp.ones(3, 2).t(), xp.ones(()).expand(2, 3))
    ]


def case_backward_reads_closure_late(xp):
    """backward reads a closure cell when it runs, not when forward ran."""
    k = 2.0
    op = function(xp, lambda ctx, x: x + 1, lambda ctx, g: g * k)
    f, x, found = xp.compile(lambda x: op(x * 3)), leaf(xp), []
    for later in (2.0, 5.0, -1.0):
        y = f(x)
        k = later
        found.append(xp.autograd.grad(y.sum(), x))
    return found


def case_function_side_effects(xp):
    """Side effects in forward and backward happen once per real call, at the right time."""
    log = []

    def forward(ctx, x):
        log.append("forward")
        return x * 2

    def backward(ctx, g):
        log.append(["backward", g.clone()])
        return g * 2

    op = function(xp, forward, backward)
    f = xp.compile(lambda x: op(x).sin())
    for _ in range(2):
        y = f(leaf(xp))
        log.append("between")
        y.sum().backward()
    return log


def case_backward_branches_on_values(xp):
    """A backward may branch on the values of its gradient."""
    op = function(
        xp, lambda ctx, x: x * 1, lambda ctx, g: g / g.abs().max() if g.abs().max() > 1 else g
    )
    f, x = xp.compile(lambda x: op(x * x)), leaf(xp)
    return [xp.autograd.grad(f(x), x, const(xp, v)) for v in ([0.1, 0.2, 0.3], [1.0, -8.0, 2.0])]


def case_function_without_materializing(xp):
    """set_materialize_grads(False) still gives None for an output that the caller did not use."""

    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    def backward(ctx, g, h):
        return g * 100 if h is None else h * 1000 if g is None else g + h

    op = function(xp, forward, backward)
    f, x = xp.compile(lambda x: op(x + 1)), leaf(xp)
    return [
        xp.autograd.grad(pick(*f(x)).sum(), x)
        for pick in (lambda a, b: a, lambda a, b: b, lambda a, b: a + b)
    ]


# ---- the engine around a compiled region ----


def case_edges_around_a_region(xp):
    """Edges of a compiled function's input and output work as an input and as a root."""
    x = leaf(xp)
    h = x * 2
    before, after = edge(xp, h), edge(xp, xp.compile(lambda t: t.sin() * t, fullgraph=True)(h))
    del h
    return xp.autograd.grad(after, [before, x], const(xp, [1.0, 2.0, 3.0]))


def case_split_backward_through_a_region(xp):
    """Input and weight gradients of a compiled region can be taken in separate passes."""
    x, w, v = grid(xp, 2, 3), grid(xp, 3, 2, phase=1), grid(xp, 2, 2, grad=False)
    root = edge(xp, xp.compile(lambda x, w: (x @ w).tanh() * 2, fullgraph=True)(x, w))
    xp.autograd.backward(root, v, inputs=[x], retain_graph=True)
    early = snap(x.grad), w.grad
    xp.autograd.backward(root, v, inputs=[w])
    return early, x.grad, w.grad


def case_unused_output_leaves_grad_none(xp):
    """An input that feeds only an unused output keeps .grad None."""
    a, b = leaf(xp), grid(xp, 3)
    xp.compile(lambda a, b: (a.sin(), b.cos()), fullgraph=True)(a, b)[0].sum().backward()
    return a.grad, b.grad


def case_outputs_that_need_no_grad(xp):
    """Detached, integer and constant-only outputs do not require grad, and an unused input gets None."""
    f = xp.compile(lambda x, c, spare: (x * c, x.detach() * 2, x.argmax(), c + 1), fullgraph=True)
    result = vjp(xp, f, leaf(xp), grid(xp, 3, grad=False), leaf(xp))
    return result, [t.requires_grad for t in result["out"]]


def case_double_backward(xp):
    """A compiled function can be differentiated twice."""
    x, w = grid(xp, 2, 3), grid(xp, 3, 2, phase=1)
    y = xp.compile(lambda x, w: (x @ w).tanh().sum(), fullgraph=True)(x, w)
    (g,) = xp.autograd.grad(y, x, create_graph=True)
    return g, xp.autograd.grad((g * g).sum(), [x, w])


def case_retain_graph_after_plain_use(xp):
    """retain_graph works on any call, also after a call that did not use it, and a freed graph is an error."""
    f, x = xp.compile(lambda x: ((x @ x).tanh() @ x).exp().sum(), fullgraph=True), grid(xp, 2, 2)
    found = [xp.autograd.grad(f(x), x)]
    y = f(x)
    found += [xp.autograd.grad(y, x, retain_graph=keep) for keep in (True, True, False)]
    return found, attempt(xp.autograd.grad, y, x)


def case_calls_keep_their_own_state(xp):
    """Several forwards, of different sizes, can be waiting for backward at once."""
    f = xp.compile(lambda x: (x.exp() * x).mean(), fullgraph=True, dynamic=True)
    xs = [grid(xp, n, phase=i) for i, n in enumerate((3, 5, 3))]
    ys = [f(x) for x in xs]
    return ys, [xp.autograd.grad(ys[i], xs[i]) for i in (1, 0, 2)]


def case_saved_input_version_check(xp):
    """Changing an input that the compiled backward needs makes backward fail."""
    h = leaf(xp) * 1
    y = xp.compile(lambda t: t.sin(), fullgraph=True)(h)
    h.mul_(2)
    return attempt(y.sum().backward)


def case_hook_on_an_intermediate(xp):
    """A hook registered inside the function changes the gradient."""

    def f(x):
        h = x * x
        h.register_hook(lambda g: g * 10)
        return h.sin() + x

    compiled = xp.compile(f)
    return [vjp(xp, compiled, grid(xp, 3, phase=p)) for p in (0, 1)]


def case_grad_mode_inside_and_outside(xp):
    """A no_grad block inside is honoured, and so is the grad mode of each call."""

    def f(x):
        with xp.no_grad():
            scale = x * 2
        return x * scale

    compiled, x = xp.compile(f, fullgraph=True), leaf(xp)
    with xp.no_grad():
        before = compiled(x).requires_grad
    middle = vjp(xp, compiled, x)
    with xp.no_grad():
        return before, middle, compiled(x).requires_grad


# ---- mutation and aliasing ----


def case_input_mutation(xp):
    """An in-place change to an input reaches the caller, with its history."""

    def f(t, w):
        t.mul_(w)
        return t + 1

    x, w = leaf(xp), grid(xp, 3)
    h = x + 1
    out = xp.compile(f, fullgraph=True)(h, w)
    return h, out, xp.autograd.grad((h * h + out).sum(), [x, w])


def case_inputs_start_to_overlap(xp):
    """A function compiled for separate inputs is still right when they overlap or are the same tensor."""

    def f(a, b):
        a.add_(10)
        return a * b

    compiled, base, same = xp.compile(f), xp.arange(5.0), xp.arange(3.0)
    return (
        compiled(xp.arange(3.0), xp.ones(3)),
        compiled(base[:3], base[1:4]),
        base,
        compiled(same, same),
        same,
    )


def case_outputs_alias_inputs(xp):
    """An output that is an input is that object, and one that is a view shares its memory."""
    x = xp.zeros(2, 2)
    same, row, fresh = xp.compile(lambda t: (t, t.t()[1], t.clone()), fullgraph=True)(x)
    row.add_(5)
    return same is x, x, fresh


def case_neutral_ops_still_copy(xp):
    """x + 0, x * 1 and their kind are new tensors, so changing them leaves x alone."""
    x = xp.arange(3.0)
    outs = xp.compile(lambda t: (t + 0, t * 1, t / 1.0, t**1, xp.cat([t])), fullgraph=True)(x)
    for i, out in enumerate(outs):
        out.add_(i + 1)
    return x, outs


def case_views_and_inplace_inside(xp):
    """In-place writes through views of an intermediate are captured with the right values and gradients."""

    def f(x):
        y = x * 1
        row = y[1]
        y[:, 0] = x[:, 2] * 5
        y.t()[1].add_(1)
        return y, row * row

    return vjp(xp, xp.compile(f, fullgraph=True), grid(xp, 2, 3))


# ---- what a cached graph depends on ----


def case_globals_change(xp):
    """Rebinding a global number or a global function takes effect on the next call."""
    global SCALE, activation
    f, x = xp.compile(lambda t: activation(t) * SCALE, fullgraph=True), leaf(xp)
    found = [vjp(xp, f, x)]
    SCALE = -3.0
    found.append(vjp(xp, f, x))
    activation = xp.cos
    return found + [vjp(xp, f, x)]


def case_closures_change(xp):
    """A rebound cell, a changed captured tensor and a changed captured list all take effect."""
    bias, steps, x = xp.ones(3), [2], xp.arange(3.0)
    f = xp.compile(lambda t: t * sum(steps) + bias, fullgraph=True)
    found = [f(x)]
    bias.mul_(4)
    found.append(f(x))
    bias = xp.zeros(3)
    found.append(f(x))
    steps.append(5)
    return found + [f(x)]


def case_module_attributes_change(xp):
    """A changed attribute, parameter or submodule takes effect on the next call."""

    class Net(xp.nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.act, self.gain = (
                xp.nn.Parameter(const(xp, [1.0, 2.0, -3.0])),
                xp.nn.ReLU(),
                2,
            )

        def forward(self, x):
            return self.act(x * self.w) * self.gain

    net, x = Net(), leaf(xp)
    f = xp.compile(net, fullgraph=True)
    found = [f(x)]
    for name, value in (("gain", 5), ("w", xp.nn.Parameter(xp.ones(3))), ("act", xp.nn.Tanh())):
        setattr(net, name, value)
        found.append(f(x))
    return found, xp.autograd.grad(found[-1].sum(), net.w)


def case_train_and_eval(xp):
    """Batch norm updates its buffers once per training call and uses them in eval."""
    norm = xp.nn.BatchNorm1d(2)
    f = xp.compile(lambda x: norm(x), fullgraph=True)
    found = [f(grid(xp, 4, 2, phase=p)) for p in (0, 1)]
    norm.eval()
    return (
        found,
        vjp(xp, f, grid(xp, 4, 2)),
        norm.running_mean,
        norm.running_var,
        norm.num_batches_tracked,
    )


def case_scalar_arguments(xp):
    """Equal scalars of different types, and new values of one type, each give their own result."""
    f, x = xp.compile(lambda t, k: t * k, fullgraph=True), const(xp, [True, False])
    return [f(x, k) for k in (1, 1.0, True, 2, 2.5)]


def case_shapes_change(xp):
    """Sizes may change between calls, including to 1 and 0, whatever dynamic says."""
    found = []
    for dynamic, f in (
        (None, lambda x, b: (x + b).sum(0) * x.shape[0]),
        (True, lambda x, b: (x * b).sum(0) + x.shape[0]),
    ):
        compiled = xp.compile(f, fullgraph=True, dynamic=dynamic)
        found += [
            vjp(xp, compiled, grid(xp, n, 2), grid(xp, m, 2, phase=1))
            for n, m in ((3, 3), (4, 4), (4, 1), (1, 1), (0, 1))
        ]
    return found


def case_strided_inputs(xp):
    """Transposed, sliced and expanded inputs of one shape each give the right result."""
    f, big = xp.compile(lambda x: x.reshape(-1)[1:] * x.sum(1)[0], fullgraph=True), grid(xp, 4, 6)
    return [
        vjp(xp, f, x)
        for x in (grid(xp, 2, 3), grid(xp, 3, 2).t(), big[1:3, 1::2], grid(xp, 3).expand(2, 3))
    ]


# ---- Python around the tensors ----


def case_data_dependent_branch(xp):
    """A branch on a tensor's value is decided on each call."""
    f = xp.compile(lambda x: x.exp() if (x * 2).sum() > 0 else x * x)
    return [vjp(xp, f, leaf(xp, v)) for v in ([1.0, 2.0], [-1.0, -2.0], [0.5, 0.0])]


def case_data_dependent_loop_and_item(xp):
    """A loop on a tensor's value and a number from .item() follow each call's data."""

    def f(x):
        steps = 0
        while x.abs().sum() < 20:
            x, steps = x * 2, steps + 1
        return x / x.max().item(), steps

    compiled = xp.compile(f)
    return [vjp(xp, compiled, leaf(xp, v)) for v in ([1.0, 2.0], [8.0, 7.0], [30.0, 1.0])]


def case_python_side_effects(xp):
    """print, list.append and a nonlocal counter act once per call."""
    kept, calls, text = [], 0, io.StringIO()

    def f(x):
        nonlocal calls
        calls += 1
        kept.append(x * 2)
        print("call", calls)
        return x + calls

    compiled = xp.compile(f)
    with contextlib.redirect_stdout(text):
        outs = [compiled(xp.ones(2) * k) for k in (1, 2, 3)]
    return outs, kept, calls, text.getvalue()


def case_containers_and_keywords(xp):
    """Nested containers, keywords and defaults go in, and nested containers with plain values come out."""

    def f(batch, *rest, gain=2, shift=None):
        y = batch["x"] * gain + sum(batch["more"]) + len(rest)
        return {"y": y if shift is None else y + shift, "info": (None, "ok", [y.shape[0], y.sum()])}

    compiled, x = xp.compile(f, fullgraph=True), xp.arange(3.0)
    return compiled({"x": x, "more": [x]}), compiled(
        {"more": (x, x * 3), "x": x + 1}, 0, shift=x, gain=5
    )


def case_exceptions(xp):
    """An exception keeps its class, earlier mutation stays done, later mutation does not happen, and calls go on."""

    def f(x, fail):
        x.add_(1)
        if fail:
            raise KeyError("asked to fail")
        return x.mul_(10) + 0

    compiled, x = xp.compile(f), xp.zeros(2)
    return [(attempt(compiled, x, fail), snap(x)) for fail in (True, False, True)]


def case_training_loop(xp):
    """A compiled model trains as the eager one does."""
    net = xp.nn.Sequential(xp.nn.Linear(3, 4), xp.nn.Tanh(), xp.nn.Linear(4, 2))
    with xp.no_grad():
        for i, p in enumerate(net.parameters()):
            p.copy_(grid(xp, *p.shape, phase=i))
    loss_of = xp.compile(lambda x, y: xp.nn.functional.cross_entropy(net(x), y), fullgraph=True)
    optimizer, losses = xp.optim.SGD(net.parameters(), lr=0.1, momentum=0.5), []
    for step in range(4):
        optimizer.zero_grad()
        losses.append(loss_of(grid(xp, 4, 3, phase=step, grad=False), const(xp, [0, 1, 1, 0])))
        losses[-1].backward()
        optimizer.step()
    return losses, list(net.parameters())


def case_multi_grad_hook_on_an_unused_output(xp):
    """A multi-grad hook fires though one of its tensors, from the same call, gets no gradient."""
    outputs, log = xp.compile(lambda t: (t.sin(), t.cos()), fullgraph=True)(leaf(xp)), []
    xp.autograd.graph.register_multi_grad_hook(outputs, log.append)
    outputs[0].sum().backward()
    return log
