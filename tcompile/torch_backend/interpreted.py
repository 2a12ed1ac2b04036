"""Has Dynamo put Triton's kernels into the graphs for this back end even where there is no GPU, or
under `TRITON_INTERPRET=1`. Left alone, it would trace into Triton's own Python there, and fail.
"""

from __future__ import annotations

import copy
import os
import sys
from functools import cache
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import TritonKernelVariable


def show_dynamo_all_kernels() -> None:
    if torch.cuda.is_available() and not os.environ.get("TRITON_INTERPRET"):
        return
    plain = VariableBuilder._wrap

    def wrap(builder: Any, value: Any) -> Any:
        if not (_is_launched(value) and _is_ours(builder.tx.output.compiler_fn)):
            return plain(builder, value)
        builder.install_guards(GuardBuilder.ID_MATCH)
        return TritonKernelVariable(_as_on_a_gpu(value), None, None, source=builder.source)

    VariableBuilder._wrap = wrap


def _is_launched(value: object) -> bool:
    """Dynamo traces an outermost `heuristics` itself."""
    runtime = sys.modules.get("triton.runtime")
    if runtime is None or not issubclass(type(value), runtime.KernelInterface):
        return False
    return not isinstance(value, runtime.Heuristics)


def _is_ours(backend: Any) -> bool:
    backend = getattr(backend, "_torchdynamo_orig_backend", backend)
    backend = getattr(backend, "compiler_fn", backend)
    return str(getattr(backend, "__module__", "")).startswith("tcompile.")


@cache
def _as_on_a_gpu(kernel: Any) -> Any:
    """The kernel with a `JITFunction` innermost. If PyTorch launches that, it is still interpreted."""
    from triton.runtime import Autotuner, Heuristics, JITFunction

    if isinstance(kernel, JITFunction):
        return kernel
    if not isinstance(kernel, Autotuner | Heuristics):
        twin = JITFunction(kernel.fn, **kernel.kwargs)
        twin.run = kernel.run
        twin.hash = str(id(kernel))  # Triton cannot hash one that calls interpreted functions
        return twin
    if (inner := _as_on_a_gpu(kernel.fn)) is not kernel.fn:
        kernel = copy.copy(kernel)
        kernel.fn = inner
    return kernel
