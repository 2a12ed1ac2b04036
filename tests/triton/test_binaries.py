"""What the real compiler makes of the kernels, at the sizes that a GPU would be given."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
from support import sampled

import tcompile as tc
from benchmarks import workloads
from tcompile.ir import dtypes
from tcompile.ir.sym import hint
from tcompile.machine.chips import CHIPS
from tcompile.runtime.triton import toolchain as triton_toolchain

pytestmark = pytest.mark.usefixtures("no_libraries")


def meta(*shape, dtype="float32", grad=False):
    return tc.empty(shape, dtype=getattr(tc, dtype), device="meta", requires_grad=grad)


def workload(name, dtype):
    """At size "gpu", with tensors that take no memory."""

    class Shapes(workloads.Inputs):
        def data(self, *shape, **distribution):
            return meta(*shape, dtype=dtype)

        def labels(self, *shape, classes):
            return meta(*shape, dtype="int64")

        def causal_mask(self, seq):
            return meta(seq, seq, dtype="bool")

        def padding_mask(self, batch, seq):
            return meta(batch, seq, dtype="bool")

        def rotary_tables(self, seq, dim):
            return self.data(seq, dim), self.data(seq, dim)

    with patch.object(workloads, "Inputs", Shapes):
        fn, args = workloads.WORKLOADS[name].make(tc, "gpu")
    return fn, *(x.to("meta") for x in args)


def binaries(fn, *args, target="sm_90", **options):
    """Each distinct kernel's binary, and the most bytes that a launch of it reads."""
    (joint,) = tc.explain(fn, *args, target=target, **options)._joints
    launches = [launch for half in joint.halves.values() for launch in half.plan.launches]
    assert {launch.kind for launch in launches} == {"triton"}
    launches.sort(key=lambda launch: hint(launch.work.bytes_read))
    return {
        triton_toolchain.build(x.code, CHIPS[target]): hint(x.work.bytes_read) for x in launches
    }


def loads_128_bits(binary):
    return re.search(
        r"ld\.global\S*\.(v4\.[bf]32|v2\.[bf]64)|cp\.async\.(cg|bulk)", binary.assembly
    )


# The varied ones have odd widths, and join the table when any test imports the benchmarks.
ALIGNED = [
    name for name, each in workloads.WORKLOADS.items() if each.group not in ("varied", "vision")
]
CASES = [(name, dtype) for name in ALIGNED for dtype in ("bfloat16", "float32")]


@pytest.mark.parametrize("case", sampled(CASES, every=54))
def test_on_sm_90(case):
    for binary, bytes_read in binaries(*workload(*case)).items():
        source = binary.function.source
        assert binary.spill_bytes == 0 and binary.shared_bytes <= 227 << 10, source
        ragged = "50257" in source and binary.function.name.startswith(("matmul", "columns"))
        if bytes_read > 1 << 24 and not ragged:
            assert loads_128_bits(binary), source
        multiplies = binary.function.name.startswith(("matmul", "attention"))
        if multiplies and case[1] == "bfloat16" and bytes_read > 1 << 20:
            assert "wgmma.mma_async" in binary.assembly, source


OTHERS = [(*case, target) for case in CASES for target in ("sm_80", "sm_100", "gfx942")]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("case", sampled(OTHERS, every=len(OTHERS) // 2 + 1))
def test_on_other_chips(case):
    name, dtype, target = case
    for binary in binaries(*workload(name, dtype), target=target):
        assert binary.image.startswith(b"\x7fELF") and binary.registers > 0
        assert binary.shared_bytes <= CHIPS[target].shared_bytes


def everything(x, index):
    """Each primitive that the dtype has."""
    y = x.flip(0)
    results = [x + y, x * y, x < y, x <= y, x == y, x != y, x.maximum(y), x.minimum(y)]
    results += [x.to(getattr(tc, dtype.name), copy=True) for dtype in dtypes.ALL]
    results += [x.sum(1), x.prod(1), x.amax(1), x.amin(0), x.cumsum(1), x.argsort(1)]
    results += [x.gather(0, index), x.scatter(0, index, y), tc.rand(8, 8, device="meta")]
    results += [x.scatter_reduce(0, index, y, how) for how in ("sum", "prod", "amax", "amin")]
    if x.is_floating_point():
        unary = "floor round sqrt exp expm1 log log1p tanh erf sin cos"
        results += [
            x / y,
            x.atan2(y),
            x.copysign(y),
            x.signbit(),
            *(getattr(x, name)() for name in unary.split()),
        ]
    else:
        results += [x & y, x | y, x ^ y, ~x]
    if x.dtype is not tc.bool:
        results += [-x, x.abs(), x - y, x**y, x // y, x.fmod(y), x @ y]
    return results


EVERYTHING = [(d.name, target) for target in ("sm_90", "sm_100", "gfx942") for d in dtypes.ALL]


@pytest.mark.long
@pytest.mark.parametrize("case", EVERYTHING, ids=str)
def test_every_primitive_compiles(case):
    dtype, target = case
    inputs = meta(64, 64, dtype=dtype), meta(64, 64, dtype="int64")
    for binary in binaries(everything, *inputs, target=target):
        assert binary.image.startswith(b"\x7fELF")


def test_symbolic_sizes_get_wide_loads_and_full_tiles():
    (binary,) = binaries(lambda x: x.softmax(1), meta(4, 2048, dtype="bfloat16"), dynamic=True)
    assert loads_128_bits(binary)
    (binary,) = binaries(tc.exp, meta(3), dynamic=True)
    assert "tl.arange(0, 1024)" in binary.function.source


def test_padded_rows_of_an_odd_length_get_wide_loads_and_stores():
    def loss_like(x):
        return tc.nn.functional.pad(x[:, :50257].softmax(1), (0, 47))

    found = binaries(loss_like, meta(1024, 50304, dtype="bfloat16"))
    largest = max(found, key=found.get)
    assert loads_128_bits(largest) and re.search(r"st\.global\S*\.v4", largest.assembly)


def test_few_long_sums_that_are_neighbours_in_memory_fill_the_gpu():
    report = tc.explain(lambda x: x.sum((0, 2)), meta(16, 12, 512, 64), target="sm_90")
    assert report.to_dict()["graphs"][0]["forward"][0]["programs"] >= CHIPS["sm_90"].units


def test_a_kernel_that_spills_is_chosen_again():
    def crowded(*xs):
        total = sum(xs).sum(1, keepdim=True)
        return sum(x / total for x in xs)

    (binary,) = binaries(crowded, *[meta(256, 8192) for _ in range(10)])
    assert binary.spill_bytes == 0 and "for start in" in binary.function.source


def test_a_matmul_shrinks_to_fit_shared_memory():
    small = replace(CHIPS["sm_80"], shared_bytes=40 << 10)
    with patch.dict(CHIPS, sm_80=small):
        (binary,) = binaries(tc.matmul, *[meta(512, 512, dtype="float16")] * 2, target="sm_80")
    assert 0 < binary.shared_bytes <= 40 << 10


@pytest.mark.long
def test_tf32_attention_with_wide_heads_fits_99_kb():
    small = replace(CHIPS["sm_80"], shared_bytes=99 << 10)
    operands = [meta(1, 2, 96, 256, grad=True) for _ in range(3)]
    tc.set_float32_matmul_precision("high")
    try:
        with patch.dict(CHIPS, sm_80=small):
            attend = tc.nn.functional.scaled_dot_product_attention
            found = binaries(attend, *operands, target="sm_80")
    finally:
        tc.set_float32_matmul_precision("highest")
    assert sum("attention_backward" in binary.function.name for binary in found) == 2
    assert all(binary.shared_bytes <= 99 << 10 for binary in found)


def test_the_scratch_array_of_sine_is_no_spill():
    (binary,) = binaries(tc.sin, meta(4096, dtype="float64"))
    assert "__local_depot" in binary.assembly and binary.spill_bytes == 0


def test_offsets_widen_only_where_they_must():
    for rows, wide in ((2**10, False), (2**20, True)):
        (binary,) = binaries(lambda x: x.softmax(1), meta(rows, 4096, dtype="bfloat16"))
        assert ("tl.int64" in binary.function.source) == wide and loads_128_bits(binary)


def test_the_source_is_plain():
    (binary,) = binaries(lambda x: x * tc.rsqrt((x * x).mean(1, True) + 0.5), meta(64, 1024))
    source = binary.function.source
    assert "+ 0.5" in source and "total0 = tl.sum(" in source
    assert not re.search(r"\* 1\b|tl\.full|in_rows|in_columns|errors", source)
