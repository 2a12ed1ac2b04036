"""Versions, `.data`, changes of shape or history in place, and views made with gradients off."""

from kit import attempt, grid, leaf


def gradient_after(xp, make, change):
    """Of `w * x`, where `change(source, x)` comes between forward and backward."""
    w, source = leaf(xp), grid(xp, 3, grad=False)
    x = make(source)
    loss = (w * x).sum()
    change(source, x)
    return attempt(xp.autograd.grad, loss, w)


def case_data_has_a_version_of_its_own(xp):
    """A write to a saved `.data`, or to a view of it, is seen. One through another `.data` is not."""
    changes = (
        lambda source, x: x.mul_(2),
        lambda source, x: x[1:].zero_(),
        lambda source, x: x.detach().add_(1),
        lambda source, x: x.data.mul_(2),
        lambda source, x: source.mul_(2),
    )
    return [gradient_after(xp, lambda source: source.data, change) for change in changes]


def case_the_version_stays_with_a_tensor_that_gets_other_data(xp):
    x, other = xp.zeros(2).add_(1).add_(1), xp.ones(3)
    x.data = other
    seen = [x._version]
    other.add_(1)
    seen += x._version, other._version
    x[0].add_(1)
    return *seen, x._version, other._version


def case_a_write_after_new_data_is_seen(xp):
    def change(source, x):
        x.data = xp.ones(3)
        x.add_(1)

    return gradient_after(xp, lambda source: source, change)


def case_a_change_of_shape_is_a_write(xp):
    changes = (
        lambda x: x.resize_(2, 3),
        lambda x: x.resize_(7),
        lambda x: x.resize_(2),
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0),
    )
    saved = gradient_after(xp, lambda source: source, lambda source, x: x.unsqueeze_(0))
    return saved, [change(xp.zeros(2, 3))._version for change in changes]


def case_a_saved_input_may_not_be_detached_in_place(xp):
    """A saved result may, and so may a base, whose views keep their histories."""
    x = leaf(xp)
    h, result, base = x * 2, x.exp(), x * 3
    y, z, view = h.cos().sum(), result.sum(), base[1:]
    for tensor in (h, result, base):
        tensor.detach_()
    return [attempt(xp.autograd.grad, loss, x) for loss in (y, z, view.sum())]


def case_a_view_made_with_gradients_off_shows_its_base_s_flag(xp):
    """It is a leaf that gets no gradient, and cannot be changed with gradients on."""
    seen = []
    for mode in (xp.no_grad, xp.inference_mode):
        x = grid(xp, 2, 3)
        for base in (x, x * 2, x.detach()):
            with mode():
                view = base[:1]
            seen += view.requires_grad, view.is_leaf, view.grad_fn is None, view[0].requires_grad
            seen += xp.autograd.grad((x + view).sum(), x)
            seen += [attempt(change, view) for change in (xp.relu_, xp.Tensor.t_)]
    return seen


def case_a_view_of_an_inference_tensor_does_not_require_grad(xp):
    with xp.inference_mode():
        x = leaf(xp)
        inside = x[1:]
    return x.requires_grad, inside.requires_grad, x[1:].requires_grad, x[1:].is_inference()
