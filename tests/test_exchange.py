"""Memory shared with NumPy and PyTorch; making, copying and printing tensors."""

import array
import copy
import gc
import io
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, normal
from test_files import DTYPES

import tcompile as tc


@pytest.mark.one_in(3)
@pytest.mark.parametrize("as_capsule", [False, True])
@pytest.mark.parametrize("source, target", [(tc, torch), (torch, tc), (tc, tc)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_shares_memory(dtype, source, target, as_capsule):
    whole = source.arange(12).view(3, 4).to(getattr(source, dtype))
    for x in whole[1:, ::2].t(), whole[1, 1], whole[:0]:
        y = target.from_dlpack(source.utils.dlpack.to_dlpack(x) if as_capsule else x)
        assert_same(y, x)
        y.zero_()
        assert not x.any()
    y = target.from_dlpack(whole)
    expected = whole.tolist()
    del whole, x
    gc.collect()
    assert y.tolist() == expected


def test_dlpack_refusals():
    capsule = torch.to_dlpack(torch.ones(2))
    tc.from_dlpack(capsule)
    with pytest.raises(RuntimeError, match="used already"):
        tc.from_dlpack(capsule)
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(tc.ones(2, requires_grad=True))
    with pytest.raises(TypeError, match="capsule"):
        tc.from_dlpack([1])
    with pytest.raises(TypeError, match="complex64"):
        tc.from_dlpack(torch.ones(1, dtype=torch.complex64))
    with pytest.raises(RuntimeError, match="read-only"):
        tc.frombuffer(b"abcd", dtype=tc.uint8).zero_()
    assert not hasattr(tc.ones(1), "__cuda_array_interface__")


def test_compile_sees_that_two_imports_overlap():
    def step(a, b):
        a.add_(1)
        return b * 2

    whole = torch.zeros(3)
    assert tc.compile(step)(tc.from_dlpack(whole[:2]), tc.from_dlpack(whole[1:])).tolist() == [2, 0]


def test_compile_sees_that_memory_came_back():
    x = tc.zeros(2)
    step = tc.compile(lambda a, b: a.add_(1) + b)
    assert step(x, tc.from_dlpack(torch.from_dlpack(x))).tolist() == [2, 2]


def loaded_zeros():
    file = io.BytesIO()
    tc.save(tc.zeros(2), file)
    return tc.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "make", [lambda: tc.zeros(2), loaded_zeros, lambda: copy.deepcopy(tc.zeros(2))]
)
@pytest.mark.parametrize("share", [np.asarray, np.from_dlpack, torch.from_dlpack])
def test_compile_sees_writes_from_outside(make, share):
    x = make()
    outside = share(x)

    def step(x):
        before = x + 1
        outside[0] += 5
        return before, x + 1

    assert [y.tolist() for y in tc.compile(step, backend="numpy")(x)] == [[1, 1], [6, 1]]


MAKERS = [
    lambda xp: xp.tensor([[1, 2.5], [True, 0]]),
    lambda xp: xp.tensor(range(3)),
    lambda xp: xp.tensor([]),
    lambda xp: xp.tensor([np.float64(1), 2]),
    lambda xp: xp.tensor([np.int32(1), 2.5]),
    lambda xp: xp.tensor([xp.tensor([1.0]), xp.tensor(2.0)]),
    lambda xp: xp.tensor([xp.ones((), dtype=xp.bfloat16)] * 2),
    lambda xp: xp.tensor([xp.ones(2)]),
    lambda xp: xp.tensor(np.arange(3, dtype=np.uint16), dtype=xp.int64),
    lambda xp: xp.as_tensor(np.arange(3, dtype=np.uint16), dtype=xp.int64),
    lambda xp: xp.tensor([1.9, -1.9], dtype=xp.int8),
    lambda xp: xp.tensor([300], dtype=xp.uint8),
    lambda xp: xp.tensor([float("nan")], dtype=xp.int64),
    lambda xp: xp.tensor([[1], [1, 2]]),
    lambda xp: xp.tensor([1], requires_grad=True),
    lambda xp: xp.ones(2).to("cpu", xp.float16, True),
    lambda xp: xp.ones(2).to(xp.zeros(1, dtype=xp.int32), False, True),
    lambda xp: xp.ones(2).to(None, xp.float64),
    lambda xp: xp.frombuffer(array.array("i", [1, 2, 3]), dtype=xp.int32, offset=4, count=1),
    lambda xp: xp.frombuffer(bytearray(3), dtype=xp.int16),
    lambda xp: xp.asarray(bytearray(8)),
    lambda xp: xp.asarray(np.ones(2), dtype=xp.float32),
    lambda xp: xp.asarray(np.ones(2), dtype=xp.float32, copy=False),
    lambda xp: xp.asarray([1], copy=False),
    lambda xp: np.exp(xp.ones(2)),
    lambda xp: np.asarray(xp.ones(2, requires_grad=True)),
    lambda xp: f"{xp.tensor(1.5):.3f} {xp.ones(1)}",
    lambda xp: f"{xp.ones(1):.3f}",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", MAKERS)
def test_conversions_and_their_errors(make):
    try:
        expected = make(torch)
    except (TypeError, ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            make(tc)
    else:
        assert_same(make(tc), expected)


def test_copies():
    def run(xp, base):
        weight = xp.nn.Parameter(xp.ones(2))
        leaf = xp.ones(2, requires_grad=True)
        (weight * leaf).sum().backward()
        view, whole, *leaves = copy.deepcopy([base[1:, ::2], base, weight, leaf])
        whole.add_(1)
        copy.copy(base).mul_(2)
        again = pickle.loads(pickle.dumps([base.t(), weight, xp.ones(2, device="meta")]))
        again[0].add_(1)
        memory = [x.untyped_storage().data_ptr() for x in (view, whole, base)]
        assert memory[0] == memory[1] != memory[2]
        return view, view.stride(), base, [x.grad for x in leaves], again[0], repr(again[1:])

    expected = run(torch, normal(torch, 3, 4) * 2)
    assert_same(run(tc, normal(tc, 3, 4) * 2), expected)
    assert_same(run(tc, tc.compile(lambda x: x * 2)(normal(tc, 3, 4))), expected)


def test_a_device_as_a_context():
    with tc.device("meta"):
        with tc.device("cpu"):
            assert not tc.ones(1).is_meta
        assert tc.nn.Linear(2, 2).weight.is_meta and tc.tensor([1]).is_meta
    assert not tc.ones(1).is_meta


PRINTED = [
    lambda xp: xp.tensor(1.5),
    lambda xp: xp.tensor([1.0, -20.0, float("nan"), float("inf"), 0.0]),
    lambda xp: xp.tensor([1e-6, 1.0, 0.0], requires_grad=True),
    lambda xp: xp.tensor([1.0, 1e5]),
    lambda xp: xp.tensor([[True, False]]),
    lambda xp: xp.zeros(2, 2),
    lambda xp: xp.zeros(0, 3, dtype=xp.int64),
    lambda xp: xp.zeros(0),
    lambda xp: xp.zeros(2, device="meta", dtype=xp.int32),
    lambda xp: xp.arange(40, dtype=xp.int16),
    lambda xp: xp.arange(5000.0),
    lambda xp: normal(xp, 2, 2, 11, dtype="bfloat16"),
    lambda xp: normal(xp, 7, dtype="float64", grad=True),
    lambda xp: normal(xp, 9, 3, 50),
    lambda xp: xp.nn.Parameter(xp.ones(2)),
]


@pytest.mark.parametrize(
    "options", [{}, {"profile": "short", "sci_mode": False}, {"precision": 7, "linewidth": 50}]
)
def test_printing(options):
    try:
        for xp in tc, torch:
            xp.set_printoptions(**options)
        for make in PRINTED:
            assert repr(make(tc)).replace("tcompile", "torch").split() == repr(make(torch)).split()
            if "dtype" not in repr(make(tc)):  # our longer name moves the line's break
                assert repr(make(tc)) == repr(make(torch))
    finally:
        for xp in tc, torch:
            xp.set_printoptions(profile="default")
