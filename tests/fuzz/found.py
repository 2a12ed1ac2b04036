"""Shrunk programs that once failed."""

from .program import Input, Program

FOUND = {
    "an input may be changed if eager saves it only for a result that is dropped": Program(
        {"a0": Input((2, 3), grad="leaf"), "a1": Input((2, 3), grad="leaf")},
        ("v0 = a0.sin()", "v1 = (a0 + 1).sin() * (a1 + 1).sin()", "v2 = checkpoint(xp.sin, a1)"),
        ("v0", "v1"),
        between=(("drop", "v0"), ("write_data", "a0"), ("write", "a1")),
    ),
    "a second derivative of cumprod goes round its result": Program(
        {"a0": Input((3,), grad="leaf")},
        ("v0 = a0.cumprod(0)",),
        ("v0",),
        backward="twice",
        between=(("hook", "v0"),),
    ),
    "a checkpoint keeps the copy that it is given, and not the original": Program(
        {"a0": Input((2, 3), grad="leaf")},
        ("v0 = a0.clone()", "v1 = checkpoint(lambda t: (t * t.sin()).softmax(-1), v0)"),
        ("v1",),
        between=(("write", "a0"),),
    ),
    "a hook on a result that eager saves acts on second derivatives": Program(
        {"a0": Input((2, 3), grad="leaf")},
        ("v0 = a0.softmax(-1)", "v1 = hooked(a0.sin())"),
        ("v0", "v1"),
        backward="twice",
        between=(("hook", "v0"),),
    ),
    "edges to two compiled nodes cross one of Dynamo's graph breaks": Program(
        {"a0": Input((2, 3), grad="leaf")},
        (
            "v0 = a0.sin(); edges += edges_of(v0)",
            "v1 = v0 + v0; edges += edges_of(v1)",
            "v2 = v1 * v1",
        ),
        ("v2",),
    ),
    "a checkpoint's result may be changed, though an operator inside saves it": Program(
        {"a0": Input((3, 4), grad="leaf")},
        ("v0 = checkpoint(lambda a0: (a0 @ a0.mT).exp(), a0)",),
        ("v0",),
        between=(("write", "v0"),),
    ),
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
    "a second derivative of logsumexp goes through the result's hook": Program(
        {"a0": Input((3, 4), "bfloat16", grad="leaf"), "a1": Input((3, 4), grad="leaf")},
        ("v0 = a0.logsumexp([0], True)", "v1 = a1.logsumexp(1)"),
        ("v0", "v1"),
        backward="twice",
        between=(("hook", "v0"), ("hook", "v1")),
    ),
    "a write through windows that do not overlap is compiled": Program(
        {"a0": Input((3, 11, 2), grad="computed"), "a1": Input((1,), "uint8")},
        ("v0 = a0.unfold(1, 2, 4); v0.mul_(3)", "v1 = a1.unfold(0, 1, 2); v1.neg_()"),
        ("v0", "v1"),
        {"dynamic": True},
    ),
    "a write through a part of what repeats is compiled": Program(
        {"a0": Input((6, 3), layout="transposed", grad="computed"), "a1": Input((3,))},
        ("v0 = a0.unfold(0, 3, 1)[::3]; v0 += 1", "v1 = a1.expand(2, 3)[1, 1:]; v1.neg_()"),
        ("v0", "v1"),
    ),
    "a masked fill of a transposed tensor can be viewed": Program(
        {"a0": Input((3, 2), layout="transposed", grad="leaf")},
        ("v0 = a0.masked_fill(a0 < 0, 2)", "v1 = v0; v0.view(-1)[1::3].neg_()"),
        ("v1",),
    ),
    "a softmax and a norm of a transposed tensor can be viewed": Program(
        {"a0": Input((3, 5), layout="transposed", grad="leaf")},
        ("v0 = a0.softmax(1).view(-1)", "v1 = F.layer_norm(a0, (5,)).view(-1)"),
        ("v0", "v1"),
        {"dynamic": True},
    ),
    "keys may change after an attention that PyTorch does not fuse": Program(
        {
            "a0": Input((17, 4), grad="computed"),
            "a1": Input((33, 4), grad="computed"),
            "a2": Input((33, 2)),
        },
        ("v0 = F.scaled_dot_product_attention(a0, a1, a2)", "v1 = a1.neg_()", "v2 = a0.mul_(2)"),
        ("v0", "v1", "v2"),
    ),
    "a chunk whose base has changed still says whether it requires grad": Program(
        {"a0": Input((4, 3), grad="computed")},
        ("v0 = a0.chunk(2, 0)[-1]", "v1 = a0.mul_(3)"),
        ("v0",),
        backward="inside",
    ),
    "a tensor whose symbolic size is 0 can be written to": Program(
        {"a0": Input((2, 2, 2)), "a1": Input((2,))},
        ("v0 = xp.where(a0[:, 1:-1] > 0, a1, a0[:, 1:-1])", "v1 = v0; v0[:, :, ::2] = 2"),
        ("v1",),
        {"dynamic": True},
    ),
    "empty windows get their gradient": Program(
        {"a0": Input((5, 3), grad="leaf")}, ("v0 = a0.unfold(0, 0, 2)",), ("v0",)
    ),
    "a padded empty tensor gets its gradient": Program(
        {"a0": Input((1, 0), grad="leaf")}, ("v0 = F.pad(a0, (0, 1))",), ("v0",)
    ),
    "a gradient that will be differentiated checks nothing that only another output saved": Program(
        {"a0": Input((2,), grad="leaf"), "a1": Input((2,), grad="leaf"), "a2": Input((2,))},
        ("v0 = a0.sin()", "v1 = xp.maximum(a2, a1)"),
        ("v0", "v1"),
        {},
        "twice",
        False,
        (("drop", "v1"), ("write", "a2")),
    ),
    "a checkpoint's result may be changed inside the function, even if its last operator saves it": Program(
        {"a0": Input((3, 4), grad="leaf")},
        (
            "v0, v1 = checkpoint(lambda a0: (h := a0.softmax(0).t(), h.sin()), a0)",
            "v2 = v0[1:].mul_(v1[1:])",
        ),
        ("v0", "v1"),
        {},
        "twice",
    ),
    "operands whose layouts conflict give PyTorch's": Program(
        {"a0": Input((2, 1, 2, 2)), "a1": Input((2, 1, 1, 2))},
        ("v0 = xp.maximum(a1, a0.permute(3, 1, 2, 0))",),
        ("v0",),
    ),
    "backward does not visit an input that leads to no result": Program(
        {"a0": Input((2, 2), grad="leaf"), "a1": Input((2,)), "a2": Input((2,))},
        (
            "v2 = checkpoint(lambda a0, a1, a2: F.batch_norm(a0, a1, a2, training=True), a0, a1, a2)",
            "v3 = v2.flatten(0)",
            "v4 = a0 * 3",
        ),
        ("v4",),
    ),
    "half values of an attention that PyTorch does not fuse may be changed afterwards": Program(
        {"a0": Input((2, 3, 4), "float16", grad="leaf"), "a1": Input((2, 3, 4), "float16")},
        (
            "v0 = F.scaled_dot_product_attention(a0, a0, a1, is_causal=True)",
            "v1 = a1; a1[::2] *= 3",
        ),
        ("v0",),
    ),
    "a dimension of size 1 has a say in a result's layout": Program(
        {"a0": Input((1, 2, 1)), "a1": Input((1, 2, 1))},
        ("v0 = a0.permute([1, 2, 0]) + a1",),
        ("v0",),
    ),
    "a write to a view of a temporary goes past the view's hook": Program(
        {"a0": Input((2,), grad="leaf")},
        ("v0 = a0.repeat_interleave(2, 0)", "v1 = v0[2:]", "v2 = v1; v1[1:] = 2"),
        ("v2", "v0"),
        {},
        "outside",
        False,
        (("hook", "v0"),),
    ),
    "an index or a divisor may be a reduction that is the same for all rows": Program(
        {"a0": Input((2,)), "a1": Input((2,), "int64")},
        ("v0 = a0.expand(3, -1).max(1)[0]", "v1 = 7 // (a1.expand(3, -1).amax(1) | 1)"),
        ("v0", "v1"),
    ),
    "attention that PyTorch does not fuse saves a copy of half values": Program(
        {"a0": Input((1, 2, 3), "float16", grad="leaf"), "a1": Input((1, 2, 3), "float16")},
        ("v0 = F.scaled_dot_product_attention(a0, a0, a1)", "v1 = a1; a1[::3] *= 3"),
        ("v0",),
    ),
    "so does attention with narrower values, of its keys and of its mask": Program(
        {
            "a0": Input((1, 2, 3, 4), grad="leaf"),
            "a1": Input((1, 2, 3, 4)),
            "a2": Input((1, 2, 3, 2)),
            "a3": Input((3, 3), "bool"),
        },
        ("v0 = F.scaled_dot_product_attention(a0, a1, a2, a3)", "v1 = a1.mul_(2); a3.zero_()"),
        ("v0",),
    ),
    "a load that a broadcast made dead is not shared with a root that follows its producer": Program(
        {"a0": Input((16, 8)), "a1": Input((8, 8), grad="leaf"), "a3": Input((16,), "int64")},
        (
            "v0 = a0 @ a1.mT / 8",
            "v1 = v0.sigmoid()",
            "v2 = F.cross_entropy(v1.flatten(0, -2), a3 % v1.shape[-1], reduction='none')",
        ),
        ("v2",),
        miniature=True,
    ),
    "a lazy result reaches the next segment inside a tuple": Program(
        {
            "a0": Input((1, 2, 1, 1), "float64"),
            "a1": Input((1, 2, 4, 1), "float64"),
            "a3": Input((2,), "float64"),
            "a4": Input((2,), "float64"),
        },
        (
            "v3 = checkpoint(lambda a3, a4, a0, a1: "
            "F.batch_norm(a0 @ a1.mT / 8, a3, a4, training=True, eps=0.1), a3, a4, a0, a1)",
        ),
        ("v3",),
        {"lazy_outputs": True},
        miniature=True,
    ),
    "returned logits are computed again in a later pass": Program(
        {
            "a0": Input((12, 6), "bfloat16"),
            "a1": Input((6, 6), "bfloat16", grad="leaf"),
            "a3": Input((12,), "int64"),
        },
        (
            "v0 = a0 @ a1.mT / a0.shape[-1] ** 0.5",
            "v1 = F.cross_entropy(v0.flatten(0, -2), a3 % v0.shape[-1])",
        ),
        ("v1", "v0"),
        miniature=True,
    ),
}
