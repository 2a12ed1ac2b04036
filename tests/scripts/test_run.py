"""`tcompile run`: unchanged PyTorch scripts give what they give on PyTorch."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import LOOPBACK, ROOT, assert_same, torchrun

HERE = Path(__file__).parent
TRAIN, RUN = HERE / "llama/train.py", ("-m", "tcompile", "run")
ENV = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def python(*arguments, status=0, env=None, cwd=None):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, env=ENV | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def run(tmp_path):
    def run_source(source, *arguments, **options):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        return python(*RUN, tmp_path / "script.py", *arguments, **options)

    return run_source


def check_training(got, expected, folder):
    got, expected = json.loads(got), json.loads(expected)
    assert (got["library"], expected["library"]) == ("tcompile", "torch")
    assert_same(got["losses"], expected["losses"], 1e-4)
    states = [
        torch.load(folder / name, weights_only=False)["model"] for name in ("ours.pt", "theirs.pt")
    ]
    for state in states:
        state["turns"] = torch.view_as_real(state["turns"])
    assert_same(*states, 1e-4)
    return got


@pytest.mark.takes_turns(1)
@pytest.mark.parametrize("backend", ["numpy", pytest.param("c", marks=pytest.mark.long)])
def test_a_llama_trains_as_on_pytorch_in_one_graph(tmp_path, backend):
    ours = python(*RUN, TRAIN, tmp_path / "ours.pt", "--compile", env={"TCOMPILE_BACKEND": backend})
    theirs = python(TRAIN, tmp_path / "theirs.pt")
    assert not check_training(ours.stdout, theirs.stdout, tmp_path)["has_pytorch"]
    assert not ours.stderr


@pytest.mark.long
def test_it_trains_under_torchrun(tmp_path):
    ours = torchrun(*RUN, TRAIN, tmp_path / "ours.pt", "--compile", env=ENV)
    check_training(ours, torchrun(TRAIN, tmp_path / "theirs.pt", env=ENV), tmp_path)


@pytest.mark.long
def test_collectives_in_spawned_processes_are_pytorchs(tmp_path):
    got, expected = (
        dict(map(json.loads, python(*how, HERE / "collectives.py", meeting).stdout.splitlines()))
        for how, meeting in [(RUN, tmp_path / "ours"), ((), tmp_path / "theirs")]
    )
    assert [got[rank].pop("library") for rank in (0, 1)] == ["tcompile"] * 2
    assert [expected[rank].pop("library") for rank in (0, 1)] == ["torch"] * 2
    assert_same(got, expected)


def test_every_way_to_import_gives_tcompile(run):
    run("""
        import importlib, sys, tcompile, warnings
        import torch.nn.functional as F, torch.optim.lr_scheduler, torch.backends.cudnn as cudnn
        import torch.multiprocessing as mp, torch.onnx
        from torch import *
        from torch.cuda.amp import autocast
        from torch.nn.modules.utils import _pair
        from torch.optim.adamw import AdamW
        from safetensors.torch import load_file

        assert torch is tcompile is __import__("torch") and Tensor is tcompile.Tensor
        assert F is tcompile.nn.functional is importlib.import_module("torch.nn.functional")
        assert load_file is tcompile.safetensors.load_file and "torch" not in sys.modules

        assert mp.Process and not hasattr(torch, "onnx")
        torch.set_default_tensor_type(torch.DoubleTensor)
        assert torch.ones(1).dtype is torch.float64 and "torch" not in sys.modules

        @torch.compile(fullgraph=True, backend="eager")
        def f(x):
            import torch
            return torch.nn.ReLU()(x)

        assert f(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]
        with warnings.catch_warnings(record=True) as caught:
            torch._dynamo.config.suppress_errors = True
        assert "suppress_errors has no effect" in str(caught[0].message)

        for missing in ("import torch.fx", "from torch.nn import Absent", "import torch.jit.a.b"):
            try:
                exec(missing)
                sys.exit(missing)
            except ImportError as error:
                assert 'backend="tcompile"' in str(error), error
    """)


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.long)])
def test_workers_that_import_the_script_again_get_tcompile(run, method):
    source = """
        import sys, torch

        class Names(torch.utils.data.Dataset):
            def __len__(self):
                return 1

            def __getitem__(self, number):
                return torch.__name__, torch.ones(())

        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(
                Names(), num_workers=1, multiprocessing_context=sys.argv[1]
            )
            print(*next(iter(loader)))
    """
    assert run(source, method).stdout == "('tcompile',) tensor([1.])\n"


def test_the_script_sees_what_python_shows_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys; print(__name__, __file__, __spec__, sys.argv, sys.path[0])")
    assert (
        python(*RUN, script.name, cwd=tmp_path).stdout == python(script.name, cwd=tmp_path).stdout
    )


def test_arguments_errors_and_the_status_are_the_scripts(run, tmp_path):
    done = run("import sys; print(sys.argv[1:]); sys.exit(3)", "--help", "-x", "--", status=3)
    assert done.stdout == "['--help', '-x', '--']\n"
    shown = run("import torch\ntorch.fft.rfft", status=1).stderr
    assert "line 2" in shown and 'backend="tcompile"' in shown and shown.count("File ") == 1
    assert run("import absent", status=1).stderr.count("File ") == 1
    for arguments in ([], [tmp_path / "absent.py"]):
        assert python(*RUN, *arguments, status=2).stderr.count("\n") == 1


@pytest.mark.long
def test_a_library_that_needs_pytorch_gets_it_and_its_weights_can_be_copied(run):
    done = run(
        """
        import torch
        from transformers import GPT2Config, GPT2Model

        theirs = GPT2Model(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)).wte
        ours, other = torch.nn.Embedding(9, 8), torch.zeros(8, 9)
        ours.load_state_dict(theirs.state_dict())
        other.copy_(theirs.weight.t())
        assert ours.weight.tolist() == other.T.tolist() == theirs.weight.tolist()

        from torch.distributed.optim import ZeroRedundancyOptimizer
        ZeroRedundancyOptimizer(ours.parameters(), torch.optim.Adam)
    """,
        status=1,
    )
    assert "in _verify_and_init_params" in done.stderr and "came from PyTorch itself" in done.stderr
    assert done.stderr.count("transformers needs PyTorch itself") == 1


def test_without_pytorch_only_its_use_is_an_error(run):
    shown = run(
        """
        import sys
        sys.modules["torch"] = None
        from torch.distributed import init_process_group, is_initialized
        assert not is_initialized() and not hasattr(sys.modules["tcompile.distributed"], "ReduceOp")
        init_process_group("gloo")
        """,
        status=1,
    )
    assert "pip install 'tcompile[torch]'" in shown.stderr
