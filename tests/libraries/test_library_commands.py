"""Library steps in the commands, and in the files that `export` writes."""

import json
from pathlib import Path

import pytest
from support import run_python

from tcompile.cli import doctor
from tcompile.runtime.cuda import cublas, cudnn

HERE = Path(__file__).parent
INPUTS = ["f16[2,4,4,16]:grad", "f16[8,4,3,3]:grad", "f16[64,8]:grad", "f16[64]:grad"]
MIXER = [f"{HERE / 'library_programs.py'}:mixer", "-i", *INPUTS]
CUDNN = {"attention", "attention_backward", "convolution"}
CUDNN |= {"convolution_image_gradient", "convolution_weight_gradient"}
CUBLAS = {"matmul", "matmul_bias"}

ON_A_GPU = """
import contextlib, sys
sys.path.insert(0, sys.argv.pop(1))
import gpus
from tcompile.cli.main import main

with contextlib.nullcontext() if gpus.has_real_gpu() else gpus.simulating(gpus.Library(), {}):
    sys.exit(main())
"""

CHECK = """
import os, sys
os.environ["TRITON_INTERPRET"] = "1"
sys.modules["tcompile"], sys.path[:0] = None, sys.argv[1:]
import torch, exported, library_programs

torch.manual_seed(0)
for batch in (2, 3):
    shapes = (batch, 4, 4, 16), (8, 4, 3, 3), (64, 8), (64,)
    given, seed = [torch.randn(shape).half() for shape in shapes], torch.randn(batch, 32, 32).half()
    found = []
    for module, dtype in ((exported, torch.half), (library_programs, torch.double)):
        leaves = [x.to(dtype).requires_grad_() for x in map(torch.clone, given)]
        result = module.mixer(*leaves)
        found.append([result, *torch.autograd.grad(result, leaves, seed.to(dtype))])
    for got, wanted in zip(*found, strict=True):
        assert (got - wanted).abs().max() < 1e-2 * wanted.abs().max()
"""


def command(name, *options):
    """In a process of its own, since it makes `torch` mean tcompile."""
    return run_python(
        "from tcompile.cli.main import main; exit(main())", name, *MIXER, *options
    ).stdout


def libraries_of(kernels):
    return [{k["name"] for k in kernels if k["library"] == name} for name in ("cudnn", "cublas")]


@pytest.mark.takes_turns(1)
def test_an_exported_file_calls_the_libraries_and_equals_pytorch(tmp_path):
    command("export", "-o", tmp_path / "exported.py")
    source = (tmp_path / "exported.py").read_text()
    for name in ("matmul", "attention", "attention_backward", "convolution"):
        assert f"    library_{name}(\n" in source
    run_python(CHECK, tmp_path, HERE)


def test_inspect_names_each_steps_library():
    (graph,) = json.loads(command("inspect", "--json"))["graphs"]
    assert libraries_of(graph["forward"] + graph["backward"]) == [CUDNN, CUBLAS]


@pytest.mark.long
@pytest.mark.parametrize("shown", ["summary", "triton", "ptx"])
def test_library_steps_stand_among_the_kernels(shown):
    printed = command("inspect", "--show", shown).lower()
    assert "cudnn" in printed and "cublas" in printed


@pytest.mark.long
def test_bench_times_library_steps():
    arguments = ["bench", *MIXER, "--device", "cuda", "--seconds", "0.01", "--json"]
    results = json.loads(run_python(ON_A_GPU, HERE.parent, *arguments).stdout)
    assert libraries_of(results["kernels"]) == [CUDNN, CUBLAS]
    assert all(k["seconds"] > 0 for k in results["kernels"])
    assert results["largest_difference"] < 1e-2


@pytest.mark.long
def test_doctor_tries_each_library(library, own_verdicts):
    assert "agrees with the generated kernels in 1 kind" in doctor._library(
        "cublas", cublas.load, doctor._multiply
    )
    assert "in 5 kinds" in doctor._library("cudnn", cudnn.load, doctor._attend_and_convolve)
