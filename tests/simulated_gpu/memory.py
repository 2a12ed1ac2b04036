"""The simulated GPU's memories. Every access is checked, and fresh bytes are 0xFF: NaN, or -1."""

import mmap
import threading

import numpy as np

from tcompile.runtime.cuda.ranges import Ranges

LOCAL = 0x6000_0000  # a stack's addresses may be 32 bits wide
ARENA = 1 << 36  # pages that are never touched cost nothing
_MAP_NORESERVE = 0x4000


class Fault(Exception):
    """What would be an illegal access, a hang or silent damage on a real GPU."""


def _check_alignment(addresses, nbytes):
    if (addresses % nbytes).any():
        raise Fault(f"a misaligned access of {nbytes} bytes")


class Memory:
    """One device's addresses. Another's lie outside them.

    They are real ones, so that page-locked host memory, which kernels can reach, is among them.
    """

    def __init__(self):
        self._arena = mmap.mmap(-1, ARENA, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.bytes = np.frombuffer(self._arena, np.uint8)
        self._top = self._base = self.bytes.ctypes.data
        self.used, self.accessible, self.constants = 0, Ranges(), Ranges()
        self.thread = threading.local()  # a test may narrow its launches to `allowed` ranges

    def has(self, address):
        return self._base <= address < self._top

    def reserve(self, nbytes):
        address = self._top + mmap.PAGESIZE  # a gap, so that an overrun meets no neighbour
        self._top = address + -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        assert self._top - self._base <= ARENA
        return address

    def open(self, address, nbytes):
        self.accessible.add(address, address + nbytes)
        self.bytes[address - self._base :][:nbytes] = 0xFF

    def constant(self, nbytes):
        """For a module's own data, which every launch may read."""
        address = self.reserve(nbytes)
        self.open(address, nbytes)
        self.constants.add(address, address + nbytes)
        return address

    def close(self, address, nbytes):
        self.accessible.remove(address, address + nbytes)

    def view(self, address, nbytes):
        self._check_bounds(np.array([address]), nbytes)
        return self.bytes[address - self._base :][:nbytes]

    def places(self, addresses, nbytes, active):
        """Where in `bytes` the active lanes' accesses begin."""
        _check_alignment(addresses[active], nbytes)
        self._check_bounds(addresses[active], nbytes)
        return addresses[active] - self._base

    def _check_bounds(self, addresses, nbytes):
        for ranges in filter(None, (self.accessible, getattr(self.thread, "allowed", None))):
            bounds = np.array([*ranges.bounds, 0], np.int64)
            places = np.searchsorted(bounds[:-1], addresses, "right")
            if ((places % 2 == 0) | (addresses + nbytes > bounds[places])).any():
                raise Fault("an access outside every live allocation")


class Private:
    """Memory of which each owner has its own: a program's shared memory, or a thread's stack."""

    def __init__(self, owners, size, base):
        self._owners, self._size, self._base = owners, size, base
        self._room = -(-size // 16) * 16
        self.bytes = np.full((owners[-1] + 1) * self._room, 0xFF, np.uint8)

    def places(self, addresses, nbytes, active):
        offsets = (addresses[active] - self._base).astype(np.int32)  # the upper bits are junk
        _check_alignment(offsets, nbytes)
        if ((offsets < 0) | (offsets + nbytes > self._size)).any():
            raise Fault(f"an access outside the {self._size} bytes of shared or local memory")
        return self._owners[active] * self._room + offsets
