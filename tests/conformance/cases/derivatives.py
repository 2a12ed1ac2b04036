"""The arguments of grad() and backward(), `autograd.functional`, and gradcheck."""

import threading

from kit import NAN, attempt, const, edge, function, grid, leaf, vjp


def pair(a, b):
    return (a * b).sin().sum(0), a.exp()


def scalar(a, b):
    return (a * b).sin().sum() * b.sum()


def case_seeds_are_checked(xp):
    """There is one gradient for each root: a tensor of its shape, or None for one element."""
    x = leaf(xp)
    seeds = [], [1.0], [None], xp.ones(1, 3), xp.ones(()), xp.arange(3)
    return [attempt(xp.autograd.grad, x * 2, x, seed) for seed in seeds]


def case_places_are_checked(xp):
    """Roots and inputs are tensors or edges."""
    x = leaf(xp)
    return attempt(xp.autograd.grad, x.sum(), [x, None]), attempt(x.sum().backward, inputs=[3])


def case_repeated_roots(xp):
    """A root listed twice counts twice, and a root may be its own input."""
    x = leaf(xp)
    y = (x * x).sum()
    return xp.autograd.grad([y, y, edge(xp, y)], [x, y], [None, const(xp, 3.0), None])


def case_inputs_as_a_dict(xp):
    """inputs may be a dict, and grad() then returns one."""
    a, b = leaf(xp), grid(xp, 3)
    (a * b).sum().backward(inputs={"b": b})
    return xp.autograd.grad((a * b).sum(), {"a": a, "b": b}), a.grad, b.grad


def case_batched_gradients(xp):
    """With is_grads_batched, each row of the gradient gives a row of the result."""
    x, spare, rows = leaf(xp), leaf(xp), grid(xp, 4, 3, grad=False)
    y = x.exp()
    found = xp.autograd.grad(y, [x, spare], rows, is_grads_batched=True, allow_unused=True)
    return (
        found,
        attempt(y.sum().backward),
        attempt(xp.autograd.grad, x * 2, x, rows[0], is_grads_batched=True),
    )


def case_create_graph_and_constants(xp):
    """A gradient requires grad only if it depends on something that does."""
    x, spare, v = leaf(xp), leaf(xp), leaf(xp)
    found = (
        *xp.autograd.grad((x * 2).sum(), [x, spare], create_graph=True, materialize_grads=True),
        *xp.autograd.grad(x * 2, x, v, create_graph=True),
        *xp.autograd.grad(x * 2, x, v),
    )
    return [g.requires_grad for g in found]


def case_backward_ignores_the_callers_grad_mode(xp):
    """backward and create_graph work under no_grad, which is back afterwards."""
    x = leaf(xp)
    y = (x**3).sum()
    with xp.no_grad():
        (g,) = xp.autograd.grad(y, x, create_graph=True)
        return g, g.requires_grad, xp.is_grad_enabled()


def case_grad_mode_of_a_generator(xp):
    """A decorated generator has its own grad mode, only while it runs."""

    @xp.no_grad()
    def modes():
        while True:
            yield xp.is_grad_enabled()

    return [(inside, xp.is_grad_enabled()) for inside, _ in zip(modes(), range(2))]


def case_names_of_nodes(xp):
    """A node is named after its operator, and lists where its operands' gradients go."""
    x = leaf(xp)
    results = x * 2, 2 * x, x + x, x.exp(), x.sum(), x.relu(), x.clone(), x.softmax(0), x**2
    numbers = [(node is None, n) for node, n in (2 * x.unbind(0)[1]).grad_fn.next_functions]
    return [y.grad_fn.name() for y in results], type(results[0].grad_fn).__name__, numbers


def case_deeply_nested_backward(xp):
    """Backward may call backward far beyond the recursion limit."""

    def backward(ctx, g):
        if ctx.depth:
            with xp.enable_grad():
                op(x, ctx.depth - 1).sum().backward()
        return g, None

    x = leaf(xp)
    op = function(xp, lambda ctx, t, depth: setattr(ctx, "depth", depth) or t * 1, backward)
    op(x, 400).sum().backward()
    return x.grad


def case_threads_share_a_retained_graph(xp):
    """Several threads may go through one retained graph, Functions included, at once."""
    op = function(
        xp,
        lambda ctx, t: ctx.save_for_backward(t) or t * 1,
        lambda ctx, g: g * ctx.saved_tensors[0],
    )
    x = leaf(xp)
    loss = op(x * 2).sum()

    def work():
        for _ in range(100):
            loss.backward(retain_graph=True)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return x.grad


def case_anomaly_mode_without_the_nan_check(xp):
    """check_nan=False lets a NaN through, and a Function's NaN counts like any other."""

    def run():
        return vjp(xp, function(xp, lambda ctx, t: t * 1, lambda ctx, g: g * NAN), leaf(xp))

    with xp.autograd.set_detect_anomaly(True):
        strict = attempt(run)
        with xp.autograd.detect_anomaly(check_nan=False):
            return strict, run()


def case_products(xp):
    """vjp, jvp, vhp and hvp, on one tensor and on tuples."""
    F, point = xp.autograd.functional, (grid(xp, 2, 3, grad=False), leaf(xp))
    directions = grid(xp, 2, 3, phase=1, grad=False), grid(xp, 3, grad=False)
    return (
        F.vjp(pair, point, directions[::-1]),
        F.jvp(pair, point, directions),
        F.vhp(scalar, point, directions),
        F.hvp(scalar, point, directions),
        F.vjp(xp.sum, point[1]),
        F.jvp(lambda t: t * point[1], const(xp, 2.0)),
    )


def case_jacobian_and_hessian(xp):
    """Blocks have the output's dimensions and then the input's, and zeros where there is no dependence."""
    F, x = xp.autograd.functional, leaf(xp)
    point = grid(xp, 2, 3, grad=False), x
    return (
        F.jacobian(pair, point),
        F.jacobian(pair, point, vectorize=True),
        F.jacobian(xp.mul, (x, x)),
        F.jacobian(lambda t: (t.sum(), xp.ones(2)), x),
        F.hessian(scalar, point),
        F.hessian(xp.sum, x),
        x.grad,
    )


def case_functional_with_create_graph(xp):
    """Results have a history only with create_graph, and then lead back to the inputs."""
    F, x, v = xp.autograd.functional, leaf(xp), grid(xp, 3)

    def results(create_graph):
        return (
            F.jacobian(xp.sin, x, create_graph),
            F.hessian(lambda t: (t**4).sum(), x, create_graph),
            *F.jvp(xp.sin, x, v, create_graph),
            *F.hvp(lambda t: (t**4).sum(), x, v, create_graph),
        )

    with xp.no_grad():
        quiet = results(False)
    slopes = [
        xp.autograd.grad(y.sum(), [x, v], retain_graph=True, allow_unused=True)
        for y in results(True)
    ]
    return quiet, [y.requires_grad for y in results(False)], slopes


def case_functional_refuses_misuse(xp):
    """Wrong types, shapes and, under strict, missing dependence are errors."""
    F, x = xp.autograd.functional, leaf(xp)
    return (
        attempt(F.jacobian, xp.sin, [x]),
        attempt(F.jacobian, lambda t: 1.0, x),
        attempt(F.vjp, xp.sin, x),
        attempt(F.vjp, xp.sin, x, xp.ones(2)),
        attempt(F.hessian, xp.sin, x),
        attempt(F.jacobian, lambda a, b: a * 2, (x, x), strict=True),
        attempt(F.hessian, xp.sum, x, strict=True),
        attempt(F.jvp, lambda t: xp.ones(1), x, x, strict=True),
    )


def case_gradcheck_finds_each_fault(xp):
    """gradcheck rejects a wrong, detached, unmultiplied or erratic backward, quickly or slowly."""
    x, calls = leaf(xp, dtype=xp.float64), []
    faulty = (
        function(xp, lambda ctx, t: t * 2, lambda ctx, g: g * 3),
        function(xp, lambda ctx, t: t * 2, lambda ctx, g: None),
        function(xp, lambda ctx, t: t.sum(), lambda ctx, g: xp.ones(3)),
        function(
            xp, lambda ctx, t: t * 1, lambda ctx, g: calls.append(0) or g * (1 + 1e-9 * len(calls))
        ),
        lambda t: t.detach() * 2,
    )
    check = xp.autograd.gradcheck
    return [
        check(f, x, raise_exception=False, fast_mode=fast) for f in faulty for fast in (False, True)
    ]


def case_gradcheck_accepts_what_is_right(xp):
    """gradcheck takes plain arguments, integer outputs, strided and empty inputs, and leaves them as they were."""
    a, b = grid(xp, 3, 2).double().t().detach().requires_grad_(), leaf(xp, dtype=xp.float64)
    empty, check = leaf(xp, [], xp.float64), xp.autograd.gradcheck
    return (
        check(lambda a, k, b: (*pair(a * k, b), a.argmax()), (a, 2, b)),
        check(pair, (a, b), fast_mode=True),
        check(lambda _: b.sin(), b),
        check(lambda t, u: u * t.sum(), (empty, b)),
        xp.autograd.gradgradcheck(pair, (a, b), gen_non_contig_grad_outputs=True),
        attempt(check, xp.sin, b.detach()),
        (a, b, a.grad),
    )


def case_gradgradcheck_finds_a_lost_history(xp):
    """A backward that uses a saved intermediate passes gradcheck, and fails gradgradcheck."""
    op = function(
        xp,
        lambda ctx, t: ctx.save_for_backward(t.cos()) or t.sin(),
        lambda ctx, g: g * ctx.saved_tensors[0],
    )
    x = leaf(xp, dtype=xp.float64)
    return xp.autograd.gradcheck(op, x), xp.autograd.gradgradcheck(op, x, raise_exception=False)


def case_strict_with_create_graph_refuses_a_constant_derivative(xp):
    tools, x, v = xp.autograd.functional, leaf(xp), xp.ones(3)
    seen = []
    for power in (1, 2, 3):

        def each(t, power=power):
            return t * 2 if power == 1 else t * t if power == 2 else t * t * t

        def total(t, each=each):
            return each(t).sum()

        options = {"create_graph": True, "strict": True}
        seen += [attempt(tool, each, x, v, **options) for tool in (tools.vjp, tools.jvp)]
        seen += [attempt(tool, total, x, v, **options) for tool in (tools.vhp, tools.hvp)]
        for tool, f in ((tools.jacobian, each), (tools.hessian, total)):
            seen.append(attempt(tool, f, x, **options))
            seen.append(attempt(tool, f, x, strict=True, vectorize=True))
    return seen


def case_gradcheck_needs_results_of_one_shape_and_dtype(xp):
    """That is an error even with `raise_exception=False`."""
    x = leaf(xp, [0.0], xp.float64)
    functions = (
        lambda t: xp.cat([t, t]) if t.item() > 0 else t + 0,
        lambda t: t.float() if t.item() < 0 else t + 0,
    )
    return [attempt(xp.autograd.gradcheck, f, x, raise_exception=False) for f in functions]
