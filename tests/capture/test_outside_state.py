"""A property: however a function reads and changes outside state, compiled equals eager.

Each seed writes a function over a small world. Two copies of the world get the same calls and the
same changes between calls, one eagerly and one compiled. They must never differ.
"""

import random
import textwrap

import pytest
from support import sampled
from tiers import python_runs, quick

import tcompile as tc

WORLD = """
import collections, copy, dataclasses, enum, functools, itertools, operator, types
import numpy as np
import tcompile as tc

class Meta(type):
    meta = 1

class Holder(metaclass=Meta):
    shared = 1
    def __init__(self):
        self.plain = self._hidden = 1
        self.extra = {"late": 1}
    @property
    def hidden(self):
        return self._hidden
    def method(self):
        return self.plain
    def __getattr__(self, name):
        if name.startswith("__") or name not in self.extra:
            raise AttributeError(name)
        return self.extra[name]
    def __getitem__(self, key):
        return self.plain + key

@dataclasses.dataclass(slots=True)
class Slots:
    n: int = 1

class Mode(enum.Enum):
    A = 1
    B = 2

class Number(int):
    pass

def cell():
    n = 1
    def get():
        return n
    def put(value):
        nonlocal n
        n = value
    return get, put

def defaults(n=1, *, k=1):
    return n + k

def endless():
    yield from itertools.count()

G, mode, number, helper = 1, Mode.A, Number(1), lambda: 1
holder, other, slots, space = Holder(), Holder(), Slots(), types.SimpleNamespace(n=1)
module = types.ModuleType("module")
module.n = 1
items, table, members = [1, 1], {"n": 1, "deep": {"n": [1]}}, {1}
long = list(range(20))
ring, counts = collections.deque([1, 2], maxlen=2), collections.defaultdict(int, n=1)
get, put = cell()
bound, lookup = holder.method, table.get
partial, reader = functools.partial(operator.add, 1), functools.partial(getattr, holder)
getter, fetch = operator.attrgetter("plain"), getattr
ticks, stream, mapped = itertools.count(), endless(), map(abs, itertools.count())
cached = functools.lru_cache(lambda: G)
array, raw = np.ones(2), bytearray([1])
memory = np.ones(2, np.float32)
t, u, shared = tc.ones(2), tc.zeros(2), tc.from_numpy(memory)
tensors, net = [tc.ones(2), tc.zeros(2)], tc.nn.Module()
net.register_buffer("b", tc.ones(2))
net.gain = 1
"""
CREATION = compile(WORLD, "<world>", "exec")

# Each row: ways to read something, and ways to change it, given a small int `v`.
PLACES = [
    (["G", "globals()['G']", "(lambda: G)()", "cached()"], ["G = v", "cached.cache_clear()"]),
    (["helper()"], ["helper = lambda v=v: v", "helper.__code__ = (lambda v=0: 7).__code__"]),
    (
        [
            *("holder.plain", "holder.method()", "bound()", "holder[1]", "getter(holder)"),
            *("getattr(holder, 'plain')", "getattr(holder, 'PLAIN'.lower())"),
            *("vars(holder)['plain']", "holder.__dict__['pl' + 'ain']", "reader('pl' 'ain')"),
            *("int('{0.plain}'.format(holder))", "copy.copy(holder)[0]", "fetch(holder, 'plain')"),
        ],
        [
            *("holder.plain = v", "setattr(holder, 'plain', v)", "vars(holder).update(plain=v)"),
            *("object.__setattr__(holder, 'plain', v)", "holder, other = other, holder"),
            *("holder.method = lambda v=v: v", "Holder.method = lambda self, v=v: -v"),
            "other.plain = v",
        ],
    ),
    (["holder.hidden"], ["holder._hidden = v", "Holder.hidden = v"]),
    (["holder.late"], ["holder.extra['late'] = v", "holder.late = v"]),
    (["holder.shared", "type(holder).shared"], ["Holder.shared = v", "holder.shared = v"]),
    (["Holder.meta"], ["Meta.meta = v"]),
    (["hasattr(holder, 'new')"], ["holder.new = v", "vars(holder).pop('new', 0)"]),
    (["holder is other"], ["other = holder", "other = Holder()"]),
    (["slots.n", "slots == Slots()", "dataclasses.astuple(slots)[0]"], ["slots.n = v"]),
    (["space.n", "len(repr(space))", "space == types.SimpleNamespace(n=1)"], ["space.n = v * 7"]),
    (["module.n", "getattr(module, 'm', 0)"], ["module.n = v", "module.m = v"]),
    (["mode.value", "mode is Mode.A"], ["mode = Mode(v % 2 + 1)"]),
    (["int(number)"], ["number = Number(v)"]),
    (["items[0]", "sum(items)", "len(items)"], ["items[0] = v", "items += [v]", "items.reverse()"]),
    (["table['n']", "lookup('n')", "len(next(iter(table)))"], ["table['n'] = v", "table['n'] = table.pop('n')"]),
    (["table['deep']['n'][0]"], ["table['deep']['n'][0] = v", "table['deep'] = {'n': [v]}"]),
    (["long[1]", "type(long[1]) is int"], ["long[1] = v", "long[1] = float(long[1])"]),
    (["2 in members", "max(members)"], ["members.add(v)", "members ^= {2}"]),
    (["ring[0]"], ["ring.append(v)", "ring.rotate()"]),
    (["counts['n']", "counts[len(counts)]"], ["counts['n'] += v", "counts.default_factory = lambda v=v: v"]),
    (["get()"], ["put(v)", "get, put = cell()", "put(get() + 1)"]),
    (["defaults()"], ["defaults.__defaults__ = (v,)", "defaults.__kwdefaults__['k'] = v"]),
    (["getattr(defaults, 'n', 0)"], ["defaults.n = v"]),
    (["partial(1)"], ["partial = functools.partial(operator.mul, v)"]),
    (["next(ticks)", "next(stream)", "next(mapped)"], ["next(ticks)"]),
    (["float(array[0])", "tc.tensor(array).float()"], ["array[0] = v", "array *= -1", "array.fill(v)"]),
    (["raw[0]"], ["raw[0] = v"]),
    (["shared", "float(memory[0])"], ["memory[0] = v", "shared.add_(v)"]),
    (["t", "u", "t is u"], ["t = t + v", "t.add_(v)", "t, u = u, t", "u = t", "u = t[:]", "t.data = t * v"]),
    (["tensors[0]"], ["tensors.reverse()", "tensors[0] = tensors[1] + v", "tensors[0][1] = v"]),
    (["t if t.grad is None else t.grad"], ["t.grad = t * v", "t.grad = None"]),
    (["net.b", "net.training"], ["net.b = net.b + v", "net.b += v", "net.train(v > 1)"]),
    (["net.gain"], ["net.gain = v", "setattr(net, 'GAIN'.lower(), v)", "del net.gain"]),
]  # fmt: skip
WRITTEN = "G, helper, holder, other, mode, number, items, members, get, put, partial, array, t, u"


def write_function(rng):
    places = rng.sample(PLACES, rng.randint(1, 3))
    lines = []
    for reads, changes in places:
        lines.append(f"x = x * 0.5 + ({rng.choice(reads)})")
        if rng.random() < 0.35:
            lines.append(f"v = {rng.randint(1, 3)}\n{rng.choice(changes)}")
    rng.shuffle(lines)
    shapes = ["{}", "{}", "if flag:\n{indented}", "for _ in range(2):\n{indented}"]
    body = [rng.choice(shapes).format(x, indented=textwrap.indent(x, "    ")) for x in lines]
    text = "\n".join([f"global {WRITTEN}", *body, "return x"])
    return f"def function(x, flag):\n{textwrap.indent(text, '    ')}", places


def outcome(function, *args):
    try:
        result = function(*args)
    except (TypeError, AttributeError) as error:
        return type(error)
    return result.tolist() if isinstance(result, tc.Tensor) else result


def run_seed(seed):
    """How many calls skipped their Python."""
    rng = random.Random(seed)
    source, places = write_function(rng)
    eager, compiled = {"__name__": __name__}, {"__name__": __name__}
    for world in (eager, compiled):
        exec(CREATION, world)
        exec(source, world)
    compiled["function"], history = quick(compiled["function"]), []
    with python_runs() as runs:
        for _ in range(14):
            if rng.random() < 0.35:
                history.append(f"v = {rng.randint(1, 3)}; {rng.choice(rng.choice(places)[1])}")
                for world in (eager, compiled):
                    outcome(exec, history[-1], world)
            history.append(f"function(tc.ones(2), {rng.random() < 0.8})")
            a, b = (outcome(eval, history[-1], world) for world in (eager, compiled))
            assert a == b, "\n".join([f"seed {seed}", source, *history])
    for read in (read for reads, _ in places for read in reads):
        a, b = (outcome(eval, read, world) for world in (eager, compiled))
        assert a == b, "\n".join([f"seed {seed}", source, *history, read])
    return 14 - len(runs)


@pytest.mark.parametrize("block", sampled(range(40), every=40))
def test_no_result_is_stale(block):
    skipped = [run_seed(seed) for seed in range(100 * block, 100 * block + 100)]
    assert sum(skipped) > 200  # a compiler that guarded nothing would never be stale either
