"""`tcompile doctor`: tries each part of the compiler, and says how to mend what fails."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from ..capture.compile import compile
from ..ir.dtypes import bfloat16
from ..ir.layout import Device
from ..machine.backends import resolve_backend
from ..nn import functional
from ..ops.convert import tensor
from ..ops.creation import ones
from ..report.describe import has_triton
from ..report.explain import explain
from ..report.stages import printable
from ..report.summary import plural, size, table
from ..runtime import cache, counters, devices
from ..runtime.cpu import toolchain as c_toolchain
from ..runtime.cpu.threads import cores, get_num_threads
from ..runtime.cuda import cublas, cudnn, provider, verdicts
from ..runtime.cuda import device as cuda_device
from ..version import __version__

_COLOURS = {"ok": "green", "absent": "yellow", "broken": "red"}


class Finding(NamedTuple):
    """The result of trying one part of the compiler: "ok", "absent" or "broken", and what to do."""

    part: str
    status: str  # "absent" is for what the rest can do without
    detail: str
    remedy: str = ""


class _Absent(Exception):
    """Something is not installed. Its arguments are what is missing, and how to get it."""


def _train(backend: str, device: str = "cpu") -> None:
    x = tensor([[1.0, 2.0, 3.0]] * 2, device=device, requires_grad=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tcompile has no working C compiler")
        warnings.filterwarnings("ignore", "tcompile cannot use its cache")
        compile(lambda x: (x * x).sum(1), backend=backend)(x).sum().backward()
    if x.grad is None or x.grad.tolist() != [[2, 4, 6]] * 2:
        raise RuntimeError(f"a kernel gave the gradient {x.grad}, and not 2 * x")


def _settings() -> str:
    counters.log("no topic", str)  # which reads TCOMPILE_LOGS
    threads = f"{plural(get_num_threads(), 'thread')} on {plural(cores(), 'core')}"
    return f"back end {resolve_backend('auto')} for CPU tensors, {threads}"


def _cache() -> str:
    if (problem := cache.problem()) is not None:
        raise RuntimeError(f"{cache.root()}: {problem}")
    return f"{cache.root()}: {size(cache.size()[1])} of {size(cache.limit())}"


def _c() -> str:
    command = c_toolchain.compiler_command(os.environ.get("CC"))
    _train("c")
    return f"{' '.join(command)} builds kernels, and they give the right values"


def _triton() -> str:
    if not has_triton():
        raise _Absent(
            "it is not installed; inspect shows GPU kernels without registers or PTX",
            "on Linux, pip install 'triton>=3.6,<3.10'",
        )
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise RuntimeError("TRITON_INTERPRET is set, which stops Triton from compiling: unset it")
    (graph,) = explain(lambda x: x + 1, tensor([1.0, 2.0])).to_dict()["graphs"]
    assert graph["forward"][0]["registers"]
    _train("triton")
    return f"{importlib.metadata.version('triton')} compiles for sm_90, and its interpreter runs"


def _gpu() -> str:
    try:
        count = cuda_device.count()
    except RuntimeError as error:
        raise _Absent(str(error), "inspect and export need no GPU") from None
    if not count:
        raise _Absent("the driver sees no GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES")
    _train("auto", "cuda")
    return f"{devices.gpu_of(Device('cuda:0')).name} runs kernels; {plural(count, 'GPU')}"


def _multiply() -> None:
    x = ones(64, 64, dtype=bfloat16, device="cuda")
    compile(lambda x: x @ x)(x)


def _attend_and_convolve() -> None:
    x = ones(2, 8, 64, 64, dtype=bfloat16, device="cuda", requires_grad=True)
    attend = compile(partial(functional.scaled_dot_product_attention, is_causal=True))
    attend(x, x, x).sum().backward()
    functional.conv2d(x[..., :8, :8], x[..., :3, :3]).sum().backward()


def _library(name: str, load: Callable[[], object], use: Callable[[], None]) -> str:
    """Describe a library, after trying it.

    Each kind of call is checked on first use, so using the library is what tests it.
    """
    try:
        load()
    except provider.LibraryMissing as error:
        raise _Absent(
            f"{error}; its steps are generated, which is slower", "pip install 'tcompile[cuda]'"
        ) from None
    if not devices.gpu_count():
        return "it loads; there is no GPU to try it on"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not used for calls like")
        use()
    gpu = devices.gpu_of(Device("cuda:0"))
    found = gpu.libraries.provider(name)
    assert found is not None
    faults = {v["call"]: v["fault"] for v in verdicts.stored(gpu.name, found.name)}
    faults |= gpu.libraries.faults(found)
    if wrong := [f"{call}: {fault}" for call, fault in faults.items() if fault]:
        raise RuntimeError(f"{found.name} is not used for {'; '.join(wrong)}")
    return (
        f"{found.name} agrees with the generated kernels in {plural(len(faults), 'kind')} of call"
    )


def _pytorch() -> str:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        raise _Absent(
            "it is not installed; only torch.compile and exported files need it",
            "pip install 'tcompile[torch]'",
        ) from None
    if "tcompile" not in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
        raise _Absent(
            f'{version} does not know backend="tcompile"',
            "install tcompile with pip, which registers the back end",
        )
    return f'{version} knows backend="tcompile"'


_OTHER_VERSION = "those calls are generated; another version or a newer driver may mend it"
_CHECKS: list[tuple[str, Callable[[], str], str]] = [
    ("settings", _settings, "correct or unset that variable"),
    (
        "cache",
        _cache,
        "set TCOMPILE_CACHE_DIR to a folder of your own; TCOMPILE_CACHE_MB is a number",
    ),
    ("C compiler", _c, "install GCC or Clang (apt install gcc, xcode-select --install), or set CC"),
    ("Triton", _triton, "pip install --force-reinstall 'triton>=3.6,<3.10'"),
    ("GPU", _gpu, "update the NVIDIA driver, or install an older Triton"),
    ("cuBLAS", lambda: _library("cublas", cublas.load, _multiply), _OTHER_VERSION),
    ("cuDNN", lambda: _library("cudnn", cudnn.load, _attend_and_convolve), _OTHER_VERSION),
    ("PyTorch", _pytorch, "reinstall it"),
]


def examine() -> Iterator[Finding]:
    machine = f"{platform.system()} {platform.machine()}"
    versions = f"{__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    yield Finding("tcompile", "ok", f"{versions}, {machine}")
    for part, check, remedy in _CHECKS:
        try:
            yield Finding(part, "ok", check())
        except _Absent as absent:
            yield Finding(part, "absent", *absent.args)
        except Exception as error:
            yield Finding(part, "broken", str(error).partition("\n")[0] or repr(error), remedy)


def report(findings: list[Finding]) -> Iterator[RenderableType]:
    rows = table("", "", "")
    for part, status, detail, remedy in findings:
        said = Text.assemble(printable(detail), (f"\n{remedy}" if remedy else "", "bold"))
        rows.add_row(part, Text(status, _COLOURS[status]), said)
    yield rows
