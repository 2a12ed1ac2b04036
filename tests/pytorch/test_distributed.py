"""Two processes over gloo, on the loopback interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import LOOPBACK, ROOT, run_python, torchrun

import tcompile

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def two_ranks(installed, tmp_path_factory):
    """All that the processes printed."""
    folder = tmp_path_factory.mktemp("ranks")
    env = installed | LOOPBACK
    env["PYTHONPATH"] += os.pathsep + str(HERE.parent)
    with open(folder / "log", "a") as log:
        commands = [[sys.executable, HERE / "two_ranks.py", rank, folder / "meet"] for rank in "01"]
        ranks = [subprocess.Popen(each, stdout=log, stderr=log, env=env) for each in commands]
        try:
            for rank in ranks:
                rank.wait(600)
        finally:
            for rank in ranks:
                rank.kill()
    return (folder / "log").read_text()


@pytest.mark.takes_turns(2)
@pytest.mark.parametrize(
    "scenario",
    [
        "pytorch_ddp",
        "pytorch_fsdp",
        "own_ddp",
        "own_ddp_with_unused_and_shared_parameters",
        "zero_bubble_pipeline",
    ],
)
def test_gradients_are_those_of_one_process(two_ranks, scenario):
    assert len(re.findall(rf"{scenario}\b", two_ranks.partition("Traceback")[0])) == 2, two_ranks


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_the_torchrun_example_learns(installed, flags):
    printed = torchrun(ROOT / "examples/torchrun_gpt2.py", *flags, env=installed)
    losses = list(map(float, re.findall(r"loss +(\d\.\d+)", printed)))
    assert losses[-1] < losses[0] * 0.75


@pytest.mark.long
def test_the_zero_bubble_example_runs(installed):
    printed = run_python(ROOT / "examples/zero_bubble.py", env=installed).stdout
    differences = re.findall(r"within (\S+)", printed)
    assert len(differences) == 2 and max(map(float, differences)) < 2e-5, printed


def test_bad_uses_of_the_wrapper_are_named():
    wrap, layer = tcompile.nn.parallel.DistributedDataParallel, tcompile.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="init_process_group"):
        wrap(layer)
    with pytest.raises(ValueError, match="device that the module is on"):
        wrap(layer, device_ids=[0])
    with pytest.raises(RuntimeError, match="requires grad"):
        wrap(tcompile.nn.ReLU())
    with pytest.raises(TypeError, match="PyTorch's"):
        wrap(object())
