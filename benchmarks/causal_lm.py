"""Peak memory and time of a Hugging Face Llama's training step, with a vocabulary of 128,000.

    python -m benchmarks.causal_lm [--device cuda --bf16] [--tokens N] [--width N] [--layers N]

The model is unchanged, has random weights, and returns its logits beside the loss. A step is forward
and backward. Each contestant has a process of its own, and they take turns. The peak is the most
memory that steps have added to the model's: resident memory on a CPU, allocated memory on a GPU.
"""

import argparse
import ctypes
import gc
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

CONTESTANTS = ("eager", "inductor", "tcompile", "tcompile, lazy_outputs")


def training_step(contestant, options):
    import torch
    import transformers

    from tcompile.torch_backend import backend

    transformers.logging.set_verbosity_error()
    config = transformers.LlamaConfig(
        vocab_size=128_000,
        hidden_size=options.width,
        intermediate_size=3 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 64,
        use_cache=False,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    model = forward = transformers.LlamaForCausalLM(config).to(options.device, dtype)
    ids = torch.randint(config.vocab_size, (options.tokens // 512, 512), device=options.device)
    if contestant == "inductor":
        forward = torch.compile(model)
    elif contestant != "eager":
        forward = torch.compile(
            model, backend=backend, options={"lazy_outputs": "lazy" in contestant}
        )

    def step():
        output = forward(ids, labels=ids)
        output.loss.backward()
        model.zero_grad()
        return output.loss.item()

    return step


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(step, device):
    """Of two steps, since the second may find memory that the first has kept."""
    import torch

    import tcompile

    gc.collect()
    tcompile.empty_cache()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(), step()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    step(), step()
    return resident("VmHWM") - before


def serve(options):
    """Reports the loss and the peak, and then times a step for each line that it is sent."""
    step = training_step(options.serve, options)
    print(step(), peak_of(step, options.device), flush=True)
    for _ in sys.stdin:
        began = time.perf_counter()
        step()
        print(time.perf_counter() - began, flush=True)


def compare():
    env = os.environ | {"THP_MEM_ALLOC_ENABLE": "1"}  # huge pages for PyTorch, as ours has
    workers, facts = {}, {}
    for name in CONTESTANTS:
        command = [sys.executable, "-m", "benchmarks.causal_lm", *sys.argv[1:], "--serve", name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers[name] = subprocess.Popen(command, env=env, text=True, **pipes)
        facts[name] = [float(word) for word in workers[name].stdout.readline().split()]
    times = {name: [] for name in CONTESTANTS}
    for _ in range(3):
        for name, worker in workers.items():
            print(file=worker.stdin, flush=True)
            times[name].append(float(worker.stdout.readline()))
    for name, worker in workers.items():
        worker.communicate()
        (loss, peak), seconds = facts[name], statistics.median(times[name])
        share = peak / facts["inductor"][1]
        speed = statistics.median(times["inductor"]) / seconds
        print(
            f"{name:23} peak {peak / 1e6:6.0f} MB ({share:.2f} of Inductor's)   "
            f"step {seconds:6.3f} s ({speed:.2f}x Inductor)   loss {loss:.4f}"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--tokens", type=int, default=2048, help="in sequences of 512")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--serve", choices=CONTESTANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options)
    else:
        compare()


if __name__ == "__main__":
    main()
