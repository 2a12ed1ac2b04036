"""A stand-in for libcuda. Calls reach it through real C function pointers, as they would there."""

import ctypes
import itertools
import threading
import time

from tcompile.runtime import cuda_driver as cu

from .memory import Memory
from .ptx import Module

INVALID_VALUE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 201, 700
CONTEXT, STREAM = 0xC0, 0x50
_WITHOUT_CONTEXT = ("cuInit", "cuGetError", "cuDriver", "cuDevice", "cuCtx")
_MESSAGE = b"refused by the simulated GPU"


class Library:
    """An A100, in effect. `faults` collects the exceptions behind the error codes that it gave."""

    def __init__(self, capacity=1 << 30, capability=(8, 0)):
        self.memory, self.capacity, self.faults = Memory(), capacity, []
        self.ptx = {}  # for each cubin: the test says what it was assembled from
        self._attributes = dict(zip((75, 76, 97), (*capability, 163 << 10)))
        self._objects, self._handles = {}, itertools.count(0x1000)
        self._shared_limits, self._thread = {}, threading.local()
        self._lock = threading.Lock()
        for name, parameters in cu.PROTOTYPES.items():
            if name == "cuModuleLoadData":  # a cubin has zeros in it
                parameters = parameters[0], ctypes.c_void_p
            pointer = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(self._guarded(name))
            setattr(self, name, pointer)

    def _guarded(self, name):
        function = getattr(self, "_" + name.removesuffix("_v2"))

        def call(*arguments):
            if not name.startswith(_WITHOUT_CONTEXT) and not hasattr(self._thread, "context"):
                return INVALID_CONTEXT
            try:
                with self._lock:
                    return function(*arguments) or 0
            except Exception as error:  # nothing can be raised through C
                self.faults.append(error)
                return ILLEGAL_ADDRESS if name == "cuLaunchKernel" else INVALID_VALUE

        return call

    def _keep(self, value):
        self._objects[handle := next(self._handles)] = value
        return handle

    def _cuInit(self, flags):
        assert flags == 0

    def _cuGetErrorString(self, code, text):
        ctypes.cast(text, ctypes.POINTER(ctypes.c_void_p))[0] = ctypes.cast(
            _MESSAGE, ctypes.c_void_p
        )

    def _cuDriverGetVersion(self, version):
        version[0] = 12040

    def _cuDeviceGetCount(self, count):
        count[0] = 1

    def _cuDeviceGet(self, device, index):
        device[0] = index

    def _cuDeviceGetName(self, name, room, device):
        ctypes.memmove(name, b"Simulated GPU\0", 14)

    def _cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = self._attributes[attribute]

    def _cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def _cuCtxSetCurrent(self, context):
        assert context == CONTEXT
        self._thread.context = context

    def _cuMemGetInfo(self, free, total):
        free[0], total[0] = self.capacity - sum(self.memory.sizes.values()), self.capacity

    def _cuMemAlloc(self, address, nbytes):
        assert nbytes > 0
        if sum(self.memory.sizes.values()) + nbytes > self.capacity:
            return cu.CUDA_ERROR_OUT_OF_MEMORY
        address[0] = self.memory.allocate(nbytes)

    def _cuMemFree(self, address):
        self.memory.free(address)

    def _cuMemcpyHtoDAsync(self, address, host, nbytes, stream):
        ctypes.memmove(self._bytes(address, nbytes, stream).ctypes.data, host, nbytes)

    def _cuMemcpyDtoHAsync(self, host, address, nbytes, stream):
        ctypes.memmove(host, self._bytes(address, nbytes, stream).ctypes.data, nbytes)

    def _cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        self._bytes(destination, nbytes, stream)[:] = self._bytes(source, nbytes, stream)

    def _cuMemsetD8Async(self, address, byte, nbytes, stream):
        self._bytes(address, nbytes, stream)[:] = byte

    def _bytes(self, address, nbytes, stream):
        assert stream == STREAM
        return self.memory.view(address, nbytes)

    def _cuStreamCreate(self, stream, flags):
        stream[0] = STREAM

    def _cuStreamSynchronize(self, stream):
        assert stream == STREAM

    def _cuEventCreate(self, event, flags):
        event[0] = self._keep(None)

    def _cuEventRecord(self, event, stream):
        assert event in self._objects and stream == STREAM
        self._objects[event] = time.perf_counter()

    def _cuEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = 1000 * (self._objects[end] - self._objects[start])

    def _cuEventDestroy(self, event):
        del self._objects[event]

    def _cuModuleLoadData(self, module, image):
        for cubin in list(self.ptx):
            # An ELF header gives the file's length, so only then is it safe to read as much.
            if all(ctypes.string_at(image, n) == cubin[:n] for n in (64, len(cubin))):
                module[0] = self._keep(Module(self.ptx[cubin], self.memory))
                return 0
        return cu.CUDA_ERROR_INVALID_IMAGE

    def _cuModuleGetFunction(self, function, module, name):
        assert self._objects[module].entry == name.decode()
        function[0] = self._keep(self._objects[module])

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= self._attributes[97]
        self._shared_limits[function] = value

    def _cuLaunchKernel(self, function, *rest):
        programs, y, z, *block, shared, stream, parameters, extra = rest
        module = self._objects[function]
        assert programs > 0 and (y, z, stream) == (1, 1, STREAM) and not extra
        assert block == [module.threads, 1, 1]
        assert shared <= self._shared_limits.get(function, 48 << 10)
        sizes = module.signatures[module.entry][1].values()
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[place], size), "little")
            for place, size in enumerate(sizes)
        ]
        assert arguments[-2:] == [0, 0]  # so the parameters end where the entry's do
        module.launch(self.memory, programs, shared, arguments)
