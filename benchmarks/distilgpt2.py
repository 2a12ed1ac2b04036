"""The real distilgpt2's training step under `torch.compile`, with tcompile and with Inductor.

    python -m benchmarks.distilgpt2 [--optimizer] [--no-dropout] [--caches FOLDER]

The model is Hugging Face's own, unchanged; the first run downloads its 350 MB. A step is forward
and backward on 4 x 128 tokens. Cold is a new process's time from `torch.compile` to the end of its
first step, with empty caches. Warm is the same with full ones.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .timing import race

CONTESTANTS = ("tcompile", "inductor")
CACHES = ("TCOMPILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")


def load(options):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model, use_cache=False)
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (options.batch, options.length))
    return model.train(options.dropout), ids


def training_step(contestant, model, ids, options):
    import torch

    if contestant == "tcompile":  # what the name "tcompile" means once the package is installed
        from tcompile.torch_backend import backend as contestant
    forward = model if contestant == "eager" else torch.compile(model, backend=contestant)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        model.zero_grad()
        loss = forward(ids, labels=ids).loss
        loss.backward()
        if options.optimizer:
            optimizer.step()
        return loss.item()

    return step


def first_step(options):
    model, ids = load(options)
    began = time.perf_counter()
    training_step(options.first_step, model, ids, options)()
    print(time.perf_counter() - began)


def steady_steps(options):
    import tcompile

    model, ids = load(options)
    steps = {name: training_step(name, model, ids, options) for name in (*CONTESTANTS, "eager")}
    losses = {name: step() for name, step in steps.items()}
    if not options.dropout and not options.optimizer:
        assert max(losses.values()) - min(losses.values()) < 1e-3, losses
    assert tcompile.stats()["fallbacks"] == 0
    times = race(steps, options.rounds)
    for name, seconds in times.items():
        ratio = times["inductor"] / seconds
        print(f"{name:9} step {seconds:6.3f} s   {ratio:.2f}x Inductor   loss {losses[name]:.4f}")


def in_new_process(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.distilgpt2", *sys.argv[1:], *arguments]
    env = os.environ | dict.fromkeys(CACHES, str(folder))
    return subprocess.check_output(command, env=env, text=True)


def compare(folder, options):
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        cold = {}
        for name in CONTESTANTS:
            cold[name], warm = (
                float(in_new_process(folder, "--first-step", name)) for _ in range(2)
            )
            print(f"{name:9} cold {cold[name]:6.1f} s   warm {warm:5.1f} s", flush=True)
        print(f"the cold start is {cold['inductor'] / cold['tcompile']:.1f}x quicker", flush=True)
    print(in_new_process(folder, "--steady"), end="")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--optimizer", action="store_true", help="add PyTorch's fused AdamW")
    parser.add_argument("--no-dropout", dest="dropout", action="store_false")
    parser.add_argument(
        "--caches", type=Path, help="keep the caches here; starts are timed only if it is empty"
    )
    parser.add_argument("--first-step", choices=CONTESTANTS, help=argparse.SUPPRESS)
    parser.add_argument("--steady", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_step:
        first_step(options)
    elif options.steady:
        steady_steps(options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare((options.caches or Path(folder)).resolve(), options)


if __name__ == "__main__":
    main()
