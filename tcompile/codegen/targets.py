"""The code generators. Each prints a step as a launch, and has an executor for the CPU.

A printer is imported on first use: a process whose plans come from disk needs none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..ir import primitives as P
from ..ir.graph import Node
from ..machine.options import CompileOptions
from ..passes.primitives import DirectConvolution
from ..runtime.cpu.executor import CExecutor
from ..runtime.plan import Executor, Launch
from ..schedule.grouped import Grouped
from ..schedule.kernel import Kernel
from ..schedule.step import Bundle, Step
from ..schedule.tiled import Tiled
from .arguments import Names


@dataclass(frozen=True)
class Target:
    """A code generator: how it prints a step, and what runs its launches on CPU tensors."""

    print: Callable[[Step, CompileOptions, Names], Launch]
    executor: Callable[[list[Launch], int], Executor]  # is given the number of slots too
    # If it can bundle small kernels: see `schedule/bundle.py`.
    arguments_of: Callable[[Kernel], int | None] | None = None


def _print_c(step: Step, options: CompileOptions, names: Names) -> Launch:
    """Print a step with the C printer for its kind of job."""
    from .c import attention as c_attention
    from .c import convolution as c_convolution
    from .c import epilogue as c_epilogue
    from .c import grouped as c_grouped
    from .c import kernel as c_kernel
    from .c import matmul as c_matmul
    from .c import rows as c_rows

    job, chip = step.job, options.chip
    if isinstance(job, Kernel):
        return c_kernel.generate(job, chip)
    if isinstance(job, Grouped):
        return c_grouped.generate(job, chip)
    if isinstance(job, Tiled):
        return (c_epilogue if job.part is None else c_attention).generate(job, chip)
    assert isinstance(job, Node)
    if job.op is P.Matmul:
        return c_matmul.generate(job, chip)
    if job.op is DirectConvolution:
        return c_convolution.generate(job, chip)
    templates = dict.fromkeys(P.ORDERS, c_rows.generate)
    return templates[job.op](job)


def _print_triton(step: Step, options: CompileOptions, names: Names) -> Launch:
    from .triton import attention as triton_attention
    from .triton import bundle as triton_bundle
    from .triton import grouped as triton_grouped
    from .triton import kernel as triton_kernel
    from .triton import matmul as triton_matmul
    from .triton import rows as triton_rows

    job = step.job
    if isinstance(job, Kernel):
        return triton_kernel.generate(job, options, names)
    if isinstance(job, Grouped):
        return triton_grouped.generate(job, options, names)
    if isinstance(job, Tiled):
        printer = triton_matmul if job.part is None else triton_attention
        return printer.generate(job, options, names)
    if isinstance(job, Bundle):
        return triton_bundle.generate(step)
    assert isinstance(job, Node)
    return triton_rows.generate(job)


def _triton_arguments(kernel: Kernel) -> int | None:
    from .triton.bundle import arguments_of

    return arguments_of(kernel)


def _triton_interpreter(launches: list[Launch], slots: int) -> Executor:
    from ..runtime.triton.interpreter import TritonInterpreter  # its imports are slow

    return TritonInterpreter(launches, slots)


TARGETS = {
    "c": Target(_print_c, CExecutor),
    "triton": Target(_print_triton, _triton_interpreter, _triton_arguments),
}


def target_of(options: CompileOptions) -> Target:
    """The options' target. The NumPy back end saves what C would, so it has C's."""
    return TARGETS["c" if options.backend == "numpy" else options.backend]
