"""`examples/trainer_lora.py`: Hugging Face's Trainer on our back end, against eager PyTorch."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from support import ROOT, assert_same, counted, run_python, torchrun
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import trainer_lora

WORDS = ["the", "ferry", "leaves", "at", "dawn", "and", "nobody", "here", "owns", "a", "phone"]
GRAPHS = 4  # a forward and a backward, for the first length and then for all others


def text_file(folder, longest):
    lines = [" ".join((WORDS * 4)[n % 5 :][: 3 + 7 * n % (longest - 2)]) for n in range(24)]
    (folder / "text.txt").write_text("\n".join(lines))
    return folder / "text.txt"


def small_model(folder, kind):
    """Saved as a pretrained one is, with a tokenizer of whole words."""
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["<end>", *WORDS])}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=12, hidden_size=32, num_hidden_layers=1, num_attention_heads=2,
        intermediate_size=48, initializer_range=0.2, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    for part in (tokenizer, transformers.AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder / "model")
    return folder / "model"


def outcome(folder, steps):
    """Each step's loss and gradient norm, and the adapters at the end."""
    checkpoint = folder / f"checkpoint-{steps}"
    log = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    figures = {name: torch.tensor([step[name] for step in log]) for name in ("loss", "grad_norm")}
    return figures, load_file(checkpoint / "adapter_model.safetensors")


def assert_alike(got, expected):
    """Within what bfloat16 allows: the two round at other places."""
    assert_same(got["loss"], expected["loss"], 5e-3)
    assert_same(got["grad_norm"], expected["grad_norm"], 5e-2)


def check_training_and_resuming(model, text, steps, monkeypatch):
    def train(name, *flags):
        output = text.parent / name
        words = [text, "--model", model, "--output", output, "--steps", steps, "--save-every", 2]
        monkeypatch.setattr(sys, "argv", ["trainer_lora.py", *map(str, words), *flags])
        with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
            trainer_lora.main()  # which changes that for the process
        return outcome(output, steps)

    expected, _ = train("eager", "--eager")
    with counted() as rise:
        figures, adapters = train("compiled")
    assert_alike(figures, expected)
    assert (rise["graphs_compiled"], rise["fallbacks"]) == (GRAPHS, 0)

    shutil.copytree(text.parent / "compiled/checkpoint-2", text.parent / "resumed/checkpoint-2")
    assert_same(train("resumed", "--resume"), (figures, adapters))


@pytest.mark.takes_turns(2)
@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.long)])
def test_a_small_model_has_eagers_losses_and_resumes(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("TCOMPILE_BACKEND", "numpy" if kind == "gpt2" else "c")
    check_training_and_resuming(
        small_model(tmp_path, kind), text_file(tmp_path, 30), 6, monkeypatch
    )


@pytest.mark.long
def test_distilgpt2_has_eagers_losses_and_resumes(tmp_path, monkeypatch):
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    try:
        model = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        pytest.skip(str(error))
    # The lines are short, since PyTorch's own bfloat16 is slow on most CPUs.
    check_training_and_resuming(model, text_file(tmp_path, 6), 4, monkeypatch)


@pytest.mark.long
def test_under_torchrun_it_has_eagers_losses(installed, tmp_path):
    example = [ROOT / "examples/trainer_lora.py", text_file(tmp_path, 30), "--steps=4"]
    example += ["--model", small_model(tmp_path, "gpt2")]
    torchrun(*example, "--output", tmp_path / "eager", "--eager", env=installed)
    printed = torchrun(*example, "--output", tmp_path / "compiled", env=installed)
    assert_alike(*(outcome(tmp_path / name, 4)[0] for name in ("compiled", "eager")))
    assert f"\n{GRAPHS} graphs compiled, 0 fallbacks" in printed


@pytest.mark.long
def test_accelerate_may_be_imported_after_tcompile():
    run_python("""
        import pickle, tcompile
        from accelerate.utils import TorchDynamoPlugin

        plugin = pickle.loads(pickle.dumps(TorchDynamoPlugin(backend="tcompile")))
        assert plugin.to_kwargs()["backend"] == "tcompile"
    """)
