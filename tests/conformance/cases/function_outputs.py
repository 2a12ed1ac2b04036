"""What a Function may return and keep: views, repeats, dirty arguments and its ctx."""

import weakref

from kit import attempt, const, function, grid, leaf, snap, vjp


def scaling_in_place(xp, factor):
    def forward(ctx, t):
        ctx.mark_dirty(t)
        return t.mul_(factor)

    return function(xp, forward, lambda ctx, g: g * factor * 10)


def case_returning_a_view(xp):
    """A returned view has the Function's backward, and neither it nor its base may change in place."""
    first = function(xp, lambda ctx, t: t[0], lambda ctx, g: g.expand(2, 3) * 5)
    base = grid(xp, 2, 3) * 1
    row = first(base)
    found = vjp(xp, first, grid(xp, 2, 3)), attempt(row.add_, 1)
    base.add_(1)
    return found, attempt(row.sum)


def case_returning_a_tensor_twice(xp):
    """A new tensor returned twice is one object, whose gradient comes in the last slot."""
    seen = []

    def backward(ctx, g, h):
        seen.append([snap(g), snap(h)])
        return g + h

    x = leaf(xp)
    a, b = function(xp, lambda ctx, t: (t * 2,) * 2, backward)(x)
    (a + b * 10).sum().backward()
    c, d = function(xp, lambda ctx, t: (t, t), backward)(x)
    (c + d * 10).sum().backward()
    return a is b, c is d, seen, x.grad


def case_returning_a_constant_argument(xp):
    """A returned argument that needs no gradient stays so itself, though the output has a history."""
    c = const(xp, [1.0, 2.0, 3.0])
    op = function(xp, lambda ctx, t, u: u, lambda ctx, g: (g * 3, None))
    with xp.no_grad():
        quiet = op(c, c)
    return vjp(xp, op, leaf(xp), c), c.requires_grad, quiet is c


def case_output_can_change_in_place(xp):
    """A new output may be changed in place, unless backward needs it."""

    def forward(ctx, t, save):
        out = t.exp()
        ctx.save_for_backward(out if save else out.clone())
        return out

    op = function(xp, forward, lambda ctx, g: (g * ctx.saved_tensors[0], None))
    return [attempt(vjp, xp, lambda x, s: op(x, s).mul_(2), leaf(xp), s) for s in (False, True)]


def case_dirty_view(xp):
    """A dirty view changes its base's history."""

    def run(x):
        base = x * 1
        row = base[1]
        assert scaling_in_place(xp, 2)(row) is row
        return base, row * 3

    return vjp(xp, run, grid(xp, 2, 3)), attempt(scaling_in_place(xp, 2), leaf(xp)[:2])


def case_dirty_constant(xp):
    """A dirty argument that needed no gradient gets a history, and may be saved."""

    def forward(ctx, out, t):
        ctx.mark_dirty(out)
        ctx.save_for_backward(out.add_(t).exp_())
        return out

    op, x, out = (
        function(xp, forward, lambda ctx, g: (None, g * ctx.saved_tensors[0])),
        leaf(xp),
        xp.zeros(3),
    )
    (g,) = xp.autograd.grad(op(out, x).sum(), x, create_graph=True)
    return out.requires_grad, g, xp.autograd.grad(g.sum(), x)


def case_dirty_must_be_returned(xp):
    """Marking a tensor as dirty without returning it is an error."""

    def forward(ctx, t):
        ctx.mark_dirty(t)
        return t.add_(1) * 1

    return attempt(function(xp, forward, lambda ctx, g: g), leaf(xp) * 1)


def case_dirty_counts_as_a_write(xp):
    """mark_dirty counts a write that autograd did not see, with gradients off too."""

    def forward(ctx, t):
        ctx.mark_dirty(t)
        t.data.add_(1)
        return t

    x, c = leaf(xp), xp.ones(3)
    y = x * c
    return function(xp, forward, lambda ctx, g: g)(c) is c, attempt(y.sum().backward)


def case_dirty_leaf_without_gradients(xp):
    """Under no_grad a leaf may be dirty, and goes on requiring grad."""
    x = leaf(xp)
    with xp.no_grad():
        y = scaling_in_place(xp, 2)(x)
    return x, x.requires_grad, x.is_leaf, y.requires_grad, y is x


def case_non_differentiable_argument(xp):
    """An argument returned as non-differentiable is detached, and itself unchanged."""

    def forward(ctx, t):
        ctx.mark_non_differentiable(t)
        return t, t * 2, t.argmax()

    x, seen = leaf(xp), []
    outputs = function(xp, forward, lambda ctx, *gs: seen.append(gs) or gs[1])(x)
    outputs[1].sum().backward()
    return [(y.requires_grad, y.output_nr) for y in outputs], x.requires_grad, seen


def case_saved_tensors_outside_backward(xp):
    """Saved tensors can be read from the node or the ctx, with their history, until they are freed."""
    contexts = []

    def forward(ctx, t):
        contexts.append(ctx)
        out, inner = t.exp(), t * 2
        ctx.save_for_backward(t, out, inner)
        ctx.note = "kept"
        return out

    x = leaf(xp)
    y = function(xp, forward, lambda ctx, g: g)(x)
    with xp.no_grad():
        saved = y.grad_fn.saved_tensors
    found = saved, saved[0] is x, saved[1].grad_fn is y.grad_fn, saved[2].requires_grad
    through_ctx = contexts[0].saved_tensors
    y.sum().backward()
    return found, through_ctx, y.grad_fn.note, attempt(lambda: contexts[0].saved_tensors)


def case_second_derivative_through_outputs(xp):
    """An output that was saved, or put on ctx, leads back through the Function."""

    def saving(ctx, t):
        ctx.save_for_backward(out := t.exp())
        return out

    def keeping(ctx, t):
        ctx.out = t.exp()
        return ctx.out

    x, found = leaf(xp), []
    for op in (
        function(xp, saving, lambda ctx, g: g * ctx.saved_tensors[0]),
        function(xp, keeping, lambda ctx, g: g * ctx.out),
    ):
        (g,) = xp.autograd.grad((op(x) * x).sum(), x, create_graph=True)
        found.append(xp.autograd.grad(g.sum(), x))
    return found


def case_saved_output_makes_no_cycle(xp):
    """A Function that saved its output goes, with its ctx, as soon as that output does."""

    class Note:
        pass

    refs = []

    def forward(ctx, t):
        ctx.note = Note()
        refs.append(weakref.ref(ctx.note))
        ctx.save_for_backward(out := t.exp())
        return out

    y = function(xp, forward, lambda ctx, g: g * ctx.saved_tensors[0])(leaf(xp))
    y.sum().backward(retain_graph=True)
    held = refs[0]() is not None
    del y
    return held, refs[0]() is None


def case_only_tensors_have_edges(xp):
    """A Function's node is named after it, and has an edge for each tensor argument."""
    op = function(xp, lambda ctx, k, a, b: a * b * k, lambda ctx, g: (None, g, g))
    y, seen = op(2, xp.ones(3), leaf(xp)), []
    y.grad_fn.register_hook(lambda gi, go: seen.append(len(gi)))
    y.sum().backward()
    names = [node and node.name().split(":")[-1] for node, _ in y.grad_fn.next_functions]
    return y.grad_fn.name(), type(y.grad_fn).__name__, names, seen


def case_bad_results_of_backward(xp):
    """A gradient for a non-tensor, or one that is no tensor, is an error; one that is not needed is dropped."""
    backwards = (
        lambda ctx, g: (g, g, None),
        lambda ctx, g: (1.0, None, None),
        lambda ctx, g: (g, None, xp.ones(7)),
        lambda ctx, g: (g.long(), None, None),
    )
    return [
        attempt(vjp, xp, function(xp, lambda ctx, a, k, c: a * k, b), leaf(xp), 2, xp.ones(3))
        for b in backwards
    ]


def case_saving_what_is_no_tensor(xp):
    """Only tensors and None can be saved, which matters only if there will be a backward."""
    op = function(xp, lambda ctx, t: ctx.save_for_backward(3) or t * 2, lambda ctx, g: g)
    return attempt(op, leaf(xp)), attempt(op, xp.ones(1))


def case_tensors_in_containers(xp):
    """Tensors inside a list are not followed, going in or coming out."""
    op = function(xp, lambda ctx, t, more: (t * more[0], [t * 2]), lambda ctx, g, _: (g, None))
    x, w = leaf(xp), leaf(xp)
    y, rest = op(x, [w])
    y.sum().backward()
    return x.grad, w.grad, rest[0].requires_grad


def case_missing_methods(xp):
    """A Function without backward fails only when it is differentiated; vjp may stand for backward."""

    class Bare(xp.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            return t * 2

    class Renamed(Bare):
        @staticmethod
        def vjp(ctx, g):
            return g * 9

    return attempt(vjp, xp, Bare.apply, leaf(xp)), vjp(xp, Renamed.apply, leaf(xp))


def case_keywords_and_defaults(xp):
    """apply takes keywords, and with setup_context the defaults count as arguments."""

    class Scale(xp.autograd.Function):
        @staticmethod
        def forward(t, k=3):
            return t * k

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.k = inputs[1]

        @staticmethod
        def backward(ctx, g):
            return g * ctx.k, None

    old = function(xp, lambda ctx, t, k=3: t * k, lambda ctx, g: (g, None))
    calls = Scale.apply, lambda x: Scale.apply(x, k=5), old, lambda x: old(x, k=5)
    return [attempt(vjp, xp, call, leaf(xp)) for call in calls]


def case_error_in_forward(xp):
    """An error in forward leaves grad mode as it was."""
    return attempt(function(xp, lambda ctx, t: {}[0], None), leaf(xp)), xp.is_grad_enabled()


def case_needs_input_grad_without_gradients(xp):
    """Under no_grad, needs_input_grad still says which arguments require grad."""
    seen = []
    op = function(xp, lambda ctx, t, k: seen.append(ctx.needs_input_grad) or t * k, None)
    with xp.no_grad():
        op(leaf(xp), 2)
    return seen


def case_zero_dimensional_and_empty(xp):
    """Zeros are made for unused outputs of any shape and dtype."""
    seen = []
    op = function(
        xp,
        lambda ctx, t: (t * 2, t.sum().double(), t[:0] * 1, t > 0),
        lambda ctx, *gs: seen.append(gs) or gs[0],
    )
    op(leaf(xp))[0].sum().backward()
    return seen


def case_dirty_view_is_the_only_output(xp):
    """A Function that changes a view in place may return no other tensor."""
    op = function(xp, lambda ctx, t: ctx.mark_dirty(t) or (t.add_(1), t * 2), None)
    return attempt(op, (leaf(xp) * 1)[:2])
