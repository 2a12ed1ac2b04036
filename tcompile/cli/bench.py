"""`tcompile bench`: eager against compiled, for the whole step and kernel by kernel."""

from __future__ import annotations

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from ..aot.region import Region
from ..autograd._internal import GraphFreed
from ..capture.compile import compile
from ..codegen.backends import built_parts
from ..core.nested import leaves_of
from ..core.tensor import Tensor
from ..ir.dtypes import float32
from ..ir.graph import Node
from ..ir.interpret import evaluate_node, interpret
from ..ir.layout import CPU, Device, Meta
from ..ops.convert import tensor
from ..ops.layouts import in_order
from ..report.describe import FORMAT, Data, kernel_provenance, library_of
from ..report.explain import module_of
from ..report.joint import Half, JointView, Value
from ..report.stages import printable, short_lines
from ..report.summary import Rows, alike, count, duration, identity, ops, plural, size, table, title
from ..runtime import devices, events
from ..runtime.cpu.threads import get_num_threads
from ..runtime.memory import array_at
from ..runtime.plan import Symbols
from .errors import UsageError, users_code
from .loading import Subject
from .specs import Inputs, TensorSpec

FEWEST_RUNS, MOST_RUNS = 3, 1000


def random_arguments(inputs: Inputs, device: Device) -> list[Any]:
    rng = np.random.default_rng(0)

    def draw(spec: TensorSpec) -> Tensor:
        shape, is_real = spec.sized(inputs.sizes), spec.dtype.is_floating_point
        try:
            values = (
                rng.standard_normal(shape, np.float32)
                if is_real
                else rng.integers(spec.below, size=shape)
            )
        except MemoryError:
            raise UsageError(f"bench needs real inputs, and {list(shape)} is too large") from None
        drawn = tensor(values, dtype=spec.dtype, device=device)
        return in_order(drawn, spec.memory_order()).requires_grad_(spec.is_trained)

    return [draw(spec) if isinstance(spec, TensorSpec) else spec for spec in inputs.specs]


class _Step:
    """One forward and backward. The outputs' gradients are random, so that no work can be skipped.

    `library` is tcompile or PyTorch, which are spelled alike.
    """

    def __init__(self, library: Any, subject: Subject, inputs: Inputs, device: Device) -> None:
        self._library, self._inputs, self._device = library, inputs, device
        self._args = self._drawn(inputs)
        module = module_of(subject.function)
        weights = list(module.to(str(device)).parameters()) if module is not None else []
        self._trained = [x for x in self._args + weights if getattr(x, "requires_grad", False)]
        self._seeds: list[Tensor] = []
        self._has_backward = False  # whether the function is a whole training step

    def _drawn(self, inputs: Inputs) -> list[Any]:
        drawn = random_arguments(inputs, self._device)
        if self._library.Tensor is Tensor:
            return drawn
        return [
            self._library.from_dlpack(x.detach()).clone().requires_grad_(x.requires_grad)
            if isinstance(x, Tensor)
            else x
            for x in drawn
        ]

    def _tensors_in(self, result: Any) -> list[Tensor]:
        return [x for x in leaves_of(result) if isinstance(x, self._library.Tensor)]

    def is_repeatable(self) -> bool:
        """Whether the calls so far have left its inputs and weights as they were."""
        changed = any(x._version for x in self._tensors_in(self._args))
        return not (self._has_backward or changed)

    def __call__(self, function: Callable[..., Any]) -> list[Tensor]:
        args, kwargs = self._inputs.arguments(self._args)
        result = function(*args, **kwargs)
        outputs = self._tensors_in(result)
        ends = [result["loss"]] if isinstance(result, dict) and "loss" in result else outputs
        roots = [x for x in self._tensors_in(ends) if x.requires_grad and not self._has_backward]
        if roots and not self._seeds:
            specs = [TensorSpec(float32, tuple(root.shape)) for root in roots]
            self._seeds = [x.to(r.dtype) for x, r in zip(self._drawn(Inputs(specs, {})), roots)]
        try:
            outputs += self._gradients(roots) if roots else []
        except RuntimeError as error:
            if not isinstance(error, GraphFreed) and "a second time" not in str(error):
                raise  # PyTorch has no class for that one
            self._has_backward = True
        if self._device is not CPU:
            devices.gpu_of(self._device).synchronize()
        return outputs

    def _gradients(self, roots: list[Tensor]) -> list[Tensor]:
        autograd = self._library.autograd
        if not self._trained:  # it trains tensors from outside
            autograd.backward(roots, self._seeds)
            return []
        found = autograd.grad(roots, self._trained, self._seeds, allow_unused=True)
        return [gradient for gradient in found if gradient is not None]

    def compiled(self, function: Callable[..., Any], options: Data) -> Any:
        """The function, newly compiled by the library. `options` are those of our `compile`."""
        if self._library.Tensor is Tensor:
            return compile(function, **options)
        from ..torch_backend import backend

        ours = {name: options[name] for name in ("backend", "memory_budget", "lazy_outputs")}
        return self._library.compile(
            function,
            backend=lambda graph, inputs: backend(
                graph, inputs, mode=options["mode"], options=ours
            ),
            fullgraph=options["fullgraph"],
            dynamic=options["dynamic"],
        )


def _runs(work: Callable[[], object], seconds: float) -> list[tuple[float, float]]:
    """Call `work` repeatedly for about this long. Gives the start and the length of each call."""
    found: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while len(found) < FEWEST_RUNS or (time.perf_counter() < end and len(found) < MOST_RUNS):
        start = time.perf_counter()
        work()
        found.append((start, time.perf_counter() - start))
    return found


class _Stopwatch:
    """Has a region's plan run one launch at a time, and times each."""

    def __init__(self, region: Region, executor: Any, device: Device) -> None:
        self.region, self._device = region, device
        self.times: list[list[tuple[float, float]]] = [[] for _ in region.plan.launches]
        self.inputs: list[np.ndarray] | None = None  # copies, from one call
        self._run, executor.run = executor.run, self._one_by_one

    def _one_by_one(self, prepared: Any, pointers: list[int], begin: int, end: int) -> int:
        """Stand in for the executor's `run`: make the launches singly, and note each one's time."""
        is_plain = self._device is CPU and not self.region.context.sizes.values
        is_plain = is_plain and all(x.kind != "user" for x in self.region.plan.launches)
        if self.inputs is None and is_plain:
            self.inputs = [
                array_at(address, Meta(x.shape, x.strides, x.dtype, CPU)).copy(order="K")
                for x, address in zip(self.region.graph.inputs, pointers)
            ]
        errors: list[int] = []
        for number in range(begin, end):

            def launch(number: int = number) -> None:
                errors.append(self._run(prepared, pointers, number, number + 1))

            start = time.perf_counter()
            if self._device is CPU:
                launch()
                seconds = time.perf_counter() - start
            else:
                seconds = devices.gpu_of(self._device).milliseconds(launch) / 1e3
            self.times[number].append((start, seconds))
            if errors[-1]:
                return errors[-1]
        return 0

    def in_numpy(self, half: Half) -> dict[Value, float]:
        """The seconds that each of the half's values takes as a NumPy operation of its own."""
        best: dict[Value, float] = {}

        def timed(node: Node, operands: list[Any], symbols: Symbols) -> Any:
            start = time.perf_counter()
            result = evaluate_node(node, operands, symbols)
            seconds, value = time.perf_counter() - start, half.value_of[node]
            best[value] = min(seconds, best.get(value, seconds))
            return result

        for _ in range(2):
            interpret(self.region.graph, self.inputs or (), {}, timed)
        return best


def _difference(got: list[Tensor], wanted: list[Tensor]) -> float:
    """The largest difference between tensors, relative to each one's largest entry. NaNs must match."""
    arrays, others = ([x.detach().cpu().double().numpy() for x in each] for each in (got, wanted))
    scales = [np.abs(b[np.isfinite(b)]).max(initial=0) for b in others]
    # A gradient that should be zero, as a bias's before a norm, is all rounding error.
    worst, least = 0.0, max(scales, default=0) / 100 or 1.0
    for a, b, own in zip(arrays, others, scales, strict=True):
        unequal, scale = (a != b) & ~(np.isnan(a) & np.isnan(b)), max(own, least)
        gaps = np.nan_to_num(np.abs(a[unequal] - b[unequal]) / scale, nan=1.0, posinf=1.0)
        worst = max(worst, float(gaps.max(initial=0)))
    return worst


def bench(
    subject: Subject,
    inputs: Inputs,
    device: Device,
    seconds: float,
    options: Data,
    under_pytorch: bool = False,
) -> tuple[Data, Data]:
    """The results, and the last timed step in Chrome's trace format."""
    library = sys.modules["torch" if under_pytorch else "tcompile"]
    function, step = subject.function, _Step(library, subject, inputs, device)
    compiled, watches = (
        step.compiled(function, options),
        list[tuple[events.CompilerEvent, _Stopwatch]](),
    )

    def watch(event: events.CompilerEvent) -> None:
        region = event.facts.get("region")
        parts = None if region is None else built_parts(region.executable)
        if parts is not None:
            watches.append((event, _Stopwatch(event.facts["region"], parts[1], device)))

    with users_code(), redirect_stdout(StringIO()):  # it would print in every run
        library.manual_seed(0)
        wanted = [x.detach().clone() for x in step(function)]
        library.manual_seed(0)
        start = time.perf_counter()
        got = step(compiled)
        first_call = time.perf_counter() - start
        difference = _difference(got, wanted) if step.is_repeatable() else None
        eager = _runs(lambda: step(function), seconds)
        whole = _runs(lambda: step(compiled), seconds)
        # A copy is timed launch by launch, which a CUDA graph would hide.
        mode: Any = None if options["mode"] == "reduce-overhead" else options["mode"]
        watched = step.compiled(function, options | {"mode": mode})
        with events.listening(watch):
            step(watched)
        last = _runs(lambda: step(watched), seconds)[-1]
    kernels, spans = _kernels(watches, since=last[0])
    content = {
        "format": FORMAT,
        "function": subject.name,
        "device": str(device),
        "threads": get_num_threads(),
        "eager_seconds": statistics.median(length for _, length in eager),
        "compiled_seconds": statistics.median(length for _, length in whole),
        "runs": {"eager": len(eager), "compiled": len(whole)},
        "first_call_seconds": first_call,
        "largest_difference": difference,
        "kernels": kernels,
    }
    steps: list[Any] = [("compiled step", 0.0, last[1], {}), *spans]
    rows: list[Any] = [(1, steps), (2, [("eager step", 0.0, content["eager_seconds"], {})])]
    trace = [
        {
            "name": name,
            "ph": "X",
            "pid": 1,
            "tid": row,
            "ts": at * 1e6,
            "dur": s * 1e6,
            "args": args,
        }
        for row, own in rows
        for name, at, s, args in own
    ]
    return content, {"traceEvents": trace, "displayTimeUnit": "ms"}


def _kernels(
    watches: list[tuple[events.CompilerEvent, _Stopwatch]], since: float
) -> tuple[list[Data], list[Any]]:
    """The report's entry for each timed launch, and the spans for a Chrome trace from `since` on."""
    kernels, spans, numbers = [], [], Counter[str]()
    for event, forward in watches:
        if event.kind != "compile":
            continue
        backwards = (
            (e.facts["variant"], w) for e, w in watches if e.facts.get("forward") is forward.region
        )
        variant, backward = next(backwards, (None, None))
        joint = JointView(forward.region, variant, None)
        counted: set[Value] = set()  # eager computes nothing twice
        for (name, half), watch in zip(joint.halves.items(), filter(None, (forward, backward))):
            in_numpy = watch.in_numpy(half) if watch.inputs is not None else None
            for launch, values, times in zip(half.plan.launches, half.computed, watch.times):
                own = [value for value in values if value not in counted]
                counted.update(own)
                kernel = {
                    "id": f"{name[0]}{numbers[name]}",
                    "name": launch.name,
                    "library": library_of(launch),
                    **kernel_provenance(values),
                    "bytes": launch.work.nbytes,
                    "flops": launch.work.flops,
                    "seconds": statistics.median(s for _, s in times) if times else 0.0,
                    "eager_seconds": sum(in_numpy.get(x, 0) for x in own) if in_numpy else None,
                }
                numbers[name] += 1
                kernels.append(kernel)
                about = {
                    "id": kernel["id"],
                    "ops": kernel["ops"],
                    "at": short_lines(kernel["lines"]),
                }
                spans += [(launch.name, at - since, s, about) for at, s in times if at >= since]
    return kernels, spans


def report(content: Data) -> Iterator[RenderableType]:
    """The results of `bench` as tables: the whole step, and then each kernel."""
    eager, compiled = content["eager_seconds"], content["compiled_seconds"]
    threads = f", {plural(content['threads'], 'thread')}" if content["device"] == "cpu" else ""
    yield Text.assemble(
        (printable(content["function"]), "bold"), f" on {content['device']}{threads}"
    )
    whole = table("", ">", "")
    whole.add_row("eager", duration(eager), f"median of {content['runs']['eager']}")
    whole.add_row("compiled", duration(compiled), Text(f"{eager / compiled:.2f}x as fast", "bold"))
    whole.add_row("first call", duration(content["first_call_seconds"]), "compilation included")
    if (difference := content["largest_difference"]) is not None:
        whole.add_row(
            "difference", f"{difference:.1e}", "from eager, relative to the largest entry"
        )
    yield whole
    total = sum(kernel["seconds"] for kernel in content["kernels"]) or 1.0
    names = "id", "kernel", "ops", "lines", ">eager", ">compiled", ">share", ">bytes/s", ">FLOPs/s"
    rows = Rows(*names)
    groups = alike(content["kernels"], lambda k: (k["name"], k["bytes"], ops(k), repr(k["lines"])))
    for group in groups:
        first = group[0]
        seconds = sum(kernel["seconds"] for kernel in group)
        rate = len(group) / (seconds or 1.0)
        unfused = sum(kernel["eager_seconds"] or 0 for kernel in group)
        rows.add_row(
            *identity(group),
            duration(unfused) if unfused else "",
            duration(seconds),
            f"{seconds / total:.0%}",
            size(first["bytes"] * rate),
            count(first["flops"] * rate),
        )
    if groups:
        yield from (title("Kernels", ": eager is the same primitives, one by one in NumPy"), rows)
