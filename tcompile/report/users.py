"""What a report says of a step that runs the user's own kernel or operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..ir.sym import concrete
from ..ir.user import UserRoutine
from ..machine.chips import Chip
from ..runtime.plan import Launch, Symbols
from ..runtime.triton.toolchain import Binary
from ..runtime.triton.user_kernel import LaunchVariant, UserKernel, buildable, is_kernel


def _variants(
    kernel: UserKernel, launch: Launch, symbols: Symbols
) -> list[Callable[[], LaunchVariant]]:
    offsets, numbers = concrete(launch.scalars, symbols)
    return kernel.variants(offsets, numbers)  # as if each buffer began at address 0


def users_binary(launch: Launch, symbols: Symbols, chip: Chip) -> Binary | None:
    """The binary for the first configuration of a user's kernel that builds."""
    callee = launch.code_as(UserRoutine).callee
    if not is_kernel(callee) or callee.is_interpreted or chip.vendor == "cpu":
        return None
    return next(buildable(callee.function, _variants(callee, launch, symbols), chip))[2].binary


def users_entry(launch: Launch, symbols: Symbols) -> dict[str, Any]:
    """The keys in which it differs from a generated kernel's."""
    callee = launch.code_as(UserRoutine).callee
    if not is_kernel(callee):
        return {"kind": "library", "user": True, "programs": None, "source": ""}
    programs = math.prod(_variants(callee, launch, symbols)[0]().grid)
    source = f"@triton.jit\n{callee.function.src}"
    return {"kind": "triton", "user": True, "programs": programs, "source": source}
