"""`explain`: what a function compiles to, forward and backward, with no kernel run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from ..aot.policy import Policy
from ..aot.program import Program
from ..aot.recording import Recording
from ..aot.region import Region, Request
from ..capture.capture import Capture
from ..capture.compile import check_options
from ..capture.errors import Obstacle
from ..capture.programs import Programs
from ..core.state import state, user_line
from ..ir.graph import Graph, size_hint
from ..runtime.plan import Launch, Plan


class _Stopped(BaseException):
    """The function needs a value, and nothing has been computed."""


class _DryCapture(Capture):
    """Compiles what it records, and runs none of it."""

    def __init__(self, programs: Programs, fullgraph: bool) -> None:
        super().__init__("the function", programs, fullgraph)
        self.breaks: list[Obstacle] = []
        self.compiled: list[Program] = []

    def cannot_be_skipped(self, obstacle: Obstacle) -> None:
        self.obstacle = self.obstacle or obstacle

    def interrupt(self, reason: str) -> None:
        if self.fullgraph:
            super().interrupt(reason)
        self.breaks.append(Obstacle(reason, *user_line()))
        self.flush()
        raise _Stopped

    def draw(self, generator: Any) -> Any:
        return self.constant(type(generator)()._next_key())  # the user's stream does not move

    def _run(
        self, recording: Recording, inputs: Any, outputs: Any, functions: Any, snapshots: Any
    ) -> tuple[Any, Any, Any]:
        found = self.programs.find(recording, bool(functions))
        self.compiled += [found[0]] if found else []
        return None, None, None


class Report:
    """Prints as a table; `to_dict()` has everything."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    def to_dict(self) -> dict[str, Any]:
        return self._content

    def __repr__(self) -> str:
        content = self._content
        lines = [
            f"target {content['target']}: {len(content['graphs'])} graphs, {len(content['guards'])} guards"
        ]
        for graph in content["graphs"]:
            lines.append(
                f"saved for backward {graph['saved_bytes']:,} bytes, peak {graph['peak_bytes']:,} bytes"
            )
            rows = [("", "kernel", "kind", *(name.replace("_", " ") for name in _FIGURES))]
            for half in ("forward", "backward"):
                for kernel in graph[half]:
                    figures = (
                        "-" if kernel[name] is None else f"{kernel[name]:,}" for name in _FIGURES
                    )
                    rows.append((half, kernel["name"], kernel["kind"], *figures))
            widths = [max(map(len, column)) for column in zip(*rows)]
            for row in rows:
                cells = (
                    cell.ljust(w) if i < 3 else cell.rjust(w)
                    for i, (cell, w) in enumerate(zip(row, widths))
                )
                lines.append("  ".join(cells))
        lines += [f"break at {b['file']}:{b['line']}: {b['reason']}" for b in content["breaks"]]
        if content["replayed"]:
            lines.append(f"the Python runs on every call: {content['replayed']}")
        return "\n".join(lines)


_FIGURES = ("bytes_read", "bytes_written", "flops", "registers", "spill_bytes", "shared_bytes")


def explain(
    fn: Callable[..., Any], *args: Any, target: str = "sm_90", **compile_options: Any
) -> Report:
    """Compile `fn(*args)` and its backward for a target, and run neither. It needs no GPU.

    Where the function needs a tensor's value, the report has that break and goes no further.
    """
    # Imported here, so that `import tcompile` does not wait for the code generators.
    from ..codegen.backends import TARGETS
    from ..codegen.planner import plan_kernels
    from ..runtime import triton_toolchain

    if target != "cpu" and target not in triton_toolchain.TARGETS:
        raise ValueError(
            f"target is {target!r}; expected one of cpu, {', '.join(triton_toolchain.TARGETS)}"
        )
    fullgraph, dynamic = _read_options(target, **compile_options)

    def compiler(graph: Graph) -> Plan:
        return plan_kernels(graph, TARGETS["c" if target == "cpu" else "triton"])

    policy = Policy("c" if target == "cpu" else "triton", compile_options.get("memory_budget"))
    capture = _DryCapture(Programs("the function", dynamic, compiler, policy), fullgraph)
    observer = capture.observer(fn, args, {})
    outer, state.tape = state.tape, capture
    try:
        with suppress(_Stopped):
            with observer if sys.gettrace() is None and capture.obstacle is None else nullcontext():
                _result = fn(*args)  # held, so that its tensors count as outputs
            capture.flush()
    finally:
        state.tape = outer
        for tensor, old in capture.old_grads.values():
            tensor._grad = old
    size_guards = [guard for program in capture.compiled for guard in program.context.sizes.guards]
    return Report(
        {
            "target": target,
            "breaks": [obstacle._asdict() for obstacle in capture.breaks],
            "replayed": None if capture.obstacle is None else str(capture.obstacle),
            "guards": observer.snapshot.descriptions + size_guards,
            "graphs": [_describe(program.region, target) for program in capture.compiled],
        }
    )


def _read_options(
    target: str,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "auto",
    mode: str | None = None,
    memory_budget: float | None = None,
) -> tuple[bool, bool | None]:
    if check_options(dynamic, backend, mode, memory_budget) not in (
        "auto",
        "c" if target == "cpu" else "triton",
    ):
        raise ValueError(f"backend={backend!r} does not build for the target {target}")
    return fullgraph, dynamic


def _describe(region: Region, target: str) -> dict[str, Any]:
    symbols, backward = region.context.sizes.values, None
    targets = tuple(place for place, edge in enumerate(region.edges) if edge is not None)
    if region.outputs:
        with suppress(RuntimeError):  # the function has itself run backward, which freed the graph
            request = Request(region.stock, (True,) * len(region.outputs), targets)
            backward = region.variant(request, symbols).region.plan
    saved = sum(size_hint(kept.node) for kept in region.kept if not kept.is_source)
    left = sum(size_hint(node) for node in region.graph.outputs)
    return {
        "saved_bytes": saved,
        "peak_bytes": max(
            region.plan.peak_bytes(symbols), left + backward.peak_bytes(symbols) if backward else 0
        ),
        "forward": [_kernel(launch, target) for launch in region.plan.launches],
        "backward": [_kernel(launch, target) for launch in backward.launches] if backward else [],
    }


def _kernel(launch: Launch, target: str) -> dict[str, Any]:
    from ..runtime import triton_toolchain

    binary = triton_toolchain.build(launch.code, target) if launch.kind == "triton" else None
    code = binary.function if binary else launch.code if launch.kind == "c" else None
    described = {
        "name": launch.name,
        "kind": launch.kind,
        "source": "" if code is None else code.source,
    }
    return described | {
        name: getattr(launch if hasattr(launch, name) else binary, name, None) for name in _FIGURES
    }
