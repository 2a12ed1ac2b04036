"""Kernels as users write them, and the Python that launches them on either library's tensors."""

import triton
import triton.language as tl


@triton.jit
def axpy_kernel(x, y, out, a, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def axpy(lib, x, y, a=2.5, out=None):
    out = lib.empty_like(x) if out is None else out
    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)  # noqa: E731
    axpy_kernel[grid](x, y, out, a, x.numel(), BLOCK=64)
    return out


@triton.jit
def scale_kernel(x, sizes, strides, factor: tl.float64, BLOCK: tl.constexpr):
    """In place, on three dimensions with any strides."""
    i = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0) * strides[0] + tl.program_id(1) * strides[1] + i * strides[2]
    tl.store(x, tl.load(x, i < sizes[2]) * factor, i < sizes[2])


def scale_(x, factor):
    grid = x.shape[0], x.shape[1], triton.cdiv(x.shape[2], 4)
    scale_kernel[grid](x, tuple(x.shape), x.stride(), factor, 4, num_warps=1)
    return x


@triton.autotune(
    [triton.Config({"BLOCK": 16}, num_warps=1), triton.Config({"BLOCK": 64}, num_warps=2)],
    key=["n"],
    reset_to_zero=["total"],
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def total_kernel(x, total, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + i) if EVEN else tl.load(x + i, i < n, 0.0)
    tl.atomic_add(total, tl.sum(values, 0))


def total(x):
    result = x.new_zeros(())
    total_kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, result, x.numel())
    return result


@triton.jit
def row_of(pointer, stride, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    return tl.load(pointer + tl.program_id(0) * stride + i, i < n, 0.0).to(tl.float32)


@triton.jit
def softmax_kernel(x, out, stride, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.where(i < n, row_of(x, stride, n, BLOCK), -float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + i, weights / tl.sum(weights, 0), i < n)


@triton.jit
def softmax_backward_kernel(grad, weights, stride, n, BLOCK: tl.constexpr):
    """It leaves its result in the gradient."""
    i = tl.arange(0, BLOCK)
    g, w = row_of(grad, stride, n, BLOCK), row_of(weights, n, n, BLOCK)
    tl.store(grad + tl.program_id(0) * stride + i, w * (g - tl.sum(g * w, 0)), i < n)


def softmax_function(lib):
    class Softmax(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (rows, n), out = x.shape, x.new_empty(x.shape)
            ctx.block = triton.next_power_of_2(n)
            softmax_kernel[(rows,)](x, out, x.stride(0), n, ctx.block)
            ctx.save_for_backward(out)
            return out

        @staticmethod
        def backward(ctx, grad):
            (out,), grad = ctx.saved_tensors, grad.contiguous()
            rows, n = out.shape
            softmax_backward_kernel[(rows,)](grad, out, grad.stride(0), n, ctx.block)
            return grad

    return Softmax


def square_function(lib):
    class Square(lib.autograd.Function):
        """Both directions count their calls in a tensor, and the backward spoils what was saved."""

        @staticmethod
        def forward(ctx, x, calls):
            axpy(lib, calls, lib.ones_like(calls), 1.0, out=calls)
            ctx.save_for_backward(x, calls)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            x, calls = ctx.saved_tensors
            axpy(lib, calls, lib.ones_like(calls), 10.0, out=calls)
            return axpy(lib, x, x, 1.0, out=x) * grad, None

    return Square


def _function(lib):
    softmax = softmax_function(lib)
    return lambda x, y: softmax.apply((x * y)[:, 1:]).log() * softmax.apply(x[:, :-1])


def _views(lib):
    def views(x, y):
        """The kernel sees part of a transposed temporary, and other views see what it wrote."""
        z = (y.t() + 1).t()
        before, column = z * x, z[:, 2]
        scale_(z.unflatten(1, (2, -1)).transpose(0, 1)[:, 1:], 3.0)
        return before.detach(), column, z.clone() * x

    return views


def _inputs(lib):
    def inputs(x, y):
        """It reads an input's old value too, and is given one tensor twice."""
        old = y * x.detach()
        axpy(lib, y, y, out=y)
        scale_(y[None, ::2], -1.0)
        return old * x, y.sum()

    return inputs


def _copies(lib):
    def copies(x, y):
        """A graph has one node for all these equal values."""
        z = y.sin()
        a, b, c, d = z.clone(), z.clone(), lib.ones_like(y), lib.ones_like(y)
        axpy(lib, a, z, out=b)
        axpy(lib, c, c, out=c)
        axpy(lib, d, d, out=d)
        scale_(a[None], 0.5)
        return a * x, b, c, d, z

    return copies


def _gaps(lib):
    softmax = softmax_function(lib)

    def gaps(x, y):
        """`train` gives it slices."""
        scale_(y[None], 2.0)
        return softmax.apply(x) * y

    return gaps


def _tuned(lib):
    return lambda x, y: x * total(y.exp()) + total(y[0])


PROGRAMS = {f.__name__[1:]: f for f in (_function, _views, _inputs, _copies, _gaps, _tuned)}


def train(lib, function, shape):
    """The results, the gradient of the first argument, and what has become of the second."""
    from support import normal

    x, y = normal(lib, *shape, grad=True), normal(lib, *shape, seed=1)
    part = (lambda x: x[:, 3:]) if function.__name__ == "gaps" else (lambda x: x)
    results = function(part(x), part(y))
    results = results if isinstance(results, tuple) else (results,)
    sum((z * normal(lib, *z.shape, seed=2)).sum() for z in results if z.requires_grad).backward()
    return results, x.grad, y
