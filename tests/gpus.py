"""Fixtures that give `device="cuda"` a GPU: the machine's own if it has one, and else a simulated one."""

import hashlib
import os
import signal
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from simulated_gpu.cublas import Cublas
from simulated_gpu.cudnn import Cudnn
from simulated_gpu.library import Library

import tcompile
from tcompile.runtime.cuda import cublas, cudnn
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda import driver as cuda_driver
from tcompile.runtime.cuda.ranges import Ranges
from tcompile.runtime.cuda.table import LaunchTable
from tcompile.runtime.triton.toolchain import build


@cache
def has_real_gpu():
    """`make gpu-check` insists on one."""
    try:
        cuda_device.Gpu(cuda_driver.system_driver())
    except cuda_driver.CudaError as error:
        if os.environ.get("TESTS_NEED_GPU"):
            pytest.exit(str(error), returncode=1)
        return False
    return True


def pytest_addoption(parser):
    parser.addoption("--no-libraries", action="store_true", help="set config.libraries = False")


def pytest_configure(config):
    tcompile.config.libraries = not config.getoption("--no-libraries")
    config.addinivalue_line("markers", "gpu: uses the machine's GPU if it has one")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = getattr(item, "callspec", None)
        if "cuda" in item.fixturenames or (given and given.params.get("anywhere") == "gpu"):
            item.add_marker("gpu")


# `make gpu-check` runs several processes, and may stop them at any time. They share the tests out
# through a folder, in which a test's file has its name, and then the outcome of each phase.
_TAKEN = os.environ.pop("TESTS_TAKEN", None)


def _record_of(nodeid):
    return Path(_TAKEN, hashlib.sha256(nodeid.encode()).hexdigest())


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if not _TAKEN:
        return None
    for item in session.items:
        try:
            with _record_of(item.nodeid).open("x") as record:
                print(item.nodeid, file=record)
        except FileExistsError:
            continue
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        try:
            for gpu in cuda_device.opened.values():
                gpu.synchronize()
        except cuda_driver.CudaError as error:  # every later call would fail, so start afresh
            print(f"\n{item.nodeid} left the GPU unusable: {error}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    return True


def pytest_runtest_logreport(report):
    if _TAKEN:
        with _record_of(report.nodeid).open("a") as record:
            print(report.outcome, file=record)
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


@contextmanager
def simulating(library, opened):
    """The library stands in for the driver. It is told the PTX of each cubin that is built."""

    def build_and_tell(function, chip):
        binary = build(function, chip)
        library.ptx[binary.image] = binary.assembly
        return binary

    driver = cuda_driver.Driver(library)
    if not hasattr(library, "cublas"):
        library.cublas, library.cudnn = Cublas(library), Cudnn(library)
    with (
        patch.object(cuda_device, "build", build_and_tell),
        patch.object(cuda_device, "opened", opened),
        patch.object(cublas, "load", lambda: library.cublas),
        patch.object(cudnn, "load", lambda: library.cudnn),
        patch.object(cuda_driver, "system_driver", lambda: driver),
        patch.object(cuda_device.inventory, "machine", lambda: None),
    ):
        try:
            yield library
        finally:  # optimizers' programs outlive a test, and hold their GPU
            tcompile.optim._kernels._kernels.cache_clear()
            faults, library.faults = library.faults, []
            if faults:
                raise faults[0]
    assert not library.contexts, "a context was left current"


@pytest.fixture
def library():
    """Two new simulated GPUs, whatever the machine has."""
    tcompile.compiler.reset()  # tcompile's own compiled functions may hold another test's GPU
    with simulating(Library(), {}) as library:
        yield library
    tcompile.compiler.reset()


_lasting = []  # a library and its opened GPUs, so that tests share their loaded kernels


@pytest.fixture
def cuda():
    """With it, "cuda" works. New memory is NaNs and a launch has only its own, so that misuse shows."""
    if has_real_gpu():
        with _strict_memory(), _exact_convolutions():
            yield
        return
    if not _lasting:
        _lasting[:] = Library(), {}
    with simulating(*_lasting) as library, _strict_memory(library), _exact_convolutions():
        yield


@contextmanager
def _exact_convolutions():
    """They are compared with the CPU's, which has no TF32."""
    before, tcompile.backends.cudnn.allow_tf32 = tcompile.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        tcompile.backends.cudnn.allow_tf32 = before


@contextmanager
def _strict_memory(library=None):
    gpu = cuda_device.open_gpu(0)
    allocate, launch = gpu.memory.allocate, LaunchTable._launch_packed

    def fresh(nbytes, stream):
        block = allocate(nbytes, stream)
        gpu.fill(block.address, 0xFF, block.nbytes)
        return block

    def one_by_one(table, pointers, packed, begin, end):
        if table.binding.gpu is not gpu:
            return launch(table, pointers, packed, begin, end)
        for number in range(begin, end):
            for slot in _first_used_by(table, number, pointers):
                gpu.fill(pointers[slot], 0xFF, table.sizes[slot])
            with _only(library, table, table.slots_of(number), pointers):
                launch(table, pointers, packed, number, number + 1)

    with (
        patch.object(gpu.memory, "allocate", fresh),
        patch.object(LaunchTable, "_launch_packed", one_by_one),
    ):
        yield
    gpu.synchronize()  # no test may leave a bad index to the next


def _first_used_by(table, number, pointers):
    """The plan's own buffers that this launch is the first to use, but for those in an input's place."""
    launches = table.binding.launches
    earlier = {slot for launch in launches[:number] for slot, _ in launch.buffers}
    slots = {slot for slot, _ in launches[number].buffers}
    inputs = {pointers[slot] for slot in slots if slot < table.binding.inputs}
    return [s for s in slots - earlier if s >= table.binding.inputs and pointers[s] not in inputs]


@contextmanager
def _only(library, table, slots, pointers):
    """Buffers lie side by side, so the simulated GPU is told which of them a launch was given."""
    if library is None or library.lazy:
        yield
        return
    memory = library.memories[0]
    allowed = Ranges(memory.constants.bounds)
    for slot in slots:
        allowed.add(pointers[slot], pointers[slot] + max(-(-table.sizes[slot] // 16) * 16, 1))
    with patch.dict(vars(memory.thread), allowed=allowed):
        yield


@pytest.fixture
def on_cuda(cuda):
    """tcompile makes its tensors on the GPU."""
    with tcompile.device("cuda"):
        yield


@pytest.fixture
def no_libraries(monkeypatch):
    """Matmuls, attention and convolutions are generated."""
    monkeypatch.setattr(tcompile.config, "libraries", False)
