"""Shrunk programs that once failed."""

from .program import Input, Program

FOUND = {
    "an empty piece of a cat gets its gradient": Program(
        {"a0": Input((2, 3), "uint8"), "a1": Input((0,), grad="leaf")},
        ("v0 = xp.cat([a1, a0], 1)",),
        ("v0",),
    ),
    "an empty index need not fit": Program(
        {"a0": Input((1, 1, 0), "int32"), "a1": Input((1, 2, 0), "int64")},
        ("v0 = a0.scatter(0, a1, a0 + 1)", "v1 = a0.gather(0, a1)"),
        ("v0", "v1"),
    ),
    "a long sum whose first axis is too short to split": Program(
        {"a0": Input((19, 5, 7))}, ("v0 = a0.sum()",), ("v0",), {"dynamic": True}, miniature=True
    ),
    "a padded empty tensor gets its gradient": Program(
        {"a0": Input((1, 0), grad="leaf")}, ("v0 = F.pad(a0, (0, 1))",), ("v0",)
    ),
}
