"""PyTorch is the oracle. It has no GPU here, so its launches go to Triton's own interpreter."""

import torch
import triton
from triton.runtime import interpreter

from tcompile.runtime.triton.interpreter import corrected_interpreter


def interpret_pytorchs_launches(monkeypatch):
    """As TRITON_INTERPRET=1 would. Gives the names of the kernels that it launches from now on."""
    ran = []

    @torch.compiler.disable
    def run(kernel, *args, grid, warmup, **kwargs):
        ran.append(kernel.__name__)
        with corrected_interpreter():
            interpreter.InterpretedFunction(kernel.fn).run(*args, grid=grid, warmup=False, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(triton.runtime.Autotuner, "_bench", lambda *args, **kwargs: [1.0] * 3)
    return ran
