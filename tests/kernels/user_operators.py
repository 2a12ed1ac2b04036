"""Custom operators, defined alike in either library, and programs that call them."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import triton
from user_kernels import axpy_kernel


@cache
def operators(lib):
    library, Tensor = lib.library, lib.Tensor

    @library.custom_op("kernel_tests::wave", mutates_args=())
    def wave(x: Tensor, phase: float = 0.0, *, double: bool = False) -> Tensor:
        values = np.sin(x.detach().cpu().numpy() + np.float32(phase)) * (1 + double)
        return lib.from_numpy(values).to(x.device)

    wave.register_fake(lambda x, phase=0.0, *, double=False: x.new_empty(x.shape))

    def save_wave(ctx, inputs, keyword_only_inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.phase, ctx.double = inputs[1], keyword_only_inputs["double"]

    def wave_backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * wave(x, ctx.phase + np.pi / 2, double=ctx.double), None

    wave.register_autograd(wave_backward, setup_context=save_wave)

    @library.custom_op("kernel_tests::peaks", mutates_args=())
    def peaks(xs: list[Tensor], weight: Tensor | None, dim: int) -> tuple[Tensor, Tensor]:
        values, places = (lib.cat(xs, dim) * (1 if weight is None else weight)).max(dim)
        return values, places

    @library.register_fake("kernel_tests::peaks")
    def _(xs, weight, dim):
        like = xs[0].sum(dim)
        return like, like.long()

    def save_peaks(ctx, inputs, output):
        xs, _, ctx.dim = inputs
        ctx.sizes, ctx.places = [x.shape[ctx.dim] for x in xs], output[1].unsqueeze(ctx.dim)

    def peaks_backward(ctx, grad, _):
        assert ctx.needs_input_grad[0] == [True, False, True]
        shape = list(ctx.places.shape)
        shape[ctx.dim] = sum(ctx.sizes)
        whole = grad.new_zeros(shape).scatter(ctx.dim, ctx.places, grad.unsqueeze(ctx.dim))
        return list(whole.split(ctx.sizes, ctx.dim)), None, None

    peaks.register_autograd(peaks_backward, setup_context=save_peaks)

    @library.custom_op("kernel_tests::decay_", mutates_args=["average"])
    def decay_(average: Tensor, x: Tensor, rate: float) -> None:
        average.lerp_(x, rate)

    @library.triton_op("kernel_tests::blend", mutates_args=())
    def blend(x: Tensor, y: Tensor) -> Tensor:
        out, grid = lib.empty_like(x), (triton.cdiv(x.numel(), 64),)
        library.wrap_triton(axpy_kernel)[grid](x, y.sin(), out, 3.0, x.numel(), BLOCK=64)
        return out + 1

    blend.register_autograd(lambda ctx, grad: (blend(grad, grad * 0) - 1, None))

    @library.custom_op("kernel_tests::noise", mutates_args=())
    def noise(x: Tensor) -> Tensor:
        return lib.rand_like(x)

    noise.register_fake(lambda x: lib.empty_like(x))
    return SimpleNamespace(wave=wave, peaks=peaks, decay_=decay_, blend=blend, noise=noise)


def _in_numpy(lib):
    wave = operators(lib).wave
    return lambda x, y: wave(wave(x * y)[:, 1:].t(), 0.5, double=True).exp()


def _lists(lib):
    peaks = operators(lib).peaks
    return lambda x, y: peaks([x.cos(), y, x[:, :3] * 2], None, 1)


def _mutating(lib):
    decay_ = operators(lib).decay_

    def mutating(x, y):
        z = y * 2
        decay_(y[1], z[0], 0.25)
        decay_(z[:, 1:], x.detach()[:, :-1], 0.5)
        return x * z + y

    return mutating


def _triton_op(lib):
    blend = operators(lib).blend
    return lambda x, y: blend(x.exp(), y) * y


OPERATOR_PROGRAMS = {f.__name__[1:]: f for f in (_in_numpy, _lists, _mutating, _triton_op)}
