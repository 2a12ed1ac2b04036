"""What each command does with its parsed options. Each gives the exit status."""

from __future__ import annotations

import fnmatch
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace

from rich.progress import track
from rich.syntax import Syntax

from ..capture.compile import check_options
from ..core.state import state
from ..ir.layout import CPU, Device
from ..report import summary
from ..report.describe import Data, Tracker, has_triton
from ..report.dry import Options
from ..report.explain import Report, check_stage, named_arguments, report_on, tensor_names
from ..report.outside import reachable
from ..report.page import page
from ..report.pytorch import report_on_pytorch
from ..report.split import NoSuchWeight
from ..report.stages import KERNEL_STAGES, printable
from ..runtime import cache as disk
from ..runtime import devices
from ..runtime.triton.function import TritonFunction
from .errors import UsageError, check_output, note, users_code, write_output
from .loading import Subject, load, pytorch_arguments
from .run import named_script
from .sizes import Prober, with_leading_size_free
from .specs import Inputs, parse_inputs


@contextmanager
def _as_usage(*kinds: type[BaseException]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from None


def _compile_options(options: Namespace) -> Data:
    names = ("fullgraph", "dynamic", "backend", "mode", "memory_budget", "lazy_outputs")
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def _checked_options(options: Namespace, target: str) -> Options:
    with _as_usage(ValueError, TypeError, NotImplementedError):
        names = [name for name in ("optimizer_states", "device_memory") if name in options]
        more = {name: getattr(options, name) for name in names}
        if (weights := getattr(options, "split_backward", None)) is not None:
            more["split_backward"] = weights or True
        return Options(target, **_compile_options(options), **more)


def _json(content: object) -> str:
    return json.dumps(content, indent=1) + "\n"


def _progress(kernels: list[TritonFunction]) -> Iterable[TritonFunction]:
    errors = summary.console(sys.stderr)
    if not errors.is_terminal:
        return kernels
    return track(kernels, "Compiling kernels", console=errors, transient=True)


def inspect(options: Namespace) -> int:
    """`tcompile inspect`: compile a function without running it, and print its report or one stage."""
    stage, is_c = options.show, "c" in (options.show, options.backend)
    checked = _checked_options(options, options.target or ("cpu" if is_c else "sm_90"))
    if stage != "summary":
        with _as_usage(ValueError):
            check_stage(stage, checked.target)
        if options.json:
            raise UsageError("--json prints everything, so it takes no --show")
        if options.kernel and stage not in KERNEL_STAGES:
            raise UsageError(f"--kernel chooses kernels, and the stage {stage} has none")
    if checked.target != "cpu" and not has_triton():
        if stage in ("ptx", "sass"):
            raise UsageError(f"{stage} needs Triton, which is not installed")
        note("Triton is not installed, so registers, spills and shared memory are left out")
    inputs = parse_inputs(options.inputs)
    state.imagined_gpu = None if checked.target == "cpu" else CPU
    subject = load(options.function, inputs, under_pytorch=options.torch)
    check_output(options.html, subject.file)
    needs_binaries = options.html or stage in ("summary", "triton")
    make = _report_under_pytorch if options.torch else _report
    with _as_usage(NoSuchWeight):
        report = make(subject, inputs, checked, _progress if needs_binaries else None)
    if options.html:
        write_output(options.html, report.to_html())
        note(f"wrote {options.html}")
    if options.kernel:
        _keep_matching(report.to_dict(), options.kernel)
    if options.json:
        sys.stdout.write(_json(report.to_dict()))
    elif stage == "summary":
        summary.show(summary.summary(report.to_dict()))
    else:
        _show_stage(report, stage)
    return 0


def _report(subject: Subject, inputs: Inputs, options: Options, track: Tracker | None) -> Report:
    prober = Prober(subject, inputs)
    example = prober.run(inputs.sizes, fullgraph=options.fullgraph)
    example.run.name = subject.name
    names = tensor_names(subject.function, *inputs.arguments(example.args))
    return report_on(example.run, names, options, prober.like(example), track)


def _report_under_pytorch(
    subject: Subject, inputs: Inputs, options: Options, track: Tracker | None
) -> Report:
    args, kwargs = inputs.arguments(pytorch_arguments(inputs))
    reached = reachable(subject.function, named_arguments(subject.function, args) | kwargs)
    with users_code(), redirect_stdout(sys.stderr):
        content, joints = report_on_pytorch(subject.function, args, kwargs, reached, options, track)
    return Report(content | {"function": subject.name}, joints)


def _keep_matching(content: Data, patterns: list[str]) -> None:
    halves = [(graph, half) for graph in content["graphs"] for half in ("forward", "backward")]
    kernels = [kernel for graph, half in halves for kernel in graph[half]]

    def matches(kernel: Data, pattern: str) -> bool:
        names, pattern = [kernel["name"], *kernel["ops"]], pattern.lower()
        if any(other["id"] == pattern for other in kernels):
            return bool(kernel["id"] == pattern)
        return any(pattern in name or fnmatch.fnmatchcase(name, pattern) for name in names)

    for pattern in patterns:
        if not any(matches(kernel, pattern) for kernel in kernels):
            known = ", ".join(list(dict.fromkeys(kernel["name"] for kernel in kernels))[:12])
            raise UsageError(f"no kernel matches {pattern!r}; there are {known or 'none'}")
    for graph, half in halves:
        graph[half] = [k for k in graph[half] if any(matches(k, p) for p in patterns)]


def _show_stage(report: Report, stage: str) -> None:
    text, out = report.stage(stage), summary.console()
    if out.is_terminal and stage != "guards":
        language = KERNEL_STAGES[stage][0] if stage in KERNEL_STAGES else "python"
        out.print(Syntax(text.rstrip(), language, theme="ansi_dark", word_wrap=True))
    else:
        sys.stdout.write(text)
    for obstacle in summary.obstacles(report.to_dict()):
        summary.console(sys.stdout if stage == "guards" else sys.stderr).print(obstacle)


def export(options: Namespace) -> int:
    if options.target == "cpu":
        raise UsageError("export writes Triton kernels, so its target cannot be cpu")
    checked, inputs = _checked_options(options, options.target), parse_inputs(options.inputs)
    if inputs.keywords:
        raise UsageError(
            "export takes no keyword inputs; name a lambda: 'FILE.py:lambda x: f(k=x)'"
        )
    # The file calls the libraries through PyTorch's operators.
    checked.checked = replace(checked.checked, under_pytorch=True, serves_ones=True)
    state.imagined_gpu = CPU
    subject = load(options.function, inputs, under_pytorch=options.torch)
    check_output(options.output, subject.file)
    if not options.torch:
        return _export(subject, inputs, checked, options)
    from ..torch_backend.translated import Translated, Untranslatable

    subject = subject._replace(function=Translated(subject.function), is_observable=False)
    with _as_usage(Untranslatable):
        return _export(subject, inputs, checked, options)


def _export(subject: Subject, inputs: Inputs, checked: Options, options: Namespace) -> int:
    from .export.source import Export

    if not options.fixed:
        Prober(subject, inputs).run(inputs.sizes, observe=False)  # its own errors come first
        freer = with_leading_size_free(subject, inputs)
        if freer is None:
            note(f"{subject.name} fails at other leading sizes, so they stay fixed")
        inputs = freer or inputs
    name = options.name or subject.name
    write_output(options.output, Export(subject, inputs, checked, name).source())
    shapes = ", ".join(str(spec) for spec in inputs.specs)
    print(printable(f"wrote {options.output}: {name}({shapes})"))
    return 0


def trace(options: Namespace) -> int:
    from .trace import Trace, report

    script, *arguments = named_script(options.script, "trace")
    for path in (options.json, options.html):
        check_output(path, script)
    # The script may change the working folder.
    files = [path and os.path.abspath(path) for path in (options.json, options.html)]
    tracer, process, stdout = Trace(script), os.getpid(), sys.stdout
    status = tracer.run(arguments)
    if os.getpid() != process:  # a child that the script forked
        return status
    sys.stdout = stdout
    content = tracer.content(options.target, with_kernels=any(files))
    for path, render in zip(files, (_json, page)):
        if path:
            write_output(path, render(content))
    summary.show(report(content))
    return status


def bench(options: Namespace) -> int:
    """`tcompile bench`: time a function, eager and compiled, and print the results."""
    from .bench import bench, report

    with _as_usage(ValueError, TypeError, RuntimeError):
        name = check_options(options.dynamic, options.backend, options.mode, options.memory_budget)
        device = Device("cuda:0" if options.device == "cuda" else options.device)
        if device is not CPU and device.type != "cuda":
            raise ValueError(f"bench needs values, so it cannot use the device {device}")
        if device is not CPU:
            devices.gpu_of(device)
        if name == "numpy":
            raise ValueError("the back end numpy has no kernels to time")
    inputs = parse_inputs(options.inputs)
    subject = load(options.function, inputs, needs_values=True, under_pytorch=options.torch)
    check_output(options.chrome_trace, subject.file)
    with summary.console(sys.stderr).status("Timing"):
        chosen = _compile_options(options)
        content, spans = bench(subject, inputs, device, options.seconds, chosen, options.torch)
    if options.chrome_trace:
        write_output(options.chrome_trace, _json(spans))
    if options.json:
        sys.stdout.write(_json(content))
    else:
        summary.show(report(content))
    return 0


def doctor(options: Namespace) -> int:
    from .doctor import examine, report

    findings = list(examine())
    if options.json:
        sys.stdout.write(_json([finding._asdict() for finding in findings]))
    else:
        summary.show(report(findings))
    return int(any(finding.status == "broken" for finding in findings))


def cache(options: Namespace) -> int:
    entries, nbytes = disk.size()
    held = f"{entries:,} {'entry' if entries == 1 else 'entries'}, {summary.size(nbytes)}"
    with _as_usage(OSError, ValueError):
        if options.action == "clear":
            disk.clear()
            print(f"removed {held} from {disk.root()}")
        else:
            print(f"{disk.root()}\n{held} of at most {summary.size(disk.limit())}")
    return 0


def demo(options: Namespace) -> int:
    from .demo import run

    run(options.steps)
    return 0
