"""Custom autograd.Function, run eagerly."""

from kit import attempt, const, function, grid, leaf, tracked, vjp


def cube(xp):
    class Cube(xp.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return 3 * x * x * g

    return Cube.apply


def case_backward_replaces_the_true_derivative(xp):
    """The gradient is what backward says, whatever forward computed."""
    return vjp(xp, function(xp, lambda ctx, x: x.floor(), lambda ctx, g: -7 * g), leaf(xp))


def case_save_for_backward(xp):
    """Saved tensors come back in order, with None kept, and plain values ride on ctx."""

    def forward(ctx, a, b, k):
        ctx.save_for_backward(b, None, a)
        ctx.k = k
        return a * b * k

    def backward(ctx, g):
        b, nothing, a = ctx.saved_tensors
        return g * b * ctx.k, g * a * ctx.k, nothing

    return vjp(xp, function(xp, forward, backward), leaf(xp), grid(xp, 3), 4)


def case_setup_context(xp):
    """With setup_context, forward takes no ctx and setup_context gets the inputs and the output."""

    class ScaledExp(xp.autograd.Function):
        @staticmethod
        def forward(x, k):
            return (x * k).exp()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.k = inputs[1]
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0] * ctx.k, None

    return vjp(xp, ScaledExp.apply, leaf(xp), 0.5)


def case_grad_mode_inside(xp):
    """Grad mode is off in forward, and in backward it follows create_graph."""
    seen = []

    def forward(ctx, x):
        seen.append([xp.is_grad_enabled(), (x * 2).requires_grad])
        return x * 2

    def backward(ctx, g):
        seen.append(xp.is_grad_enabled())
        return g * 2

    x = leaf(xp)
    for create_graph in (False, True):
        xp.autograd.grad(function(xp, forward, backward)(x).sum(), x, create_graph=create_graph)
    return seen


def case_no_node_when_nothing_requires_grad(xp):
    """No node is made under no_grad or when no argument requires grad."""
    with xp.no_grad():
        quiet = cube(xp)(leaf(xp))
    return [
        (y, y.requires_grad, y.grad_fn is None)
        for y in (quiet, cube(xp)(const(xp, [2.0])), cube(xp)(leaf(xp)))
    ]


def case_returning_the_input(xp):
    """Returning an argument unchanged gives a new tensor with the Function's backward; the argument stays a leaf."""
    x = leaf(xp)
    y = function(xp, lambda ctx, t: t, lambda ctx, g: -g)(x)
    y.sum().backward()
    return y is x, x.is_leaf, y.is_leaf, x.grad


def case_mark_dirty(xp):
    """A dirty argument is returned as the same object with a new history; a leaf that requires grad is refused."""

    def forward(ctx, t):
        ctx.mark_dirty(t)
        return t.mul_(3)

    triple_, x = function(xp, forward, lambda ctx, g: g * 30), leaf(xp)
    h = x + 1
    same = triple_(h) is h
    h.sum().backward()
    return same, h, x.grad, attempt(triple_, leaf(xp))


def case_once_differentiable(xp):
    """A once_differentiable backward works once, and backward through its result is an error."""
    backward = xp.autograd.function.once_differentiable(lambda ctx, g: g * 2)
    x = leaf(xp)
    (g,) = xp.autograd.grad(
        (function(xp, lambda ctx, t: t * 2, backward)(x) ** 2).sum(), x, create_graph=True
    )
    return g, attempt(g.sum().backward)


def case_wrong_number_of_grads(xp):
    """Too few or too many gradients is an error, except that extra Nones are dropped."""
    backwards = (lambda ctx, g: g, lambda ctx, g: (g, g, g), lambda ctx, g: (g, g, None))
    return [
        attempt(vjp, xp, function(xp, lambda ctx, a, b: a + b, b), leaf(xp), leaf(xp))
        for b in backwards
    ]


def case_wrong_shape_of_grad(xp):
    """A gradient whose shape the input does not broadcast to is an error."""
    return [
        attempt(
            vjp,
            xp,
            function(xp, lambda ctx, t: t * 1, lambda ctx, g, s=shape: xp.ones(s)),
            grid(xp, 2, 3),
        )
        for shape in ((3, 2), (3,), (6,), ())
    ]


def case_returned_grad_is_summed_to_shape(xp):
    """A gradient in the broadcast shape is summed down to the input's shape."""
    add = function(xp, lambda ctx, a, b, c: a + b + c, lambda ctx, g: (g, g, g))
    return vjp(xp, add, grid(xp, 2, 1), grid(xp, 3), leaf(xp, 1.0))


def case_returned_grad_is_cast(xp):
    """A returned gradient is cast to the input's dtype."""
    return [
        vjp(
            xp,
            function(xp, lambda ctx, t: t * 1, lambda ctx, g, d=other: g.to(d) * 0.5),
            leaf(xp, dtype=own),
        )
        for own, other in ((xp.float32, xp.float64), (xp.float64, xp.float16))
    ]


def case_incoming_grad_has_output_dtype(xp):
    """The gradient handed to backward always has the dtype of the output."""
    seen = []

    def backward(ctx, g):
        seen.append(g.clone())
        return g

    y = function(xp, lambda ctx, t: t.to(xp.float64), backward)(leaf(xp))
    y.backward(xp.ones(3, dtype=xp.float16))
    return seen


def case_saved_tensor_version_check(xp):
    """Changing a saved tensor in place makes backward fail."""
    h = leaf(xp) * 1
    y = cube(xp)(h)
    h.add_(1)
    return attempt(y.sum().backward)


def case_saved_tensors_are_released(xp):
    """Saved tensors outlive a retained backward, are freed by a plain one, and then cannot be used."""

    def forward(ctx, a, b):
        ctx.save_for_backward(b)
        return a * b

    x, (c, alive) = leaf(xp), tracked(xp, [1, 2, 3])
    loss = function(xp, forward, lambda ctx, g: (g * ctx.saved_tensors[0], None))(x, c).sum()
    del c
    loss.backward(retain_graph=True)
    retained = alive()
    loss.backward()
    return retained, alive(), attempt(loss.backward), x.grad


def case_reentrant_backward(xp):
    """backward may run autograd itself."""

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() * x

    def backward(ctx, g):
        with xp.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            (x.sin() * x).backward(g)
        return x.grad

    f = function(xp, forward, backward)
    return vjp(xp, lambda x: f(f(x * 2)) + x, leaf(xp))


def case_gradcheck(xp):
    """gradcheck and gradgradcheck accept a right backward, and gradcheck rejects a wrong one."""
    x = leaf(xp, dtype=xp.float64)
    wrong = function(xp, lambda ctx, t: t * 2, lambda ctx, g: g * 2.1)
    return (
        xp.autograd.gradcheck(cube(xp), (x,)),
        xp.autograd.gradgradcheck(cube(xp), (x,)),
        xp.autograd.gradcheck(wrong, (x,), raise_exception=False),
        attempt(xp.autograd.gradcheck, wrong, (x,)),
    )


def case_backward_and_vjp_exclude_each_other(xp):
    """Either name serves. With both, the forward runs and the backward is an error."""
    seen = []
    for names in (["vjp"], ["backward", "vjp"]):
        members = {name: staticmethod(lambda ctx, g: g * 4) for name in names}
        members["forward"] = staticmethod(lambda ctx, t: t + 1)
        x = leaf(xp)
        y = type("Named", (xp.autograd.Function,), members).apply(x)
        seen += y, attempt(xp.autograd.grad, y.sum(), x)
    return seen
