"""Shrunk programs that once failed."""

from .program import Input, Program

FOUND = {
    "an empty piece of a cat gets its gradient": Program(
        {"a0": Input((2, 3), "uint8"), "a1": Input((0,), grad="leaf")},
        ("v0 = xp.cat([a1, a0], 1)",),
        ("v0",),
    ),
    "a padded empty tensor gets its gradient": Program(
        {"a0": Input((1, 0), grad="leaf")}, ("v0 = F.pad(a0, (0, 1))",), ("v0",)
    ),
}
