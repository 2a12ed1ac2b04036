"""A split backward on a GPU: generated kernels, and calls of cuBLAS and cuDNN."""

import pytest
import torch
from stages import STAGES, gradients, in_parts, leaves, seed_for, whole, wrapper
from support import assert_same, counted, sampled

import tcompile
from tcompile.autograd import split_backward


def expected(name, dtype):
    return [grad.to(getattr(torch, dtype)) for grad in gradients(name, "oracle", whole)]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", sampled(STAGES, 16))
@pytest.mark.parametrize("way", ["eager", "auto"])
def test_gradients_are_pytorchs(cuda, small_chunks, name, way):
    with counted() as rise:
        got = gradients(name, way, in_parts, dtype="float32", device="cuda")
    assert all(grad.is_cuda for grad in got) and not rise["fallbacks"]
    assert_same(got, expected(name, "float32"), 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("libraries", [True, False])
@pytest.mark.parametrize("name", ["perceptron", "attention", "learned_keys", "convolutions"])
def test_half_precision(cuda, monkeypatch, name, libraries):
    monkeypatch.setattr(tcompile.config, "libraries", libraries)
    got = gradients(name, "auto", in_parts, dtype="float16", device="cuda")
    assert_same(got, expected(name, "float16"), 2e-2)


@pytest.mark.parametrize("mode", sampled([None, "reduce-overhead"], 2))
def test_micro_batches_in_flight_keep_their_own_values(cuda, mode):
    """The buffer of the arriving gradient is used again, and one weight lives on the CPU."""

    def forward(x, a, b, scale):
        return (x @ a * scale).tanh() @ b

    def scenario(xp, device, call, backward):
        *batches, a, b = leaves(xp, [(16, 16)] * 5, "float32", device)
        scale, buffer = xp.tensor(0.7, requires_grad=True), xp.empty(16, 16, device=device)
        parts = []
        for number, x in enumerate(batches):
            buffer.copy_(seed_for(xp, x) * (number + 1))
            parts.append(backward(call(x, a, b, scale), buffer, x, [a, b, scale]))
        return [(*first, *finish()) for first, finish in parts]

    def at_once(y, seed, x, weights):
        grads = torch.autograd.grad(y, [x, *weights], seed)
        return grads[:1], lambda: grads[1:]

    call = wrapper("auto", mode=mode)(forward)
    for _ in range(2):
        got = scenario(tcompile, "cuda", call, split_backward)
        assert_same(got, scenario(torch, "cpu", forward, at_once), 1e-4)
        assert [grad.is_cuda for grad in got[0]] == [True, True, True, False]
