"""The few calls of the CUDA driver that tcompile makes. Every return code is checked."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

_Handle, _Address = c_void_p, c_uint64


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("func", _Handle),
        *[(f"{what}Dim{axis}", c_uint) for what in ("grid", "block") for axis in "XYZ"],
        ("sharedMemBytes", c_uint),
        *[(name, POINTER(c_void_p)) for name in ("kernelParams", "extra")],
        *[(name, _Handle) for name in ("kern", "ctx")],
    )


class Location(ctypes.Structure):
    """CUmemLocation."""

    _fields_ = (("type", c_int), ("id", c_int))


class AllocationProperties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_ubyte * 8),
    )


class Access(ctypes.Structure):
    """CUmemAccessDesc."""

    _fields_ = (("location", Location), ("flags", c_int))


# By the names that the library exports, which are those of cuda.h after its #defines.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_void_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_Handle), c_int),
    "cuDeviceTotalMem_v2": (POINTER(c_size_t), c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuCtxEnablePeerAccess": (_Handle, c_uint),
    "cuCtxPushCurrent_v2": (_Handle,),
    "cuCtxPopCurrent_v2": (POINTER(_Handle),),
    "cuCtxSynchronize": (),
    "cuPointerGetAttribute": (POINTER(c_int), c_int, _Address),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(AllocationProperties), c_int),
    "cuMemAddressReserve": (POINTER(_Address), c_size_t, c_size_t, _Address, c_uint64),
    "cuMemCreate": (POINTER(c_uint64), c_size_t, POINTER(AllocationProperties), c_uint64),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (_Address, c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemSetAccess": (_Address, c_size_t, POINTER(Access), c_size_t),
    "cuMemUnmap": (_Address, c_size_t),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuMemcpyPeerAsync": (_Address, _Handle, _Address, _Handle, c_size_t, _Handle),
    "cuMemsetD8Async": (_Address, c_ubyte, c_size_t, _Handle),
    "cuStreamCreateWithPriority": (POINTER(_Handle), c_uint, c_int),
    "cuStreamQuery": (_Handle,),
    "cuStreamIsCapturing": (_Handle, POINTER(c_int)),
    "cuStreamBeginCapture_v2": (_Handle, c_int),
    "cuStreamEndCapture": (_Handle, POINTER(_Handle)),
    "cuStreamWaitEvent": (_Handle, _Handle, c_uint),
    "cuStreamSynchronize": (_Handle,),
    "cuEventCreate": (POINTER(_Handle), c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventQuery": (_Handle,),
    "cuEventSynchronize": (_Handle,),
    "cuEventElapsedTime": (POINTER(c_float), _Handle, _Handle),  # `_v2` needs a 12.8 driver
    "cuEventDestroy_v2": (_Handle,),
    "cuModuleLoadData": (POINTER(_Handle), c_char_p),
    "cuModuleGetFunction": (POINTER(_Handle), _Handle, c_char_p),
    "cuFuncSetAttribute": (_Handle, c_int, c_int),
    "cuLaunchKernel": (_Handle, *[c_uint] * 7, _Handle, c_void_p, c_void_p),
    "cuGraphCreate": (POINTER(_Handle), c_uint),
    "cuGraphAddKernelNode_v2": (
        *(POINTER(_Handle), _Handle),
        *(POINTER(_Handle), c_size_t, POINTER(KernelNode)),
    ),
    "cuGraphInstantiateWithFlags": (POINTER(_Handle), _Handle, c_uint64),
    "cuGraphExecKernelNodeSetParams_v2": (_Handle, _Handle, POINTER(KernelNode)),
    "cuGraphAddChildGraphNode": (POINTER(_Handle), _Handle, POINTER(_Handle), c_size_t, _Handle),
    "cuGraphExecChildGraphNodeSetParams": (_Handle, _Handle, _Handle),
    "cuGraphLaunch": (_Handle, _Handle),
    "cuGraphExecDestroy": (_Handle,),
    "cuGraphDestroy": (_Handle,),
}

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_INVALID_IMAGE = 200
CUDA_ERROR_NO_BINARY_FOR_GPU = 209
CUDA_ERROR_INVALID_SOURCE = 300
CUDA_ERROR_NOT_READY = 600
CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704
CUDA_ERROR_TOO_MANY_PEERS = 711
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_EVENT_BLOCKING_SYNC = 1
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMHOSTALLOC_DEVICEMAP = 2
CU_MEM_ALLOCATION_TYPE_PINNED = 1
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class CudaError(RuntimeError):
    """The GPU cannot be used, or a call of its driver failed. `code` is the driver's, if any."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class OutOfMemoryError(CudaError):
    """The GPU has no room, even with the cache given back."""


class Driver:
    """The CUDA driver's functions, with their errors raised as exceptions.

    `library` is libcuda, or something that exports the same functions.
    """

    def __init__(self, library: Any) -> None:
        self._functions: dict[str, Any] = {}
        for name, parameters in PROTOTYPES.items():
            try:
                function = getattr(library, name)
            except AttributeError:
                raise CudaError(
                    f"the NVIDIA driver has no {name}; install a newer one, for CUDA 12 or later "
                    "(version 525 or later)"
                ) from None
            function.argtypes, function.restype = parameters, c_int
            self._functions[name] = function
        try:
            self.call("cuInit", 0)
        except CudaError as error:
            raise CudaError(
                f"{error}. Check the GPU with nvidia-smi, and CUDA_VISIBLE_DEVICES.", error.code
            ) from None

    def call(self, name: str, *arguments: object) -> None:
        code = self._functions[name](*arguments)
        if code:
            raise self.error(name, code)

    def error(self, name: str, code: int) -> CudaError:
        text = c_char_p()
        unknown = self._functions["cuGetErrorString"](code, ctypes.byref(text))
        reason = "unknown error" if unknown or not text.value else text.value.decode()
        if code == CUDA_ERROR_NOT_INITIALIZED:
            reason += '. A forked process cannot use CUDA after its parent has: use "spawn"'
        return CudaError(f"{name} failed with CUDA error {code}: {reason}", code)

    def address_of(self, name: str) -> int:
        return address_of(self._functions[name])

    def get(self, name: str, *arguments: object) -> Any:
        """Call a function whose first parameter receives its result, and give that."""
        result = PROTOTYPES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value


def address_of(function: Any) -> int:
    """The address of a C function, for native code to call."""
    return ctypes.cast(function, c_void_p).value or 0


def system_driver() -> Driver:
    found = _load()
    if isinstance(found, CudaError):
        raise CudaError(str(found), found.code)
    return found


@cache
def _load() -> Driver | CudaError:
    """Load the driver, or give the reason why not. Both are remembered: scripts ask in loops."""
    try:
        return Driver(ctypes.CDLL("libcuda.so.1"))
    except CudaError as error:
        return error
    except OSError as error:
        return CudaError(
            f"no NVIDIA driver was found ({error}). Install one, and check it with nvidia-smi; "
            "in a container, pass the GPU through (`docker run --gpus all`). To run without "
            "one, check tcompile.cuda.is_available() first."
        )
