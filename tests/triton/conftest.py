"""`gpu` is the machine's own if it has one, and else simulated. `make gpu-check` insists on a real one."""

import os
from functools import cache
from unittest.mock import patch

import pytest
from simulated_gpu.library import Library

from benchmarks.staging import staged_on
from tcompile.runtime import cuda_device
from tcompile.runtime.cuda_driver import CudaError, Driver, system_driver
from tcompile.runtime.triton_toolchain import build


@cache
def real_gpu():
    try:
        return cuda_device.Gpu(system_driver())
    except CudaError as error:
        if os.environ.get("TESTS_NEED_GPU"):
            pytest.exit(str(error), returncode=1)
        return None


@pytest.fixture
def library():
    """The simulated driver. It is told the PTX of each cubin that is built."""
    library = Library()

    def build_and_tell(function, chip):
        binary = build(function, chip)
        library.ptx[binary.image] = binary.assembly
        return binary

    with patch.object(cuda_device, "build", build_and_tell):
        yield library
    if library.faults:
        raise library.faults[0]


@pytest.fixture
def simulated(library):
    return cuda_device.Gpu(Driver(library))


@pytest.fixture
def gpu(request):
    """With it, `backend="triton"` runs compiled kernels. Without it, they are interpreted."""
    gpu = real_gpu() or request.getfixturevalue("simulated")
    allocate = gpu.allocate

    def fresh(nbytes):
        """So that a use after free meets no memory, and a read before a write meets NaNs."""
        gpu.empty_cache()
        block = allocate(nbytes)
        gpu.fill(block.address, 0xFF, block.nbytes)
        return block

    with (
        patch.object(gpu, "allocate", fresh),
        patch.object(gpu, "launch", wraps=gpu.launch) as launch,
        staged_on(gpu),
    ):
        yield gpu
    assert launch.called, "no kernel reached the GPU"


@pytest.fixture(params=["interpreter", "gpu"])
def anywhere(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
