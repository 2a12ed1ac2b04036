"""The meaning of each PTX instruction that tcompile's kernels use when built for sm_80."""

import operator
import re

import ml_dtypes
import numpy as np

INSTRUCTIONS = {}
COLLECTIVE = {"bar", "barrier", "shfl", "redux", "vote", "ldmatrix", "mma"}
TYPES = {
    **{
        f"{k}{n}": np.dtype(f"{'i' if k == 's' else 'u'}{n // 8}")
        for k in "bus"
        for n in (8, 16, 32, 64)
    },
    **{f"f{n}": np.dtype(f"f{n // 8}") for n in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
U32, U64 = TYPES["u32"], TYPES["u64"]


def instruction(*names):
    def register(function):
        INSTRUCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def types(now):
    return [TYPES[w.removesuffix("x2")] for w in now.words if w.removesuffix("x2") in TYPES]


def is_float(kind):
    return kind.kind not in "iub"


def decode(bits, kind):
    return (bits & 1) != 0 if kind.kind == "b" else bits.astype(f"u{kind.itemsize}").view(kind)


def encode(values):
    """Signed values fill the register, as a narrow load or conversion does."""
    return (values.view(f"u{values.itemsize}") if is_float(values.dtype) else values).astype(U64)


def get(machine, operand, kind):
    return decode(machine.read(operand), kind)


def sources(machine, now, kind=None):
    return [get(machine, operand, kind or types(now)[0]) for operand in now.operands[1:]]


def put(machine, now, values):
    machine.write(now.operands[0], encode(values))


# Floats are computed more widely, and then rounded as the instruction asks.


def widened(values, now):
    if "ftz" in now.words and values.dtype == np.float32:
        values = np.where(np.abs(values) < 2.0**-126, values * 0, values)
    return values.astype(np.longdouble if values.dtype == np.float64 else np.float64)


def rounded(exact, kind, now):
    if "sat" in now.words:
        exact = np.clip(np.nan_to_num(exact), 0, 1)
    near = exact.astype(kind)
    if "rz" in now.words:
        near = np.where(np.abs(near) > np.abs(exact), np.nextafter(near, kind.type(0)), near)
    elif "rm" in now.words:
        near = np.where(near > exact, np.nextafter(near, kind.type(-np.inf)), near)
    elif "rp" in now.words:
        near = np.where(near < exact, np.nextafter(near, kind.type(np.inf)), near)
    return widened(near, now).astype(kind)


def fused_multiply_add(a, b, c):
    plain = a * b + c
    if a.dtype == np.float64:  # of narrower operands, whose product is exact
        return plain
    high_a, high_b = ((x.astype(np.float64).view(U64) >> 27 << 27).view(np.float64) for x in (a, b))
    high_a, high_b = high_a.astype(a.dtype), high_b.astype(a.dtype)
    low_a, low_b = a - high_a, b - high_b
    exact = (high_a * high_b + c) + (high_a * low_b + low_a * high_b) + low_a * low_b
    return np.where(np.isfinite(plain) & (a * b != 0), exact, plain)


def remainder(a, b):
    return np.fmod(a, np.where(b == 0, 1, b).astype(b.dtype))


FLOATS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": fused_multiply_add,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
INTEGERS = {
    **{name: FLOATS[name] for name in ("neg", "abs", "min", "max")},
    "div": lambda a, b: (a - remainder(a, b)) // np.where(b == 0, 1, b).astype(b.dtype),
    "rem": remainder,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": np.bitwise_count,
    "clz": lambda a: 8 * a.itemsize - np.array([int(x).bit_length() for x in a]),
}


def approximate(name, nearest, operand):
    """What an approximate instruction gives for that nearest float32. Tests put errors in here."""
    return nearest


@instruction(*FLOATS, *INTEGERS, "mad", "addc", "subc", "madc")
def arithmetic(machine, now):
    kind = types(now)[0]
    if not is_float(kind):
        operands = sources(machine, now)
        if now.name in INTEGERS:
            return put(machine, now, INTEGERS[now.name](*operands))
        return put(machine, now, add_and_multiply(machine, now, *operands[:2]))
    function = FLOATS[now.name]
    if "NaN" in now.words:
        function = {"min": np.minimum, "max": np.maximum}[now.name]
    result = 0
    for shift in (0, 16) if now.words[-1].endswith("x2") else (0,):
        operands = [widened(decode(machine.read(o) >> shift, kind), now) for o in now.operands[1:]]
        value = rounded(function(*operands), kind, now)
        if kind == np.float32 and {"approx", "full"} & set(now.words):
            value = approximate(now.name, value, operands[-1])
        result |= encode(value) << shift
    machine.write(now.operands[0], result)


def add_and_multiply(machine, now, a, b):
    kind, width = a.dtype, 8 * a.itemsize
    if now.name[0] == "m":
        wide = np.dtype(f"{kind.kind}{2 * kind.itemsize}") if width < 64 else object
        if "lo" in now.words:
            a = a * b
        elif "hi" in now.words:
            a = (a.astype(wide) * b.astype(wide) >> width).astype(kind)
        else:
            a = a.astype(wide) * b.astype(wide)
        if now.name == "mul":
            return a
        b = get(machine, now.operands[3], a.dtype)
    combine = operator.sub if now.name.startswith("sub") else operator.add
    if "cc" not in now.words and now.name[-1] != "c":
        return combine(a, b)
    a, b = (x.view(f"u{x.itemsize}").astype(object) for x in (a, b))
    carried = machine.read("carry").astype(object) if now.name[-1] == "c" else 0
    total = combine(combine(a, b), carried)
    if "cc" in now.words:
        machine.write("carry", (total >> width) != 0)
    return (total % 2**width).astype(U64)


@instruction("shl", "shr")
def shift(machine, now):
    a, by = get(machine, now.operands[1], types(now)[0]), get(machine, now.operands[2], U32)
    by = np.minimum(by, 8 * a.itemsize).astype(a.dtype)  # NumPy too shifts everything out
    put(machine, now, a << by if now.name == "shl" else a >> by)


@instruction("shf")
def funnel_shift(machine, now):
    low, high, by = (x.astype(U64) for x in sources(machine, now))
    both, by = high << 32 | low, np.minimum(by, 32) if "clamp" in now.words else by & 31
    put(machine, now, (both << by >> 32 if "l" in now.words else both >> by).astype(U32))


@instruction("bfe")
def extract_bits(machine, now):
    a = get(machine, now.operands[1], types(now)[0])
    start, length = (get(machine, o, U32).astype(np.int64) & 255 for o in now.operands[2:])
    width = 8 * a.itemsize
    length = np.minimum(length, width - start)
    left, right = (width - start - length).astype(a.dtype), (width - length).astype(a.dtype)
    put(machine, now, a << left >> right)


@instruction("bfi")
def insert_bits(machine, now):
    field, base, start, length = (machine.read(operand) for operand in now.operands[1:])
    mask = (np.uint64(1) << (length & 255)) - 1 << (start & 255)
    put(machine, now, base & ~mask | field << (start & 255) & mask)


@instruction("prmt")
def permute_bytes(machine, now):
    assert now.words == ["b32"]
    low, high, choices = (x.astype(U64) for x in sources(machine, now))
    result = 0
    for place in range(4):
        choice = choices >> 4 * place
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * place
    put(machine, now, result)


COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@instruction("setp")
def compare(machine, now):
    test, kind = now.words[0], types(now)[0]
    for half, destination in enumerate(now.operands[0].split("|")):
        assert not half or now.words[-1].endswith("x2")
        a, b = (decode(machine.read(o) >> 16 * half, kind) for o in now.operands[1:3])
        if is_float(kind):
            a, b = widened(a, now), widened(b, now)
        if test in COMPARISONS:
            holds = COMPARISONS[test](a, b)
        else:  # "ltu" and its kin also hold of a NaN
            holds = COMPARISONS[test.removesuffix("u")](a, b) | COMPARISONS["nan"](a, b)
        if len(now.operands) > 3:
            holds = INTEGERS[now.words[1]](holds, get(machine, now.operands[3], TYPES["pred"]))
        machine.write(destination, holds)


@instruction("testp")
def classify(machine, now):
    test = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}[now.words[0]]
    put(machine, now, test(*sources(machine, now)))


@instruction("selp")
def select(machine, now):
    a, b, condition = (machine.read(operand) for operand in now.operands[1:])
    put(machine, now, np.where(condition & 1, a, b))


@instruction("mov", "cvta")
def move(machine, now):
    (destination, source), width = now.operands, 8 * types(now)[0].itemsize
    if isinstance(source, list):
        each = width // len(source)
        parts = (machine.read(part) & (2**each - 1) for part in source)
        put(machine, now, sum(part << each * place for place, part in enumerate(parts)))
    elif isinstance(destination, list):
        bits, each = machine.read(source), width // len(destination)
        for place, part in enumerate(destination):
            machine.write(part, bits >> each * place & (2**each - 1))
    else:
        put(machine, now, machine.read(source))


@instruction("cvt")
def convert(machine, now):
    if "tf32" in now.words:  # to the nearest, and ties away from zero
        assert now.words == ["rna", "tf32", "f32"]
        return put(machine, now, (get(machine, now.operands[1], U32) + 0x1000) >> 13 << 13)
    (to, kind), result = types(now), 0
    whole = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}.get(now.words[0])
    for values in sources(machine, now, kind):  # two make a pair of halves
        if is_float(kind):
            values = whole(widened(values, now)) if whole else widened(values, now)
        if is_float(to):
            values = rounded(values if is_float(kind) else values.astype(np.longdouble), to, now)
        elif is_float(kind) or "sat" in now.words:
            limits = np.iinfo(to)
            values = np.clip(np.nan_to_num(values.astype(np.longdouble)), limits.min, limits.max)
        result = result << 16 | encode(values.astype(to))
    put(machine, now, result)


# Memory


def locate(machine, now, operand, nbytes, space=None, active=None):
    """The memory's bytes, and where in them each active lane's access begins."""
    addresses, active = machine.address(operand), machine.active if active is None else active
    if space is None and any(word.startswith("shared") for word in now.words):
        space = machine.shared
    elif space is None:
        generic = not {"global", "local"} & set(now.words)
        on_stack = addresses[active][0] < 2**32 if generic else "local" in now.words
        space = machine.local if on_stack else machine.memory
    return space.bytes, space.places(addresses, nbytes, active)


def listed(operand):
    return operand if isinstance(operand, list) else [operand]


def parameter(operand, offset):
    name, start = re.fullmatch(r"\[\s*(\w+)\s*\+?\s*(\d*)\s*\]", operand).groups()
    return f"[{name}+{int(start or 0) + offset}]".replace("+0]", "]")


@instruction("ld")
def load(machine, now):
    kind, registers = types(now)[0], listed(now.operands[0])
    if any(word.startswith("param") for word in now.words):
        if "%" in now.operands[1]:  # one of the entry's, chosen at run time
            places = np.where(machine.active, machine.address(now.operands[1]).astype(np.int32), 0)
            assert len(registers) == 1 and not (places % 8).any()
            return put(machine, now, decode(machine.arguments[places // 8], kind))
        for place, register in enumerate(registers):
            bits = machine.frame[parameter(now.operands[1], place * kind.itemsize)]
            machine.write(register, encode(decode(bits, kind)))
        return
    memory, places = locate(machine, now, now.operands[1], kind.itemsize * len(registers))
    for place, register in enumerate(registers):
        values = np.zeros(machine.lanes, kind)
        values[machine.active] = memory.view(kind)[places // kind.itemsize + place]
        machine.write(register, encode(values))


@instruction("st")
def store(machine, now):
    kind, registers = types(now)[0], listed(now.operands[1])
    if any(word.startswith("param") for word in now.words):
        for place, register in enumerate(registers):
            machine.write(parameter(now.operands[0], place * kind.itemsize), machine.read(register))
        return
    memory, places = locate(machine, now, now.operands[0], kind.itemsize * len(registers))
    for place, register in enumerate(registers):
        values = get(machine, register, kind)[machine.active]
        memory.view(kind)[places // kind.itemsize + place] = values


@instruction("atom", "red")
def atomic(machine, now):
    kind, (address, *given) = types(now)[0], now.operands[now.name == "atom" :]
    updates = {
        "add": operator.add,
        "max": max,
        "min": min,
        "cas": lambda old, expected, new: new if old == expected else old,
    }
    (update,) = (updates[word] for word in now.words if word in updates)
    memory, places = locate(machine, now, address, kind.itemsize)
    cells, operands = memory.view(kind), [get(machine, o, kind) for o in given]
    found = np.zeros(machine.lanes, kind)
    for lane, place in zip(machine.lane[machine.active], places // kind.itemsize):
        found[lane] = cells[place]
        cells[place] = update(found[lane], *(operand[lane] for operand in operands))
    if now.name == "atom":
        put(machine, now, found)


@instruction("cp")
def copy_asynchronously(machine, now):
    """It is done at once, so there is nothing to commit or wait for."""
    if "global" not in now.words:
        return
    nbytes = int(now.operands[2], 0)
    wanted = get(machine, now.operands[-1], U32)[machine.active]
    assert np.isin(wanted, (0, nbytes)).all()
    reading = machine.active.copy()
    reading[machine.active] = wanted > 0
    memory, places = locate(machine, now, now.operands[1], nbytes, machine.memory, reading)
    values = np.zeros((len(wanted), nbytes), np.uint8)
    values[wanted > 0] = memory[places[:, None] + np.arange(nbytes)]
    shared, places = locate(machine, now, now.operands[0], nbytes)
    shared[places[:, None] + np.arange(nbytes)] = values


# Threads that work together. The machine has brought them all to the instruction.


@instruction("bar", "barrier", "fence", "membar")
def wait(machine, now):
    pass


@instruction("shfl")
def shuffle(machine, now):
    values, (by, limits) = machine.read(now.operands[1]), now.operands[2:4]
    by, limits = (get(machine, o, U32).astype(np.int64) for o in (by, limits))
    lane, by, segment = machine.lane % 32, by & 31, limits >> 8 & 31
    bound = lane & segment | limits & 31 & ~segment
    source = {
        "up": lane - by,
        "down": lane + by,
        "bfly": lane ^ by,
        "idx": lane & segment | by & ~segment,
    }[now.words[1]]
    valid = source >= bound if "up" in now.words else source <= bound
    results = values[machine.lane - lane + np.where(valid, source, lane)], valid
    for register, result in zip(now.operands[0].split("|"), results):
        machine.write(register, result)


@instruction("redux")
def reduce_warp(machine, now):
    names = {"add": "add", "max": "maximum", "min": "minimum"}
    ufunc = getattr(np, names.get(now.words[1], f"bitwise_{now.words[1]}"))
    values, members = sources(machine, now)
    assert (members.view(U32)[machine.active] == 2**32 - 1).all()
    put(machine, now, np.repeat(ufunc.reduce(values.reshape(-1, 32), 1, values.dtype), 32))


@instruction("ldmatrix")
def load_matrices(machine, now):
    """Each eight lanes point to the rows of an 8 x 8 matrix, of which every lane gets two entries."""
    for number, register in enumerate(listed(now.operands[0])):
        pointing = machine.active & (machine.lane % 32 // 8 == number)
        shared, places = locate(machine, now, now.operands[1], 16, active=pointing)
        matrices = shared.view(np.uint16)[places[:, None] // 2 + np.arange(8)].reshape(-1, 8, 8)
        if "trans" in now.words:
            matrices = matrices.swapaxes(1, 2)
        pairs = np.zeros(machine.lanes, U32)
        pairs[machine.active] = np.ascontiguousarray(matrices).view(U32).ravel()
        machine.write(register, pairs)


@instruction("mma")
def multiply_matrices(machine, now):
    """Each register of A and B, and each two of C, is an 8 x 8 quarter spread over the warp."""
    is_tf32, (d, a, b, c) = "tf32" in now.words, now.operands
    assert now.words[2:6] == ["m16n8k8" if is_tf32 else "m16n8k16", "row", "col", "f32"]

    def quarter(register):
        """In TF32 it is 8 x 4, and the last 13 bits of each float32 are not looked at."""
        bits = get(machine, register, U32)
        values = (bits >> 13 << 13).view(np.float32) if is_tf32 else bits.view(types(now)[1])
        return values.astype(np.float64).reshape(-1, 8, 4 if is_tf32 else 8)

    a, b = list(map(quarter, a)), list(map(quarter, b))
    for half in range(2):
        product = a[half] @ b[0].swapaxes(1, 2) + a[half + 2] @ b[1].swapaxes(1, 2)
        for odd in range(2):
            total = product.reshape(-1, 2)[:, odd] + get(machine, c[2 * half + odd], TYPES["f32"])
            machine.write(d[2 * half + odd], encode(total.astype(np.float32)))
