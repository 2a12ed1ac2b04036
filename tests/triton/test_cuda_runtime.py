"""The CUDA driver layer, and that the simulated GPU really catches what it is there to catch."""

import ctypes
import re
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import triton
from simulated_gpu.library import Library
from simulated_gpu.memory import Fault

from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda import driver as cuda_driver
from tcompile.runtime.cuda.device import Gpu
from tcompile.runtime.cuda.driver import CudaError, Driver
from tcompile.runtime.cuda.ranges import Ranges
from tcompile.runtime.triton.function import TritonFunction

SCALE = TritonFunction(
    "scale",
    """import triton
import triton.language as tl

@triton.jit
def scale(x, factor, n, shift):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(x + at, (tl.load(x + at, at < n) * factor + shift).to(tl.float32), at < n)
""",
    (("x", "*fp32"), ("factor", "fp64"), ("n", "i32"), ("shift", "i64")),
    (),
)


@pytest.fixture(scope="module")
def header():
    """NVIDIA's cuda.h, which comes with Triton."""
    text = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    return re.sub(r"/\*.*?\*/", "", text, flags=re.S)


def test_prototypes_are_those_of_cuda_h(header):
    def width(declaration):
        if "*" in declaration:
            return "pointer"
        kind = declaration.rsplit(maxsplit=1)[0].strip()
        if re.search(rf"typedef struct \w+ \*{kind};", header):
            return "pointer"
        wide = "size_t", "CUdeviceptr", "CUmemGenericAllocationHandle", "unsigned long long"
        return 8 if kind in wide else 1 if kind == "unsigned char" else 4

    for exported, parameters in cuda_driver.PROTOTYPES.items():
        name = exported.removesuffix("_v2")
        versioned = re.search(rf"#define {name}\s+(__CUDA_API_PT..\()?{name}_v2", header)
        assert bool(versioned) == (name != exported) or name == "cuEventElapsedTime", name
        name = {"cuGraphInstantiateWithFlags": "cuGraphInstantiate"}.get(name, name)  # a #define
        declared = re.search(rf"CUresult CUDAAPI {name}\(([^)]*)\)", header)[1].split(",")
        declared = [] if declared == ["void"] else declared
        ours = [
            "pointer" if str(p._type_) not in "iIlLqQB" else ctypes.sizeof(p) for p in parameters
        ]
        assert ours == [width(parameter) for parameter in declared], name


def test_constants_are_those_of_cuda_h(header):
    constants = {n: v for n, v in vars(cuda_driver).items() if n.startswith(("CU_", "CUDA_"))}
    assert len(constants) > 5
    for name, value in constants.items():
        assert int(re.search(rf"\b{name}[\s=]+(\w+)", header)[1], 0) == value, name


def test_a_graphs_node_is_that_of_cuda_h(header):
    fields = re.search(r"CUDA_KERNEL_NODE_PARAMS_v2_st {([^}]*)}", header)[1]
    assert [(name, ctypes.sizeof(kind)) for name, kind in cuda_driver.KernelNode._fields_] == [
        (name, 4 if kind.strip() == "unsigned int" else 8)
        for kind, name in re.findall(r"([\w *]+?)(\w+);", fields)
    ]


def test_the_structures_of_mapped_memory_are_those_of_cuda_h(tmp_path):
    structures = {
        "CUmemLocation": cuda_driver.Location,
        "CUmemAllocationProp": cuda_driver.AllocationProperties,
        "CUmemAccessDesc": cuda_driver.Access,
    }
    lines = ["#include <stddef.h>", "#include <cuda.h>"]
    for name, ours in structures.items():
        facts = [f"offsetof({name}, {x}) == {getattr(ours, x).offset}" for x, _ in ours._fields_]
        facts.append(f"sizeof({name}) == {ctypes.sizeof(ours)}")
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (tmp_path / "facts.c").write_text("\n".join(lines))
    folder = Path(triton.__file__).parent / "backends/nvidia/include"
    command = ["cc", "-fsyntax-only", f"-I{folder}", tmp_path / "facts.c"]
    assert subprocess.run(command).returncode == 0


@pytest.fixture
def simulated(library):
    return cuda_device.open_gpu(0)


def uploaded(gpu, array):
    block = gpu.allocate(array.nbytes)
    gpu.upload(block.address, array.ctypes.data, array.nbytes)
    return block


def test_each_kind_of_argument_arrives_from_any_thread(simulated):
    x = np.arange(700, dtype=np.float32)
    block = uploaded(simulated, x)
    arguments = [block.address, 2.0**20, 600, -(2**33)]
    thread = threading.Thread(target=simulated.launch, args=(SCALE, 2, arguments))
    thread.start()
    thread.join()
    expected = np.where(x < 600, x * 2.0**20 - 2.0**33, x)
    simulated.download(x.ctypes.data, block.address, x.nbytes)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("fault", ["overrun", "use after free", "false promise"])
def test_the_simulated_gpu_catches(fault, simulated, library, monkeypatch):
    block = uploaded(simulated, np.zeros(516, np.float32))
    address, count = block.address, 517 if fault == "overrun" else 512
    if fault == "overrun":
        library.memories[0].thread.allowed = Ranges([address, address + 4 * 516])
    if fault == "use after free":
        del block
        simulated.memory.empty_cache()
    if fault == "false promise":
        address += 4
        monkeypatch.setattr(TritonFunction, "promised", lambda f, _: replace(f, aligned=("x", "n")))
    with pytest.raises(CudaError, match="cuLaunchKernel failed with CUDA error 700"):
        simulated.launch(SCALE, 2, [address, 1.0, count, 0])
    caught = library.faults.pop()
    assert isinstance(caught, Fault)
    assert ("misaligned" if fault == "false promise" else "outside") in str(caught)


def test_what_is_missing_or_too_old_is_named(simulated, library, monkeypatch):
    with pytest.raises(CudaError, match="no GPU 2: the driver sees 2"):
        Gpu(Driver(library), 2)
    with pytest.raises(CudaError, match=r"compute capability 7\.5; 8\.0 is needed"):
        Gpu(Driver(Library(capability=(7, 5))))
    build = cuda_device.build
    monkeypatch.setattr(cuda_device, "build", lambda *a: replace(build(*a), image=bytes(64)))
    with pytest.raises(CudaError, match=r"for CUDA 12\.4, may be too old"):
        simulated.launch(SCALE, 1, [0, 1.0, 0, 0])
    del library.cuLaunchKernel
    with pytest.raises(CudaError, match="has no cuLaunchKernel; install a newer one"):
        Driver(library)


def test_no_driver_says_what_to_do(monkeypatch):
    def missing(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(CudaError, match=r"no NVIDIA driver was found .* nvidia-smi"):
        raise cuda_driver._load.__wrapped__()
