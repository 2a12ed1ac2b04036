"""State that a call reads by a way that none of its lines names. Each case changes it after a guard."""

import decimal
import enum
import functools
import gc
import operator
import queue
import threading
import types
import typing
import warnings
import weakref

import numpy as np
import pytest
from support import assert_same
from tiers import assert_guarded, python_runs, quick

import tcompile as tc


def changing(holder, name, value):
    return functools.partial(setattr, holder, name, value)


def cases():
    """Each is a function, a change to what it reads, and whether its Python can be skipped."""

    class Setting:
        k = 1

    class Mixin:
        @staticmethod
        def forward(ctx, x):
            return x * Setting.k

    class Scale(Mixin, tc.autograd.Function):
        pass

    class Level(enum.Enum):
        LOW, HIGH, LISTED = 1, 2, [1]

        def __init__(self, value):
            self.weight = 1

        @classmethod
        def _missing_(cls, value):
            return cls(Setting.k)

        @enum.property
        def scale(self):
            return Setting.k

    class Callable:
        def scaled(self, x, shift):
            return x * Setting.k + shift

        __call__ = functools.partialmethod(scaled, shift=1)

    class Box(typing.Generic[typing.AnyStr]):
        size = 1

        def __init__(self):
            self.k = Setting.k

    class Child(Setting):
        pass

    class Duck:
        def sum(self, **options):
            return Setting.k

    class Name(enum.StrEnum):
        GAIN = "gain"

    @typing.runtime_checkable
    class Gated(typing.Protocol):
        def gate(self): ...

    class Table:
        def __getitem__(self, key):
            return 1

    layer, table, columns = Table(), Table(), {"a": None}
    layer.gate, table.keys = None, columns.keys
    alias, places, whole, duck, child = Box[str], [0], np.ones(4), Duck(), Child()
    pick, part, add_up = operator.itemgetter(places), whole[:2], np.sum
    setattr(child, Name.GAIN, 1)
    setting, other = changing(Setting, "k", 2), type("Other", (), {"k": 3})
    return {
        "a mixin's forward": (Scale.apply, setting, True),
        "an enum's _missing_": (lambda x: x * Level("?").value, setting, True),
        "an enum's property": (lambda x: x * Level.LOW.scale, setting, True),
        "an enum's list": (lambda x: x * len(Level.LISTED.value), Level.LISTED.value.clear, True),
        "a member by value": (lambda x: x * Level(2).weight, changing(Level.HIGH, "weight", 2), True),
        "a partial method": (Callable(), setting, False),
        "a generic's attribute": (lambda x: x * alias.size, changing(Box, "size", 2), True),
        "a generic's __init__": (lambda x: x * alias().k, setting, True),
        "a class's bases": (lambda x: x * child.k, changing(Child, "__bases__", (other,)), True),
        "a class's name": (lambda x: x * len(Box.__name__), changing(Box, "__name__", "B"), True),
        "a function's name": (lambda x: x * len(Duck.sum.__qualname__), changing(Duck.sum, "__qualname__", "s"), True),
        "a StrEnum as a name": (lambda x: x * child.gain, changing(child, "gain", 2), True),
        "an itemgetter's list": (lambda x: x * len(pick(whole)), lambda: places.append(1), True),
        "an array's base": (lambda x: x * float(part.base[3]), lambda: whole[2:].fill(2), True),
        "an array's flags": (lambda x: x * part.flags.writeable, lambda: part.setflags(False), True),
        "what a Protocol reads": (lambda x: x * isinstance(layer, Gated), changing(layer, "gate", abs), True),
        "an instance's keys": (lambda x: x * len(dict(table)), lambda: columns.update(b=None), True),
        "a method that NumPy calls": (lambda x: x * add_up(duck), setting, False),
    }  # fmt: skip


@pytest.mark.parametrize("name", cases())
def test_a_change_is_seen(name):
    (function, change, is_guarded), x = cases()[name], tc.ones(1)
    compiled = assert_guarded(function, x) if is_guarded else quick(function)
    before = [compiled(x).item() for _ in range(2)]
    change()
    assert compiled(x).item() == function(x).item() != before[1]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("exp", lambda x: x.exp()),
        ("exp", lambda x, name="exp": getattr(x, name)()),
        ("__mul__", lambda x: x * 2),
        ("__rsub__", lambda x: 2 - x),
        ("__getitem__", lambda x: x[:1]),
        ("__neg__", lambda x: -x),
        ("__abs__", lambda x: abs(x)),
        ("__radd__", lambda x: sum([x])),
    ],
)
def test_a_replaced_method_of_tensor_is_seen(name, function, monkeypatch):
    x, compiled = tc.ones(1), quick(function)
    with python_runs() as runs:
        compiled(x), compiled(x)
    assert len(runs) == 1
    monkeypatch.setattr(tc.Tensor, name, lambda self, *rest: tc.full((1,), 7.0))
    assert compiled(x).item() == function(x).item() == 7


def test_numpys_settings_are_seen():
    third, x = np.array([1 / 3]), tc.ones(1)
    printed = assert_guarded(lambda x: x * len(str(third)), x)
    with np.printoptions(precision=1):
        assert printed(x).item() == len("[0.3]")
    with np.errstate(divide="ignore"):
        divided = assert_guarded(lambda x: x * float(np.log(0.0)), x)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        divided(x)


def test_a_result_whose_class_the_call_defines():
    def function(x):
        class Result:
            value = x + 1

        return Result()

    compiled = quick(function)
    assert [compiled(tc.tensor(n)).value.item() for n in range(3)] == [1, 2, 3]


def unguardable():
    """Functions that may read what no guard can check, and here do not."""

    class Duck:
        def max(self, **options):
            return 2

    class Rate(enum.Enum):
        LOW = decimal.Decimal(1)

    def with_a_class(x):
        return type("Result", (), {})(), x * 2

    duck, part, rope = Duck(), np.ones(1 << 14)[:2], types.SimpleNamespace(base=2)
    return {
        "a method that NumPy calls": lambda x: x * np.amax(duck),
        "an enum's native value": lambda x: x * len(Rate),
        "a large array's part": lambda x: x * len(part) * rope.base,
        "a class that the call defines": with_a_class,
    }


@pytest.mark.parametrize("name", unguardable())
def test_what_no_guard_can_check_is_replayed_or_refused(name):
    function = unguardable()[name]
    with pytest.raises(tc.CaptureError):
        quick(function, fullgraph=True)(tc.ones(1))
    compiled = quick(function)
    results = [compiled(tc.ones(1) * n) for n in range(3)]
    for n, result in enumerate(results):
        assert_same(result[-1], function(tc.ones(1) * n)[-1])


def test_a_thread_compiles_its_own_method():
    class Trainer(threading.Thread):
        stop = threading.Event()

        def step(self, x):
            return x * self.stop.is_set()

    compiled = assert_guarded(Trainer().step, tc.ones(1))
    Trainer.stop.set()
    assert compiled(tc.ones(1)).item() == 1


def test_a_queue_is_an_effect_that_explain_does_not_take_back():
    waiting = queue.Queue()

    def function(x):
        waiting.put(1)
        return x + 1

    with pytest.raises(tc.CaptureError):
        quick(function, fullgraph=True)(tc.ones(1))
    tc.explain(function, tc.ones(1), target="cpu")
    assert waiting.qsize() == waiting.unfinished_tasks == 2


def test_whatever_shows_a_warning_is_no_part_of_the_call():
    shown = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *rest: shown.append(message)  # as notebooks do
        quick(lambda x: x * float(np.mean([])), fullgraph=True)(tc.ones(1))
    assert "empty slice" in str(shown)


def test_a_number_too_long_to_print():
    huge = 10**5000
    assert_guarded(lambda x: x * (huge % 7), tc.ones(1))


@pytest.mark.parametrize("runs_backward", [False, True])
def test_what_a_function_puts_on_ctx_goes_with_the_compiled_function(runs_backward):
    class Triple(tc.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * 3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3, None

    def function(x, layer):
        y = Triple.apply(x, layer).sum()
        return tc.autograd.grad(y, x)[0] if runs_backward else y

    layer, x = tc.nn.Linear(1, 1), tc.ones(7, 1 + runs_backward, requires_grad=True)
    assert_same(quick(function, fullgraph=True)(x, layer), function(x, layer))
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None
