"""The example that fine-tunes the real distilgpt2."""

import codecs
import re
from argparse import Namespace

import numpy as np
import pytest
import torch
from support import ROOT, counted, run_python

import tcompile
from examples.finetune_gpt2 import GPT2, InputError, model_file, read_text, train

SCRIPT, MODEL = ROOT / "examples/finetune_gpt2.py", "distilbert/distilgpt2"
TEXT = "The café by the ferry opens at dawn.\nNobody there owns a phone.\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, mark, encoding, line_end):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (codecs.BOM_UTF8 + b" \r\n", "empty"),
        (TEXT.encode("cp1252"), "cannot decode .* as UTF-8: .* at byte 7"),
        (TEXT.encode("utf-16")[:-1], "cannot decode .* as UTF-16"),
        ("plain".encode("utf-16-le"), "UTF-16 without a BOM"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_text(path)


def test_a_refusal_is_one_line(tmp_path):
    done = run_python(SCRIPT, tmp_path / "missing.txt", check=False)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "missing.txt" in done.stderr


# The example's own source, run on real PyTorch in eager mode.
ON_PYTORCH = """
    import runpy, sys, torch
    torch.compile = lambda function, **options: function
    sys.modules.update({"tcompile": torch, "tcompile.nn": torch.nn, "tcompile.nn.functional": torch.nn.functional})
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.takes_turns(0)
def test_losses_on_the_real_weights_are_pytorchs(tmp_path):
    try:
        model_file(MODEL, "model.safetensors")
    except InputError as error:
        pytest.skip(str(error))
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-16")
    arguments = path, "--steps", "3", "--batch", "1", "--prompt", "The café"
    ours = run_python(SCRIPT, *arguments, "--sample", "4").stdout
    theirs = run_python(ON_PYTORCH, SCRIPT, *arguments, "--sample", "0").stdout
    losses, expected = (
        torch.tensor([float(x) for x in re.findall(r"loss (\d+\.\d{4})", out)])
        for out in (ours, theirs)
    )
    assert len(losses) == 2 and losses[1] < losses[0]
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert re.search(r"^The café.+", ours, re.M | re.S)


@pytest.mark.takes_turns(1)
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.long)])
def test_on_a_gpu_it_has_the_cpus_losses(library, bf16, capsys, monkeypatch):
    monkeypatch.setattr(tcompile.config, "libraries", True)
    tokens = np.random.default_rng(0).integers(37, size=64)

    def losses(device, bf16):
        tcompile.manual_seed(0)
        network = GPT2(dict(vocab_size=37, n_positions=16, n_embd=32, n_head=2, n_layer=1))
        for weight in network.h.parameters():
            tcompile.nn.init.normal_(weight, std=0.2)
        options = Namespace(length=16, batch=2, steps=3, lr=1e-2, seed=0, bf16=bf16)
        options.device = tcompile.device(device)
        train(network.to(device), tokens, options)
        return [float(x) for x in re.findall(r"loss (\d+\.\d{4})", capsys.readouterr().out)]

    expected = losses("cpu", False)
    with counted() as rise:
        got = losses("cuda", bf16)
    assert len(got) == 2 and got == pytest.approx(expected, rel=1e-2 if bf16 else 1e-4)
    assert rise["triton"] > 0 and rise["fallbacks"] == 0 and library.cublas.calls
