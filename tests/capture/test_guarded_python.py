"""Ordinary Python is one guarded graph, and what cannot be skipped is said so."""

import abc
import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import numbers
import operator
import os
import random
import re
import sys
import time
import types
import typing

import numpy as np
import pytest
from support import assert_same, counted, normal
from tiers import assert_guarded, python_runs, quick

import tcompile as tc
from tcompile import nn
from tcompile.nn import functional as F

T = typing.TypeVar("T")
LOG = logging.getLogger(__name__)
TABLE = np.array([0.5, 1.5, 2.5])
SPACE = types.SimpleNamespace(scale=3, name="a")
Pair = collections.namedtuple("Pair", "left right")
DEBUG = False


class Typed(typing.NamedTuple):
    value: tc.Tensor
    weight: float = 2.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    width: int = 4
    extras: tuple = (1, 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: typing.Any
    notes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.notes.append(len(self.notes))


class Mode(enum.Enum):
    SUM = "sum"
    MEAN = "mean"

    def reduce(self, x):
        return x.sum() if self is Mode.SUM else x.mean()


class Level(enum.IntEnum):
    LOW = 2


class Name(enum.StrEnum):
    RELU = "relu"


class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def run(self, x): ...

    @classmethod
    def make(cls):
        return cls()


class Concrete(Base[int]):
    gain = 2

    def __init__(self):
        self.log, self.clock = LOG, time.time

    @property
    def twice(self):
        return 2 * self.gain

    def run(self, x):
        return x * self.twice


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.log = np.random.default_rng(), LOG
        self.register_buffer("total", tc.zeros(3))

    def forward(self, x):
        self.total *= 0.5
        return x + self.total


class Lazy:
    @functools.cached_property
    def thrice(self):
        return 3


class Output(collections.OrderedDict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@contextlib.contextmanager
def frozen():
    with tc.no_grad():
        yield 3


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@tc.no_grad()
@doubled
def decorated(x, *, shift=1):
    return x + shift


def with_contexts(x):
    with frozen() as k, contextlib.nullcontext(), contextlib.ExitStack() as stack:
        stack.enter_context(tc.enable_grad())
        with contextlib.suppress(KeyError):
            x = x * k
        return x


def with_annotations(x):
    def inner(y: typing.Optional[tc.Tensor], z: list[int] | None = None) -> "tc.Tensor":  # noqa: UP045
        return typing.cast(tc.Tensor, y) + 1

    return inner(x)


def with_unexecuted_branches(x):
    if x.ndim != 2:
        raise ValueError(f"{x} at {time.time()}")
    if DEBUG:
        LOG.info("%s", x)
        print(random.random())
    return x + 1


def with_imports(x):
    import math as m
    from operator import mul

    return mul(x, m.sqrt(2))


def with_matching(x):
    match Pair(x, Mode.SUM), {"k": 2}:
        case Pair(left, Mode.SUM), {"k": int(k)}:
            return left * k


def with_caught_errors(x):
    try:
        return x @ x.sum()
    except RuntimeError:
        return x * {}.get("missing", 3)
    finally:
        x = None


def with_generators(x):
    def parts():
        yield from x.unbind(0)

    return tc.stack([a * i for i, a in enumerate(itertools.islice(parts(), 2))])


def with_local_class(x):
    class Local:
        factor = 5

    return x * Local().factor


concrete, config, cached = Concrete(), Frozen(), Lazy()
layers = nn.ModuleDict({"a": nn.Linear(3, 3), "b": nn.Sequential(nn.LayerNorm(3), nn.GELU())})
averaging = quick(Averaging())
first = operator.itemgetter(0)

ORDINARY = {
    "dataclass": lambda x: x * config.width + Frozen(width=7).width,
    "dataclass functions": lambda x: x * dataclasses.replace(config, width=9).width,
    "dataclass equality": lambda x: x * (config == Frozen()),
    "slots": lambda x: Slotted(x * 2).value,
    "namedtuple": lambda x: Pair(x + 1, Typed(x * 2)._replace(weight=3.0)),
    "namespace": lambda x: x * SPACE.scale,
    "enum": lambda x: Mode.MEAN.reduce(x) * len(Mode("sum").value) + len(list(Mode)),
    "int enum": lambda x: x * int(Level.LOW) + Level.LOW.value,
    "str enum": lambda x: getattr(F, Name.RELU)(x),
    "abc": lambda x: concrete.run(x) * isinstance(concrete, Base),
    "abstract checks": lambda x: x * isinstance([], collections.abc.Sequence) * isinstance(2, numbers.Number),
    "cached property": lambda x: x * cached.thrice,
    "getattr beside a logger": lambda x: x * getattr(concrete, "gain", 1) * hasattr(concrete, "run"),
    "computed getattr": lambda x: getattr(layers, "AB"[0].lower())(x),
    "contextlib": with_contexts,
    "decorators": lambda x: decorated(x, shift=2),
    "typing": with_annotations,
    "functools": lambda x: functools.reduce(operator.add, map(functools.partial(tc.mul, x), (2, 3))),
    "itemgetter": lambda x: first(x),
    "math": lambda x: x / math.sqrt(math.prod(x.shape)) + math.pi,
    "numpy": lambda x: x * np.sqrt(2) * float(np.prod(x.shape)) * np.float32(2) + np.pi,
    "numpy table": lambda x: x * TABLE[1] + tc.tensor(TABLE, dtype=x.dtype),
    "limits": lambda x: x.clamp(min=tc.finfo(x.dtype).min) + sys.float_info.epsilon,
    "version": lambda x: x * (sys.version_info >= (3, 11)),
    "environment": lambda x: x * int(os.environ.get("TCOMPILE_TEST_UNSET", "2")),
    "unexecuted branches": with_unexecuted_branches,
    "imports": with_imports,
    "match": with_matching,
    "caught errors": with_caught_errors,
    "generators": with_generators,
    "local class": with_local_class,
    "copy": lambda x: x * copy.copy(config).width * len(copy.copy([1, 2])),
    "ids": lambda x: x * len({id(p) for p in layers.parameters()}),
    "counter": lambda x: x * collections.Counter("aab")["a"],
    "strings": lambda x: x * len(f"{x.shape} {x.dtype}".split() + sorted("{}".format(3))),  # noqa: UP032
    "buffer beside a logger": lambda x: averaging(x) * averaging.training,
    "patterns": lambda x: x * len(re.findall("a+", "aba")),
    "module tree": lambda x: sum(layer(x) for layer in layers.values()),
    "penalty": lambda x: x + sum(p.pow(2).sum() for n, p in layers.named_parameters() if "w" in n),
    "containers out": lambda x: {"a": [x + 1, (None, 2)], "s": x.shape, "d": x.dtype, "m": Mode.SUM},
    "model output": lambda x: Output(logits=x * 2),
    "nested compile": lambda x: nested(x) + 1,
    "is_compiling": lambda x: x * (tc.compiler.is_compiling() or True),
}  # fmt: skip
nested = quick(lambda x: x.sin())


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_python_is_guarded(name):
    assert_guarded(ORDINARY[name], normal(tc, 2, 3))


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="there, a line counts whole")
def test_an_unexecuted_half_of_a_line_is_ignored():
    noisy = False

    def function(x):
        assert x.ndim == 1, f"{x} at {time.time()}"
        return x * (random.random() if noisy else 2)

    compiled = assert_guarded(function, tc.ones(2))
    noisy = True
    with pytest.raises(tc.CaptureError, match="random"):
        compiled(tc.ones(2))


def test_results_are_made_anew():
    def function(x):
        groups = collections.defaultdict(list)
        groups["a"].append(x + 1)
        return Slotted(x * 2), groups, {1, 2}, types.SimpleNamespace(y=x * 3)

    compiled = quick(function, fullgraph=True)
    compiled(tc.ones(2))[0].notes.append("mine")
    with python_runs() as runs:
        slotted, groups, items, space = compiled(tc.zeros(2))
    assert not runs and slotted.notes == [0] and items == {1, 2} and groups["b"] == []
    assert [t.tolist() for t in (slotted.value, groups["a"][0], space.y)] == [
        [0, 0],
        [1, 1],
        [0, 0],
    ]


def stateful():
    """Functions of which no call can be skipped, each with a word of the reason."""
    state = types.SimpleNamespace(h=tc.zeros(2), a=tc.zeros(2), b=tc.ones(2), calls=0)
    ticks, ring = itertools.count(), collections.deque([tc.zeros(2), tc.ones(2)])
    array, rng, kept = np.zeros(2), np.random.default_rng(0), []
    cached = functools.lru_cache(lambda: kept.append(1) or 2)

    def recur(x):
        state.h = state.h * 0.5 + x
        return state.h

    def swap(x):
        state.a, state.b = state.b, state.a
        return x + state.a

    def count(x):
        state.calls += 1
        return x * state.calls

    def bump(x):
        array[0] += 1
        return x * array[0]

    def tag(x):
        y = x + 1
        y.tag = 3
        return y, y.tag

    return {
        "recurrence": (recur, "replaces"),
        "swap": (swap, "replaces"),
        "counter": (count, "calls"),
        "rotation": (lambda x: ring.rotate() or x + ring[0], "replaces"),
        "iterator": (lambda x: x * next(ticks), "ticks"),
        "array": (bump, "array"),
        "numpy random": (lambda x: x * rng.random(), "rng"),
        "append": (lambda x: kept.append(x) or x * len(kept), "kept"),
        "lru_cache": (lambda x: x * cached(), "cached"),
        "tensor attribute": (tag, "attribute"),
    }


@pytest.mark.parametrize("name", stateful())
def test_state_is_never_stale(name):
    eager, compiled, x = stateful()[name][0], quick(stateful()[name][0]), tc.ones(2)
    for _ in range(6):
        assert_same(compiled(x), eager(x))
    function, reason = stateful()[name]
    strict = quick(function, fullgraph=True)
    with pytest.raises(tc.CaptureError, match=reason):
        strict(x), strict(x)


def test_the_error_names_the_line():
    calls = []

    def function(x):
        y = x + 1
        calls.append(1)
        return y if y.sum() > 0 else x

    with pytest.raises(tc.CaptureError, match=r"test_guarded_python.py:\d+ +return y if y.sum"):
        quick(function, fullgraph=True)(tc.ones(2))
    counting = quick(lambda x: calls.append(1) or x + 1, fullgraph=True)
    with pytest.raises(tc.CaptureError, match=r"counting = quick"):
        counting(tc.ones(2)), counting(tc.ones(2))


def test_objects_that_are_told_apart_by_id():
    a, b = tc.ones(2), tc.ones(2)
    scales = {id(a): 2, id(b): 3}
    compiled = quick(lambda x: x * scales[id(x)])
    assert [compiled(x)[0].item() for x in (a, a, b, a)] == [2, 2, 3, 2]


def test_a_class_registered_later_is_seen():
    class Marked(abc.ABC):  # noqa: B024
        pass

    compiled = assert_guarded(lambda x: x * isinstance(config, Marked), tc.ones(1))
    Marked.register(Frozen)
    assert compiled(tc.ones(1)).item() == 1


def test_a_class_made_by_calling_its_metaclass():
    made = abc.ABCMeta("Made", (), {"k": 1})()  # it claims to be from the module abc
    compiled = assert_guarded(lambda x: x * made.k, tc.ones(1))
    made.k = 2
    assert compiled(tc.ones(1)).item() == 2


def test_a_large_table_is_checked_whole():
    table = {f"word {n}": n for n in range(200_000)}
    compiled = assert_guarded(lambda x: x * table["word 1"], tc.ones(1, dtype=tc.int64))
    table["word 1"] = 5
    assert compiled(tc.ones(1).long()).item() == 5


def test_a_float_that_changes_each_epoch_stays_guarded():
    compiled, x = quick(lambda x, rate: x * rate), tc.ones(2)
    with python_runs() as runs:
        for epoch in range(40):
            for _ in range(20):
                assert compiled(x, epoch + 0.5)[0].item() == epoch + 0.5
    assert len(runs) == 40


def test_breaks_are_counted_and_logged(monkeypatch, capsys):
    monkeypatch.setenv("TCOMPILE_LOGS", "breaks,recompiles,guards")
    compiled = quick(lambda x: x.sin() * x.sum().item())
    with counted() as rise:
        for size in (2, 2, 3):
            assert_same(compiled(tc.ones(size)), tc.ones(size).sin() * size)
    assert rise["graph_breaks"] == 3 and rise["fallbacks"] == 0
    text = capsys.readouterr().err
    assert "item() needs the value" in text and "test_guarded_python.py" in text
    assert "a size or stride of input 0 was 2, and is 3" in text


def test_prints_happen_once_and_in_order(capsys):
    def function(x):
        print("before")
        print(x.add_(1).tolist())
        return x * 2

    compiled, x = quick(function), tc.zeros(1)
    assert [compiled(x).item() for _ in range(2)] == [2, 4]
    assert capsys.readouterr().out.split() == ["before", "[1.0]", "before", "[2.0]"]


def test_a_debugger_sees_every_line_and_is_no_error():
    def function(x):
        return x + 1

    compiled, seen = assert_guarded(function, tc.ones(1)), []
    before = sys.gettrace()
    sys.settrace(lambda frame, event, _: seen.append(frame.f_code))
    try:
        result = compiled(tc.ones(1))
    finally:
        sys.settrace(before)
    assert result.item() == 2 and function.__code__ in seen
