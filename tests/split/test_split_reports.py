"""`explain`, `inspect` and `trace` show both parts of a split backward."""

import json
from unittest.mock import patch

import pytest
import torch
from cli.command import refused
from cli.command import tcompile as command
from stages import STAGES, leaves

import tcompile as tc


def explained(function, *args, **options):
    with patch("tcompile.report.describe.has_triton", lambda: False):
        return tc.explain(function, *args, **options)


def graph_of(name, shapes, split, target, dtype="float32"):
    def function(x, a=None, b=None, c=None):
        return STAGES[name][0](tc, lambda f: f, x, *[w for w in (a, b, c) if w is not None])

    tensors = [
        tc.empty(s, dtype=getattr(tc, dtype), device="meta").requires_grad_() for s in shapes
    ]
    weights = list("abc"[: len(shapes) - 1]) if split else False
    (graph,) = explained(function, *tensors, target=target, split_backward=weights).to_dict()[
        "graphs"
    ]
    return graph


def total(graph, key, part=None):
    return sum(k[key] for k in graph["backward"] if part in (None, k.get("part")))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("target", "dtype"), [("cpu", "float32"), ("sm_90", "bfloat16"), ("gfx942", "bfloat16")]
)
@pytest.mark.parametrize(
    ("name", "shapes", "kept"),
    [
        # The gradients of the two projections, and the second one's operand.
        ("attention", [(4, 512, 16), (48, 16), (16, 16)], 4 * 512 * (48 + 16 + 16)),
        ("learned_keys", [(4, 512, 64)] * 3 + [(512,)], 0),
        ("loss_of_each_row", [(16384, 64), (64, 64), (32768, 64)], 16384 * 64),
        ("mean_loss", [(16384, 64), (64, 64), (32768, 64)], 16384 * 64),
    ],
)
def test_scores_and_logits_are_neither_kept_nor_computed_again(name, shapes, kept, target, dtype):
    whole, split = (graph_of(name, shapes, flag, target, dtype) for flag in (False, True))
    assert whole["split"] is None
    assert split["split"]["kept_bytes"] == kept * getattr(tc, dtype).itemsize
    assert total(split, "flops") == pytest.approx(total(whole, "flops"), rel=1e-3)
    assert total(split, "bytes_written") <= 1.1 * total(whole, "bytes_written")
    assert split["rewrites"] == whole["rewrites"] != []


@pytest.mark.parametrize("xp", [tc, torch], ids=["own", "pytorch"])
def test_a_modules_parameters_are_the_weights(xp):
    nn = xp.nn

    class Stage(nn.Sequential):  # Dynamo starts only at a frame that is not PyTorch's
        def forward(self, x):
            return self[1](self[0](x).tanh())

    stage, x = Stage(nn.Linear(64, 256), nn.Linear(256, 32)), xp.zeros(128, 64, requires_grad=True)
    report = explained(stage, x, split_backward=True)
    (graph,) = report.to_dict()["graphs"]
    assert total(graph, "flops", 2) == 2 * 128 * 256 * (64 + 32)
    assert graph["split"]["kept_bytes"] == 4 * 128 * (256 + 256 + 32)
    for text in (
        "Backward, first part: ",
        "Backward, in finish(): 2 launches",
        "Kept for finish()",
    ):
        assert text in repr(report)
    assert report.stage("partition").count("kept for finish()") == 1
    assert "cuBLAS" in report.stage("triton") and '"kept_bytes"' in report.to_html()

    (graph,) = explained(stage, x.detach(), split_backward=True).to_dict()["graphs"]
    assert {kernel["part"] for kernel in graph["backward"]} == {2}


def test_weights_that_are_not_there_are_named():
    x, w = leaves(tc, [(4, 4), (4, 4)])
    with pytest.raises(ValueError, match=r"finds no Parameter.*among x, w"):
        explained(lambda x, w: x @ w, x, w, split_backward=True)
    with pytest.raises(ValueError, match="names 'v'; the trained tensors are x, w"):
        explained(lambda x, w: x @ w, x, w, split_backward=["v"])
    with pytest.raises(TypeError, match="list of the weights' names"):
        explained(lambda x, w: x @ w, x, w, split_backward=[w])


@pytest.mark.long
def test_the_commands(tmp_path):
    script = tmp_path / "stage.py"
    script.write_text(
        "import tcompile as tc\n"
        "def stage(x, w): return (x @ w).tanh()\n"
        "if __name__ == '__main__':\n"
        "    x, w = (tc.ones(8, 8, requires_grad=True) for _ in 'xw')\n"
        "    tc.autograd.split_backward(tc.compile(stage)(x, w), x.detach(), x, w)[1]()\n"
    )
    inspect = "inspect", f"{script}:stage", "--target", "cpu", "-i", *["f32[8,8]:grad"] * 2
    planned = json.loads(command(*inspect, "--json", "--split-backward", "w").stdout)
    command("trace", "--json", tmp_path / "trace.json", script)
    traced = json.loads((tmp_path / "trace.json").read_text())
    for content in (planned, traced):
        assert total(content["graphs"][0], "flops", 2) == 2 * 8**3
    assert traced["compiles"][1]["launches"] == len(traced["graphs"][0]["backward"])
    assert "names 'v'" in refused(*inspect, "--split-backward", "v")
