"""The simulated GPU's memories. Every access is checked, and fresh bytes are 0xFF: NaN, or -1."""

import numpy as np

GLOBAL, LOCAL = 0x7000_0000_0000, 0x6000_0000  # a stack's addresses may be 32 bits wide
ARENA = 1 << 30  # addresses are never used twice; pages that are never touched cost nothing


class Fault(Exception):
    """What would be an illegal access, a hang or silent damage on a real GPU."""


def _check_alignment(addresses, nbytes):
    if (addresses % nbytes).any():
        raise Fault(f"a misaligned access of {nbytes} bytes")


class Memory:
    """One device's. Another's addresses lie outside it."""

    def __init__(self, device=0):
        self._top = self._base = GLOBAL + device * ARENA
        self.bytes, self.sizes, self.used = np.empty(ARENA, np.uint8), {}, 0
        self._starts = self._ends = None

    def has(self, address):
        return self._base <= address < self._top

    def is_worn(self):
        return self._top - self._base > ARENA // 4

    def allocate(self, nbytes):
        address = self._top + 256  # a gap, so that an overrun meets no neighbour
        self._top = address + -(-nbytes // 256) * 256
        self.sizes[address], self._starts = nbytes, None
        self.used += nbytes
        self.bytes[address - self._base :][:nbytes] = 0xFF
        return address

    def free(self, address):
        self.used -= self.sizes.pop(address)
        self._starts = None

    def view(self, address, nbytes):
        self._check_bounds(np.array([address]), nbytes)
        return self.bytes[address - self._base :][:nbytes]

    def places(self, addresses, nbytes, active):
        """Where in `bytes` the active lanes' accesses begin."""
        _check_alignment(addresses[active], nbytes)
        self._check_bounds(addresses[active], nbytes)
        return addresses[active] - self._base

    def _check_bounds(self, addresses, nbytes):
        if self._starts is None:
            self._starts = np.array([*self.sizes], np.int64)
            self._ends = np.array([0, *(a + n for a, n in self.sizes.items())], np.int64)
        ends = self._ends[np.searchsorted(self._starts, addresses, "right")]
        if (addresses + nbytes > ends).any():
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
