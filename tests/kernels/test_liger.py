"""Liger's kernels under `torch.compile`, on CPU tensors. The oracle has no kernels of Liger's."""

import os

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same, counted, normal, run_python

from tcompile.torch_backend import backend

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:Dynamo detected")]


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def block(x, weights, angles, norm, rope, gate):
    scale, mix = weights
    q, k = (norm(x, scale) @ mix).unflatten(-1, (4, 8)).transpose(1, 2).chunk(2, 1)
    angles = torch.cat([angles, angles], -1)
    q, k = rope(q, k, angles.cos(), angles.sin())
    return gate(q * 2, k @ k.mT @ q)


@pytest.mark.parametrize("dynamic", [False, True])
def test_norm_rope_and_swiglu_are_one_graph(dynamic, pytorch_launches):
    from liger_kernel.ops import LigerRMSNormFunction, LigerRopeFunction, LigerSiLUMulFunction

    def plain(*args):
        return block(
            *args,
            lambda x, scale: F.rms_norm(x, (32,), scale, 1e-6),
            lambda q, k, *turn: (rotated(q, *turn), rotated(k, *turn)),
            lambda a, b: F.silu(a) * b,
        )

    def liger(*args):
        norm = lambda x, scale: LigerRMSNormFunction.apply(x, scale, 1e-6)  # noqa: E731
        return block(*args, norm, LigerRopeFunction.apply, LigerSiLUMulFunction.apply)

    def scenario(function, length):
        x, *weights = (normal(torch, *s, grad=True) for s in [(2, length, 32), (32,), (32, 32)])
        result = function(x, weights, normal(torch, 1, length, 4))
        (result * normal(torch, *result.shape, seed=1)).sum().backward()
        return result, x.grad, [w.grad for w in weights]

    compiled = torch.compile(liger, backend=backend, fullgraph=True, dynamic=dynamic)
    for length in (3, 5)[: 1 + dynamic]:
        with counted() as rise:
            assert_same(scenario(compiled, length), scenario(plain, length))
        assert (rise["triton"], rise["fallbacks"], rise["graph_breaks"]) == (6, 0, 0)


def test_a_patched_llama_trains_as_the_plain_one_does():
    """In a process of its own, since Liger patches `transformers` for good."""
    paths = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))
    script = """
        import torch
        from support import assert_same, counted
        from transformers import LlamaConfig, LlamaForCausalLM
        from tcompile.torch_backend import backend

        torch.manual_seed(0)
        sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=96, num_hidden_layers=2, use_cache=False, **sizes))
        tokens = torch.randint(96, (2, 7))

        def step(function):
            model.zero_grad()
            loss = function(input_ids=tokens, labels=tokens).loss
            (loss * 3).backward()
            return loss, [x.grad for x in model.parameters()]

        expected = step(model)
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
        with counted() as rise:
            assert_same(step(torch.compile(model, backend=backend)), expected)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0
        assert rise["triton"] >= 15, rise  # five norms and two gates both ways, and the loss
    """
    run_python(script, env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": paths})
