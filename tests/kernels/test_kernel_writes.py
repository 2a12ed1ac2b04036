"""What a kernel is found to write, however it gets to the pointer. No kernel runs here."""

import pytest
import triton
import triton.language as tl

from tcompile.runtime.triton.writes import writes_of

put = tl.store
FLOATS = tl.constexpr(tl.pointer_type(tl.float32))
CASES = {}


def writes(names, reaches_further=False, **constants):
    def add(function):
        CASES[function.__name__] = triton.jit(function), constants, set(names), reaches_further

    return add


@triton.jit
def advanced(pointer, other, by):
    return pointer + by * tl.load(other)


@triton.jit
def set_if(pointer, WANTED: tl.constexpr):
    if WANTED:
        pointer.store(0)


@triton.jit
def add_up(a, b):
    return a + b


@writes("b")
def plainly(a, b, c):
    tl.store(b + tl.load(c), tl.load(a).to(b.dtype.element_ty), mask=a != c)


@writes("abc")
def by_other_names(a, b, c):
    put(a, 0)
    tl.atomic_add(val=1, pointer=b)
    (c + 1).atomic_max(1)


@writes("a")
def with_a_name_used_again(a, b, c):
    b = tl.load(b)
    tl.store(a + b, tl.reduce(tl.load(c), 0, add_up))


@writes("ab")
def after_a_choice(a, b, c):
    p = a
    if tl.load(c) > 0:
        p = b
    tl.store(p, 0)


@writes("abc")
def in_a_later_round(a, b, c):
    for _ in range(3):
        tl.store(a, 0)
        a, b = b, c


@writes("bc")
def from_a_tuple_or_a_where(a, b, c):
    for p in (tl.where(tl.load(a), b, c),):
        tl.store(p, 0)


@writes("a")
def through_a_helper(a, b, c):
    tl.store(advanced(a, other=b, by=2), 0)


@writes("b", FIRST=False, MODE="second")
def as_constants_say(a, b, c, FIRST: tl.constexpr, MODE: tl.constexpr):
    set_if(a, FIRST)
    if MODE == "second" and not FIRST:
        set_if(b, True)
    else:
        tl.store(c, 0)


@writes("a", FIRST=False)
def with_a_constant_that_changes(a, b, c, FIRST: tl.constexpr):
    FIRST = not FIRST
    set_if(a, FIRST)


@writes("bc")
def through_blocks_and_descriptors(a, b, c):
    block = tl.make_block_ptr(b, (8,), (1,), (0,), (8,), (0,))
    tl.store(block.advance((8,)), tl.make_tensor_descriptor(a, [8], [1], [8]).load([0]))
    tl.make_tensor_descriptor(base=c, shape=[8], strides=[1], block_shape=[8]).store([0], 1)


@writes("a")
def as_a_number_and_back(a, b, c):
    tl.store((a.to(tl.int64) + 8).to(tl.pointer_type(tl.int8)), 0)


@writes("ab")
def in_code_that_is_not_known(a, b, c, function: tl.constexpr):
    tl.inline_asm_elementwise("st.global.b32 [$1], 0;", "=r,l", [a], tl.int32, False, 1)
    function(b)


@writes("", reaches_further=True)
def from_a_table(a, b, c):
    a = tl.load(a)
    tl.store(a.to(b.dtype), 0)


@writes("b", reaches_further=True)
def reading_from_a_table(a, b, c):
    tl.store(b, tl.load(tl.cast(tl.load(a), FLOATS)))


@pytest.mark.parametrize("name", CASES)
def test_what_is_written(name):
    kernel, constants, names, reaches_further = CASES[name]
    assert writes_of(kernel, "abc", constants) == (names, reaches_further)
