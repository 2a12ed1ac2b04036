"""Views, in-place ops, version checks, `.data`, and changes to what a tensor is."""

from kit import attempt, blocked, const, edge, grid, leaf, vjp


def case_writes_through_each_kind_of_view(xp):
    """A write through any chain of views reaches the base's gradient, whatever the base's layout."""
    views = (
        lambda t: t.t()[1],
        lambda t: t[1:, ::2],
        lambda t: t.unsqueeze(0).transpose(0, 2)[1:].squeeze(2),
        lambda t: t[0, 1],
        lambda t: t[:0],
        lambda t: t.narrow(1, 1, 2).t(),
    )

    def write(view, x, w):
        base = x * 1
        view(base).mul_(w).sin_()
        return base * base

    bases = grid(xp, 3, 4), grid(xp, 4, 3).t()
    return [vjp(xp, write, view, x, leaf(xp, 1.5)) for view in views for x in bases]


def case_second_derivative_of_writes(xp):
    """Writes through views can be differentiated twice."""

    def write(x, w):
        base = x * x
        base[0].mul_(w)
        base[:, 1] = w[:2].exp()
        return base.view(-1)[1:].sin_()

    inputs = [t.detach().double().requires_grad_() for t in (grid(xp, 2, 3), leaf(xp))]
    return xp.autograd.gradcheck(write, inputs), xp.autograd.gradgradcheck(write, inputs)


def case_old_view_of_a_constant(xp):
    """A view taken before its base needed a gradient follows the base."""
    x, base = leaf(xp), xp.zeros(2, 3)
    column, row = base[:, 0], base[1]
    row.add_(x * x)
    return column.requires_grad, column.is_leaf, xp.autograd.grad(column.sum(), x)


def case_outputs_of_split_are_not_written(xp):
    """An output of split, chunk or unbind cannot be changed in place, nor used after its base was."""
    found = []
    for cut in (lambda t: t.split(1), lambda t: t.chunk(2), lambda t: t.unbind(0)):
        base = grid(xp, 2, 2) * 1
        piece = cut(base)[0]
        found += [attempt(piece.mul_, 2), attempt(piece[:1].mul_, 2)]
        base.mul_(2)
        found.append(attempt(piece.sum))
    return found


def case_outputs_of_split_without_gradients(xp):
    """Pieces of a constant may be changed in place."""
    base = xp.ones(4)
    a, b = base.split(2)
    a.mul_(3)
    return base, b


def case_view_made_without_gradients(xp):
    """A view made under no_grad cannot be changed outside it."""
    base = leaf(xp) * 1
    with xp.no_grad():
        view = base[:2]
    return attempt(view.mul_, 2), view.grad_fn is None, base


def case_expanded_tensor_is_not_written(xp):
    """A tensor whose elements share memory cannot be changed in place."""
    return attempt((leaf(xp) * 1).expand(2, 3).add_, 1), attempt(xp.ones(1).expand(3).mul_, 2)


def case_overwriting_gives_zeros(xp):
    """What copy_, fill_ and zero_ overwrite gets a gradient of zeros, and not None."""
    writes = (lambda h, w: h.copy_(w), lambda h, w: h.fill_(w[0]), lambda h, w: h.zero_())
    return [
        vjp(
            xp,
            lambda x, w, write=write: write(x * 1, w),
            grid(xp, 2, 3),
            leaf(xp, dtype=xp.float64),
        )
        for write in writes
    ]


def case_inplace_with_itself(xp):
    """An in-place sum may take its own tensor as the other operand."""
    return vjp(xp, lambda x: (h := x * x).add_(h).add_(h), leaf(xp))


def case_inplace_saves_its_result(xp):
    """An in-place op whose derivative needs its result is broken by the next one; others are not."""
    chains = (
        lambda h: h.relu_().add_(1),
        lambda h: h.exp_().mul_(2),
        lambda h: h.sin_().add_(1),
        lambda h: h.add_(1).relu_(),
        lambda h: h[1:].tanh_().mul_(2),
        lambda h: h[1:].sigmoid_(),
    )
    return [attempt(vjp, xp, lambda x, chain=chain: chain(x * 1), leaf(xp)) for chain in chains]


def case_inplace_operand_is_saved(xp):
    """The other operand of mul_ is saved, and checked."""
    x, c = leaf(xp), const(xp, [1.0, 2.0, 3.0])
    h = (x * 1).mul_(c)
    c.add_(1)
    return attempt(h.sum().backward)


def case_which_operands_are_checked(xp):
    """For each operator, exactly the tensors that its derivative needs may not change."""
    operators = (
        *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b),
        *(lambda a, b: a @ b, lambda a, b: xp.cat([a, b]), lambda a, b: xp.stack([a, b])),
        *(lambda a, b: a.exp(), lambda a, b: a.tanh(), lambda a, b: a.relu(), lambda a, b: a.abs()),
        *(lambda a, b: a.sigmoid(), lambda a, b: a.softmax(0), lambda a, b: a.log_softmax(0)),
        *(lambda a, b: a**2, lambda a, b: a.clamp(0, 1), lambda a, b: xp.maximum(a, b)),
        *(lambda a, b: a.sum(), lambda a, b: a.mean(0), lambda a, b: a.cumsum(0)),
        *(lambda a, b: xp.where(b > 0, a, b), lambda a, b: a.flip(0), lambda a, b: a.amax(0)),
    )

    def changed(operator, which):
        a, b = grid(xp, 2, 2) * 1, grid(xp, 2, 2, phase=1, grad=False)
        tensors = a, b, operator(a, b)
        with xp.no_grad():
            tensors[which].mul_(1)
        return attempt(tensors[2].sum().backward)

    return [[changed(operator, which) for which in range(3)] for operator in operators]


def case_error_though_no_gradient_arrives(xp):
    """A changed or freed tensor is an error even for a node that is sent None."""
    h = leaf(xp).exp()
    loss = blocked(xp, h).sum()
    loss.backward()
    return attempt(loss.backward)


def case_data_is_not_versioned(xp):
    """A write through .data is not seen by autograd, whose backward then uses the new values."""
    x = leaf(xp)
    y = x * x
    x.data.mul_(2)
    x.data[0] = 7.0
    y.sum().backward()
    return x, x.grad, x.data.requires_grad, x.is_leaf


def case_assigning_data(xp):
    """Assigning .data keeps the leaf and its hooks, with a new shape or dtype."""
    x, log = leaf(xp), []
    x.register_hook(log.append)
    old = x.sum()
    x.data = xp.ones(2, dtype=xp.float64)
    (x * x).sum().backward()
    return x, x.grad, log, old, attempt(setattr, x, "data", xp.arange(2))


def case_switching_requires_grad(xp):
    """Only a floating leaf can switch requires_grad, and one switched off gets nothing."""
    x, w = leaf(xp), leaf(xp)
    loss = (x * w).sum()
    w.requires_grad_(False)
    loss.backward()
    return (
        x.grad,
        w.grad,
        attempt((x * 2).requires_grad_, False),
        attempt((x * 2).requires_grad_, True),
        attempt(xp.arange(2).requires_grad_),
    )


def case_leaf_that_became_an_intermediate(xp):
    """A graph cannot accumulate into a leaf that has since been given a history."""
    x = leaf(xp)
    loss = (x + 1).sum()
    x.requires_grad_(False).add_(leaf(xp))
    return attempt(loss.backward)


def case_detach_in_place(xp):
    """detach_ makes a leaf, leaves earlier uses alone, and refuses a view."""
    x = leaf(xp)
    h = x * 2
    before = h * 3
    h.detach_().requires_grad_()
    (before + h * 5).sum().backward()
    return x.grad, h.grad, h.is_leaf, attempt((x * 2)[:1].detach_)


def case_view_as_a_leaf(xp):
    """A view of a constant can become a leaf, which shares memory and a version with its base."""
    base = xp.ones(2, 2)
    row = base[0].requires_grad_()
    (row * 2).sum().backward()
    loss = row.sin().sum()
    base.add_(1)
    return row, row.grad, base.requires_grad, attempt(loss.backward)


def case_edge_of_a_base_before_a_write(xp):
    """An edge of a base still means its old value after a write through a view."""
    base = grid(xp, 2, 2) * 1
    old = edge(xp, base)
    base[0].mul_(3)
    base[1, 1] = 0.0
    return xp.autograd.grad((base * 2).sum(), [old, base])


def case_refused_write_changes_nothing(xp):
    """An in-place op that is refused leaves values and history as they were."""
    x = leaf(xp)
    h = x.exp()
    refused = attempt(h.add_, xp.ones(2, 3)), attempt(x.__setitem__, 0, 1.0)
    return refused, x, xp.autograd.grad(h.sum(), x)


def case_integer_destination(xp):
    """A value copied into an integer tensor has no history there."""
    out = xp.zeros(3, dtype=xp.int64).copy_(leaf(xp))
    return out, out.requires_grad, attempt(out.add_, leaf(xp))


def case_advanced_assignment(xp):
    """Assignment through indices and masks is differentiated."""

    def assign(x, w):
        h = x * 1
        h[const(xp, [2, 0])] = w[:2]
        h[h < 0] = 0.5
        h[1:] += w[1:]
        return h

    return vjp(xp, assign, grid(xp, 3), leaf(xp))


def case_inference_tensors(xp):
    """A view of an inference tensor is one too; a view of a normal tensor, or a clone outside, is not."""
    normal = xp.ones(3)
    with xp.inference_mode():
        made, view = xp.ones(3), normal[:2]
        made.add_(1)
        with xp.inference_mode(False):
            inner = (leaf(xp) * 2).requires_grad, xp.ones(1).is_inference()
    tensors = made, view, made[:2], made.detach(), made.clone(), made + 1
    return [t.is_inference() for t in tensors], inner, attempt(made.requires_grad_)


def case_write_in_inference_mode_is_counted(xp):
    """Changing a normal tensor in inference mode still breaks a backward that needs it."""
    x = leaf(xp)
    y = x.sin()
    with xp.inference_mode():
        x.add_(1)
    return attempt(y.sum().backward), x.is_inference(), x.requires_grad


def case_saved_data_is_not_checked(xp):
    """Backward uses the new values if a saved .data has changed, or a saved tensor was given other data."""
    x, w = leaf(xp), leaf(xp)
    through_data = (w * x.data).sum()
    with xp.no_grad():
        x.add_(1)
    through_data.backward()
    squares = (x * x).sum()
    x.data = xp.ones(3)
    squares.backward()
    return w.grad, x.grad, x[1:][1:]._base is x, x._base
