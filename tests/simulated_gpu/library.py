"""A stand-in for libcuda. Calls reach it through real C function pointers, as they would there."""

import ctypes
import itertools
import os
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

from tcompile.runtime.cuda import driver as cu

from .memory import Fault, Memory
from .ptx import Module

INVALID_VALUE, INVALID_CONTEXT, ILLEGAL_ADDRESS = 1, 201, 700
CONTEXT = 0xC0  # of the first device
_WITHOUT_CONTEXT = ("cuInit", "cuGetError", "cuDriver", "cuDevice", "cuCtxPush")
_WITH_OVERHEAD = ("cuModule", "cuGraphInstantiate")
PAGE = 4096  # the granularity of mapped memory
_WAITS = "cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize", "cuMemFreeHost"
_MESSAGE = b"refused by the simulated GPU"


@dataclass(eq=False)
class Stream:
    device: int
    backlog: deque = field(default_factory=deque)
    done: int = 0
    is_capturing: bool = False  # for another library's CUDA graph
    captured: list | None = None  # for one of ours: the work so far

    def run_until(self, count=None):
        while self.backlog and (count is None or self.done < count):
            self.done += 1
            self.backlog.popleft()()


@dataclass(eq=False)
class Event:
    device: int
    flags: int
    stream: Stream | None = None
    count: int = 0  # of the stream's work, up to and with its record
    seconds: float = 0.0


@dataclass(eq=False)
class Physical:
    nbytes: int
    holders: int = 1  # its handle, and its mappings
    readers: set = field(default_factory=set)


class Library:
    """A100s, in effect. `faults` collects the exceptions behind the error codes that it gave.

    With `lazy`, a stream does nothing until something waits for it, so that a missing wait shows.
    Kernels and graphs need `overhead` bytes to be free when they are loaded. `waits` counts the
    calls in which a real driver may keep the host waiting for the GPU.
    """

    def __init__(self, capacity=1 << 30, capability=(8, 0), devices=2):
        self.memories = [Memory() for _ in range(devices)]
        self.capacity, self.faults, self.lazy, self.calls = capacity, [], False, Counter()
        self.ptx = {}  # for each cubin: the test says what it was assembled from
        self._attributes = dict(zip((75, 76, 97, 16, 38), (*capability, 163 << 10, 108, 4096)))
        self._attributes[102] = 1
        self.waits, self.peers, self._mappings = 0, set(), {}
        self._objects, self._handles = {}, itertools.count(0x1000)
        self._null_streams = [Stream(device) for device in range(devices)]
        self._shared_limits, self._thread = {}, threading.local()
        self._lock, self._process = threading.RLock(), os.getpid()
        self._pinned, self.overhead = {}, 0
        for name, parameters in cu.PROTOTYPES.items():
            if name == "cuModuleLoadData":  # a cubin has zeros in it
                parameters = parameters[0], ctypes.c_void_p
            pointer = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(self._guarded(name))
            setattr(self, name, pointer)

    def _guarded(self, name):
        function = getattr(self, "_" + name.removesuffix("_v2"))

        def call(*arguments):
            if os.getpid() != self._process and name != "cuGetErrorString":
                return cu.CUDA_ERROR_NOT_INITIALIZED
            if name.startswith(_WITH_OVERHEAD) and not self._has_room(self.overhead):
                return cu.CUDA_ERROR_OUT_OF_MEMORY
            if not name.startswith(_WITHOUT_CONTEXT) and not self.contexts:
                return INVALID_CONTEXT
            try:
                with self._lock:
                    self.calls[name] += 1
                    self.waits += name in _WAITS
                    return function(*arguments) or 0
            except Exception as error:  # nothing can be raised through C
                self.faults.append(error)
                return ILLEGAL_ADDRESS if isinstance(error, Fault) else INVALID_VALUE

        return call

    @property
    def contexts(self):
        """The calling thread's stack."""
        return vars(self._thread).setdefault("contexts", [])

    @property
    def _device(self):
        return self.contexts[-1] - CONTEXT

    @property
    def _memory(self):
        return self.memories[self._device]

    def _keep(self, value):
        self._objects[handle := next(self._handles)] = value
        return handle

    def _destroy(self, handle):
        del self._objects[handle]

    _cuEventDestroy = _cuGraphDestroy = _cuGraphExecDestroy = _destroy

    # Devices

    def _cuInit(self, flags):
        assert flags == 0

    def _cuGetErrorString(self, code, text):
        ctypes.cast(text, ctypes.POINTER(ctypes.c_void_p))[0] = ctypes.cast(
            _MESSAGE, ctypes.c_void_p
        )

    def _cuDriverGetVersion(self, version):
        version[0] = 12040

    def _cuDeviceGetCount(self, count):
        count[0] = len(self.memories)

    def _cuDeviceGet(self, device, index):
        device[0] = index

    def _cuDeviceGetName(self, name, room, device):
        ctypes.memmove(name, b"Simulated GPU\0", 14)

    def _cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = self._attributes[attribute]

    def _cuDeviceTotalMem(self, total, device):
        total[0] = self.capacity

    def _cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT + device

    def _cuDeviceCanAccessPeer(self, can, device, peer):
        can[0] = device != peer

    def _cuCtxEnablePeerAccess(self, context, flags):
        if (self._device, context - CONTEXT) in self.peers:
            return cu.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
        self.peers.add((self._device, context - CONTEXT))

    def _cuCtxPushCurrent(self, context):
        assert 0 <= context - CONTEXT < len(self.memories)
        self.contexts.append(context)

    def _cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    def _cuCtxSynchronize(self):
        for stream in [*self._null_streams, *self._objects.values()]:
            if isinstance(stream, Stream) and stream.device == self._device:
                assert stream.captured is None, "a context cannot be awaited during a capture"
                stream.run_until()

    # Memory

    def _has_room(self, nbytes):
        return self._memory.used + nbytes <= self.capacity

    def _cuMemGetInfo(self, free, total):
        free[0], total[0] = self.capacity - self._memory.used, self.capacity

    def _cuMemGetAllocationGranularity(self, nbytes, properties, option):
        nbytes[0] = PAGE

    def _cuMemAddressReserve(self, address, nbytes, alignment, wish, flags):
        assert nbytes % PAGE == alignment == wish == flags == 0
        address[0] = self._memory.reserve(nbytes)

    def _cuMemCreate(self, handle, nbytes, properties, flags):
        asked = properties[0]
        assert (asked.type, asked.location.type, asked.location.id) == (1, 1, self._device)
        assert nbytes > 0 and nbytes % PAGE == flags == 0
        if not self._has_room(nbytes):
            return cu.CUDA_ERROR_OUT_OF_MEMORY
        self._memory.used += nbytes
        handle[0] = self._keep(Physical(nbytes))

    def _let_go(self, physical):
        physical.holders -= 1
        if not physical.holders:
            self._memory.used -= physical.nbytes

    def _cuMemRelease(self, handle):
        self._let_go(self._objects.pop(handle))

    def _cuMemMap(self, address, nbytes, offset, handle, flags):
        physical = self._objects[handle]
        assert self._memory.has(address) and address not in self._mappings
        assert nbytes == physical.nbytes and address % PAGE == offset == flags == 0
        self._mappings[address] = physical
        physical.holders += 1

    def _cuMemSetAccess(self, address, nbytes, rights, count):
        physical = self._mappings[address]
        assert nbytes == physical.nbytes
        for right in rights[:count]:
            assert (right.location.type, right.flags) == (1, 3)
            if right.location.id == self._device and self._device not in physical.readers:
                self._memory.open(address, nbytes)
            physical.readers.add(right.location.id)

    def _cuMemUnmap(self, address, nbytes):
        """It does not wait, so work that is still queued then faults."""
        physical = self._mappings.pop(address)
        assert nbytes == physical.nbytes
        self._memory.close(address, nbytes)
        self._let_go(physical)

    def readers_of(self, address):
        """The devices that may use this memory."""
        (found,) = (x for at, x in self._mappings.items() if 0 <= address - at < x.nbytes)
        return found.readers

    def _cuMemHostAlloc(self, address, nbytes, flags):
        address[0] = self._memory.reserve(nbytes)
        self._memory.open(address[0], nbytes)
        self._pinned[address[0]] = nbytes

    def _cuMemFreeHost(self, address):
        self._cuCtxSynchronize()
        self._memory.close(address, self._pinned.pop(address))

    def _is_pinned(self, host):
        return any(0 <= host - at < nbytes for at, nbytes in self._pinned.items())

    def _cuPointerGetAttribute(self, value, attribute, address):
        assert attribute == 9
        (value[0],) = (n for n, memory in enumerate(self.memories) if memory.has(address))

    def _cuMemcpyHtoDAsync(self, address, host, nbytes, stream):
        """Pageable memory is read at once, and page-locked memory in the stream's order."""
        assert not self._stream(stream).is_capturing, "replays would read this address again"
        is_pinned = self._is_pinned(host)
        self.waits += not is_pinned and nbytes > 64 << 10
        source = host if is_pinned else ctypes.string_at(host, nbytes)
        view = partial(self._memory.view, address, nbytes)
        self._submit(stream, lambda: ctypes.memmove(view().ctypes.data, source, nbytes))

    def _cuMemcpyDtoHAsync(self, host, address, nbytes, stream):
        self.waits += not self._is_pinned(host)
        view = partial(self._memory.view, address, nbytes)
        self._submit(stream, lambda: ctypes.memmove(host, view().ctypes.data, nbytes))

    def _cuMemcpyDtoDAsync(self, destination, source, nbytes, stream):
        context = self.contexts[-1]
        self._cuMemcpyPeerAsync(destination, context, source, context, nbytes, stream)

    def _cuMemcpyPeerAsync(self, destination, context, source, source_context, nbytes, stream):
        def copy():
            values = self.memories[source_context - CONTEXT].view(source, nbytes)
            self.memories[context - CONTEXT].view(destination, nbytes)[:] = values

        self._submit(stream, copy)

    def _cuMemsetD8Async(self, address, byte, nbytes, stream):
        memory = self._memory
        self._submit(stream, lambda: memory.view(address, nbytes).fill(byte))

    # Streams and events

    def _stream(self, handle):
        stream = self._null_streams[self._device] if handle in (None, 1) else self._objects[handle]
        assert stream.device == self._device, "the stream is another context's"
        return stream

    def _submit(self, handle, work):
        stream = self._stream(handle)
        if stream.captured is not None:
            return stream.captured.append(work)
        stream.backlog.append(work)
        if not self.lazy:
            stream.run_until()

    def _cuStreamCreateWithPriority(self, stream, flags, priority):
        assert flags == cu.CU_STREAM_NON_BLOCKING
        stream[0] = self._keep(Stream(self._device))

    def _cuStreamSynchronize(self, stream):
        assert not self._stream(stream).is_capturing, "a stream that is captured cannot be awaited"
        self._stream(stream).run_until()

    def _cuStreamQuery(self, stream):
        return cu.CUDA_ERROR_NOT_READY if self._stream(stream).backlog else 0

    def _cuStreamIsCapturing(self, stream, status):
        status[0] = self._stream(stream).is_capturing

    def _cuStreamBeginCapture(self, handle, mode):
        stream = self._stream(handle)
        assert handle not in (None, 1) and stream.captured is None and mode == 2
        stream.captured = []

    def _cuStreamEndCapture(self, handle, graph):
        stream = self._stream(handle)
        graph[0], stream.captured = self._keep(tuple(stream.captured)), None

    def submit_for_library(self, stream, work):
        """Work of cuBLAS's or cuDNN's. It is given the memory of the GPU that was current."""
        with self._lock:
            assert self.contexts, "a library was called with no context current"
            self._submit(stream or None, partial(work, self._memory))

    def _cuStreamWaitEvent(self, stream, event, flags):
        event = self._objects[event]
        if event.stream is not None:
            self._submit(stream, partial(event.stream.run_until, event.count))

    def _cuEventCreate(self, event, flags):
        event[0] = self._keep(Event(self._device, flags))

    def _cuEventRecord(self, event, handle):
        event, stream = self._objects[event], self._stream(handle)
        assert event.device == stream.device
        event.stream, event.count = stream, stream.done + len(stream.backlog) + 1
        self._submit(handle, lambda: setattr(event, "seconds", time.perf_counter()))

    def _cuEventQuery(self, event):
        event = self._objects[event]
        return cu.CUDA_ERROR_NOT_READY if event.stream and event.stream.done < event.count else 0

    def _cuEventSynchronize(self, event):
        event = self._objects[event]
        event.stream.run_until(event.count)

    def _cuEventElapsedTime(self, milliseconds, *handles):
        start, end = (self._objects[handle] for handle in handles)
        assert not (start.flags | end.flags) & cu.CU_EVENT_DISABLE_TIMING
        milliseconds[0] = 1000 * (end.seconds - start.seconds)
        return max(map(self._cuEventQuery, handles))

    # Kernels

    def _cuModuleLoadData(self, module, image):
        header = ctypes.string_at(image, 64)
        for cubin in reversed(list(self.ptx)):
            # An ELF header gives the file's length, so only then is it safe to read as much.
            if header == cubin[:64] and ctypes.string_at(image, len(cubin)) == cubin:
                module[0] = self._keep((Module(self.ptx[cubin], self._memory), self._device))
                return 0
        return cu.CUDA_ERROR_INVALID_SOURCE

    def _cuModuleGetFunction(self, function, module, name):
        assert self._objects[module][0].entry == name.decode()
        function[0] = self._keep(self._objects[module])

    def _cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= self._attributes[97]
        self._shared_limits[function] = value

    def _work(self, function, programs, y, z, *rest):
        """A launch, with its arguments copied as the driver copies them."""
        *block, shared, parameters, extra = rest
        module, device = self._objects[function]
        assert device == self._device, "the kernel is another context's"
        assert programs > 0 and 0 < y < 2**16 and 0 < z < 2**16 and not extra
        assert block == [module.threads, 1, 1]
        assert shared <= self._shared_limits.get(function, 48 << 10)
        sizes = module.signatures[module.entry][1].values()
        assert sum(sizes) <= 4096
        parameters = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        arguments = [
            int.from_bytes(ctypes.string_at(parameters[place], size), "little")
            for place, size in enumerate(sizes)
        ]
        scratch, profile = arguments[-2:]  # so the parameters end where the entry's do
        assert not profile and (not scratch or (self._memory.has(scratch) and scratch % 128 == 0))
        return partial(module.launch, self._memory, (programs, y, z), shared, arguments)

    def _cuLaunchKernel(self, *given):
        *sizes, stream, parameters, extra = given
        self._submit(stream, self._work(*sizes, parameters, extra))

    # Graphs: each node's work, and the nodes that it waits for.

    def _node_work(self, pointer):
        *given, kernel, context = (getattr(pointer[0], n) for n, _ in cu.KernelNode._fields_)
        assert not kernel and not context
        return self._work(*given)

    def _cuGraphCreate(self, graph, flags):
        assert flags == 0
        graph[0] = self._keep({})

    def _cuGraphAddKernelNode(self, node, graph, dependencies, count, parameters):
        nodes, before = self._objects[graph], {dependencies[n] for n in range(count)}
        assert before <= nodes.keys()
        node[0] = next(self._handles)
        nodes[node[0]] = self._node_work(parameters), before

    def _child_work(self, child):
        works = self._objects[child]
        return lambda: [work() for work in works]

    def _cuGraphAddChildGraphNode(self, node, graph, dependencies, count, child):
        nodes, before = self._objects[graph], {dependencies[n] for n in range(count)}
        assert before <= nodes.keys()
        node[0] = next(self._handles)
        nodes[node[0]] = self._child_work(child), before

    def _cuGraphExecChildGraphNodeSetParams(self, executable, node, child):
        graph, nodes = self._objects[executable]
        assert node in self._objects[graph]
        nodes[node] = self._child_work(child), nodes[node][1]

    def _cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable[0] = self._keep((graph, dict(self._objects[graph])))

    def _cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        graph, nodes = self._objects[executable]
        assert node in self._objects[graph]
        nodes[node] = self._node_work(parameters), nodes[node][1]

    def _cuGraphLaunch(self, executable, stream):
        """Of the nodes that are ready, the last goes first, so that a missing dependency shows."""
        assert not self._stream(stream).is_capturing, "a graph cannot be launched into a capture"
        left = dict(self._objects[executable][1])
        while left:
            ready = max(node for node, (_, before) in left.items() if before.isdisjoint(left))
            self._submit(stream, left.pop(ready)[0])
