"""Hugging Face's models, unchanged, against eager PyTorch."""

import copy

import pytest
import torch
from architectures import ARCHITECTURES, build, text
from support import assert_same, counted
from twins import compiled

ALWAYS = 8  # the first of the architectures; the rest are long
IN_C = ("GPT2LMHeadModel", "LlamaForCausalLM", "ResNetForImageClassification")


def step(model, forward, arguments):
    model.zero_grad()
    result = forward(**arguments)
    result.loss.backward()
    outputs = {name: x for name, x in result.items() if isinstance(x, torch.Tensor)}
    return outputs, {name: p.grad for name, p in model.named_parameters()}, [*model.buffers()]


def assert_same_steps(model, batches, target, **options):
    twin = copy.deepcopy(model)
    forward = compiled(twin, target, **options)
    for arguments in batches:
        expected = step(model, model, arguments)
        with counted() as rise:
            got = step(twin, forward, arguments)
        assert_same(got, expected, 2e-4, floor=1e-3)
        assert rise["fallbacks"] == rise["graph_breaks"] == 0 and rise[target] > 0
    return rise


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    "name, target",
    [
        pytest.param(
            name,
            target,
            marks=[pytest.mark.long] * (number >= ALWAYS or (target == "c") != (name in IN_C)),
        )
        for number, name in enumerate(ARCHITECTURES)
        for target in ("c", "numpy")
    ],
)
def test_outputs_gradients_and_buffers(name, target):
    model, arguments = build(name)
    assert_same_steps(model, [arguments], target)


@pytest.mark.long
@pytest.mark.parametrize("name", list(ARCHITECTURES)[:5])
def test_one_graph_serves_all_sizes(name):
    model, _ = build(name)
    batches = [text(3, 7), text(5, 9), text(4, 11)]
    assert assert_same_steps(model, batches, "numpy", dynamic=True)["graphs_compiled"] == 0


@pytest.mark.long
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gradient_checkpointing(attention):
    model, arguments = build("LlamaForCausalLM", attn_implementation=attention, use_cache=False)
    model.gradient_checkpointing_enable()
    assert_same_steps(model, [arguments], "c")
