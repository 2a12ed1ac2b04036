"""`tcompile demo`: trains a small transformer on Python's own reference text, byte by byte."""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.syntax import Syntax
from rich.table import Table

from .. import nn, optim
from ..autograd import no_grad
from ..capture.compile import compile
from ..core.tensor import Tensor
from ..nn import functional as F
from ..ops.convert import tensor
from ..ops.creation import arange, zeros
from ..ops.random import manual_seed
from ..report.describe import has_triton
from ..report.explain import explain
from ..runtime.counters import launches

BATCH, CONTEXT, WIDTH, HEADS, LAYERS, SYMBOLS = 16, 64, 96, 4, 2, 128
TIMED_STEPS = 7


class Block(nn.Module):
    """One transformer layer: causal self-attention and an MLP, each after a layer norm."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            t.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A small language model, which predicts the next byte of ASCII text."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.places = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))
        for table in (self.symbols, self.places):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.symbols(ids) + self.places(arange(ids.size(1)))))

    def loss(self, windows: Tensor) -> Tensor:
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def _corpus() -> tuple[str, Any]:
    """Text that is already on this machine: what `help()` shows, or else NumPy's docstrings."""
    if importlib.util.find_spec("pydoc_data"):
        name = "the Python language reference"
        parts = importlib.import_module("pydoc_data.topics").topics.values()
    else:
        name = "NumPy's docstrings"
        parts = [inspect.getdoc(member) or "" for member in vars(np).values()]
    text = " ".join(" ".join(parts).split()).encode("ascii", "ignore")
    return name, np.frombuffer(text, np.uint8).astype(np.int64)


def _median_ms(step: Callable[[], object]) -> float:
    times = [time.perf_counter()]
    for _ in range(TIMED_STEPS):
        step()
        times.append(time.perf_counter())
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(times))


@no_grad()
def _sample(model: Transformer, prompt: str, length: int) -> str:
    ids = list(prompt.encode())
    for _ in range(length):
        ids.append((model(tensor([ids[-CONTEXT:]]))[0, -1] / 0.6).softmax(-1).multinomial(1).item())
    return "".join(chr(i) if chr(i).isprintable() else "?" for i in ids)


def _show_kernel(console: Console) -> None:
    if not has_triton():
        console.print("Triton is not published for this platform, so no GPU kernel is shown.")
        return
    x, y = (zeros(8192, 1024, device="meta") for _ in range(2))
    report = explain(lambda x, y: F.rms_norm(x + y, (1024,)), x, y)
    (kernel,) = report.to_dict()["graphs"][0]["forward"]
    console.print(
        "\nrms_norm(x + y) as one Triton kernel, compiled for an H100 and not run "
        f"({kernel['registers']} registers):"
    )
    source = kernel["source"][kernel["source"].index("@triton.jit") :].rstrip()
    # The nearest line outside this package is the command's launcher, which explains nothing.
    source = re.sub(r"\n *# \S+:\d+\b.*", "", source)
    console.print(Syntax(source, "python", background_color="default", word_wrap=True))


def run(steps: int) -> None:
    """Train the model, time eager against compiled, and show a sample of its text and one kernel."""
    console, (name, corpus), rng = Console(highlight=False), _corpus(), np.random.default_rng(0)
    manual_seed(0)
    model = Transformer()
    compiled = compile(model.loss, fullgraph=True)
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    count = sum(parameter.numel() for parameter in model.parameters())
    console.print(
        f"Training a transformer of {count:,} parameters on {name} ({len(corpus):,} bytes)."
    )

    def gradients(loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        starts = rng.integers(len(corpus) - CONTEXT, size=(BATCH, 1))
        optimizer.zero_grad()
        loss = loss_of(tensor(corpus[starts + np.arange(CONTEXT + 1)]))
        loss.backward()
        return loss

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    start = time.perf_counter()
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("compiling", total=steps)
        for step in range(1, steps + 1):
            loss = gradients(compiled).item()
            optimizer.step()
            if step == 1:
                first_step = time.perf_counter() - start
            if step in (1, steps) or step % 50 == 0:
                progress.console.print(f"step {step:4}   loss {loss:.3f}")
            progress.update(task, advance=1, description=f"loss {loss:.3f}")

    before = sum(launches.values())
    compiled_ms = _median_ms(lambda: gradients(compiled))
    kernels = (sum(launches.values()) - before) // TIMED_STEPS
    eager_ms = _median_ms(lambda: gradients(model.loss))
    table = Table(show_header=False, box=None)
    table.add_row("forward and backward, eager (NumPy)", f"{eager_ms:.1f} ms")
    table.add_row(
        "forward and backward, compiled", f"{compiled_ms:.1f} ms ({eager_ms / compiled_ms:.1f}x)"
    )
    table.add_row("kernels launched for them", str(kernels))
    table.add_row("first step, compilation included", f"{first_step:.1f} s")
    console.print("", table, "")
    console.print(
        f"It now writes: {_sample(model, 'The function ', 120)}", markup=False, emoji=False
    )
    _show_kernel(console)
