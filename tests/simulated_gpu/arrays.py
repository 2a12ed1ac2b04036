"""What the stand-ins for cuBLAS and cuDNN share: checked views of the simulated memory."""

import numpy as np

from .memory import Fault


def array_at(memory, address, shape, strides, dtype, alignment):
    if address % alignment:
        raise Fault(f"a library was promised an alignment of {alignment}, and given {address:#x}")
    size = np.dtype(dtype).itemsize
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
    raw = memory.view(address, span * size)
    return np.ndarray(shape, dtype, raw, 0, [stride * size for stride in strides])


def use_workspace(memory, address, nbytes, arrays):
    """Scribbles on it, so that it shows if it is anything else's memory too."""
    if nbytes:
        room = array_at(memory, address, (nbytes,), (1,), np.uint8, 16)
        if any(np.may_share_memory(room, x) for x in arrays):
            raise Fault("a workspace overlaps an operand")
        room[:] = 0xFF


def as_tf32(x):
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return np.where(np.isfinite(x), ((bits + 0x1000) & 0xFFFFE000).view(np.float32), x)
