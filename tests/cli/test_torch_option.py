"""The commands with `--torch`."""

import json

import pytest
from command import environment, refused, tcompile
from support import run_python

MODEL = """\
import torch
from torch.utils._pytree import tree_map  # which only PyTorch has

class Net(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x, scale=2.0):
        return tree_map(torch.tanh, {"y": self.layer(x) * scale})

def spectrum(x):
    return torch.linalg.svdvals(x)
"""


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    return tmp_path / "model.py"


@pytest.mark.takes_turns(0)
def test_inspect_loads_a_large_model_without_values(model):
    inputs = "-i", "f32[8,100000]", "scale=3.0"
    options = "--target", "cpu", "--device-memory", "100GB", "--optimizer-states", "1"
    done = tcompile(
        "inspect", "--torch", f"{model}:Net(100000).cuda()", *inputs, *options, "--json"
    )
    memory = json.loads(done.stdout)["memory"]
    assert memory["parameter_bytes"] == memory["optimizer_bytes"] == 4 * 100000 * 100001
    assert memory["fits"] is False and "meta device" in done.stderr


def test_keyword_inputs_come_last_and_once(model):
    assert "has no keyword" in refused("inspect", f"{model}:Net", "-i", "scale=2", "f32[2]")
    assert "twice" in refused("inspect", f"{model}:Net", "-i", "x=f32[2]", "x=f32[2]")


@pytest.mark.long
def test_bench_compares_with_eager_pytorch(model):
    inputs = "-i", "f32[8,16]:grad", "scale=3.0"
    done = tcompile("bench", "--torch", f"{model}:Net", *inputs, "--seconds", "0.01", "--json")
    content = json.loads(done.stdout)
    assert content["largest_difference"] < 1e-5
    assert {"tanh", "tanh backward"} <= {op for k in content["kernels"] for op in k["ops"]}


@pytest.mark.long
def test_export_equals_eager_pytorch(model, tmp_path):
    file = tmp_path / "kernels.py"
    tcompile("export", "--torch", f"{model}:Net", "-i", "f32[8,16]:grad", "-o", file)
    check = f"""
        import runpy, torch
        exported, net = runpy.run_path({str(file)!r})["Net"], runpy.run_path({str(model)!r})["Net"]()
        x = torch.randn(5, 16, requires_grad=True)
        got, wanted = (
            (y, torch.autograd.grad(y.square().sum(), [x, *net.parameters()]))
            for y in (exported(x, net)["y"], net(x)["y"])
        )
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    """
    run_python(check, env=environment({"TRITON_INTERPRET": "1"}))
    said = tcompile(
        "export", "--torch", f"{model}:spectrum", "-i", "f32[4,4]", "-o", file, status=2
    )
    assert "svdvals would run in PyTorch" in said.stderr
