"""What must hold of index arithmetic, cuts, memory plans and graphs, on random cases of each."""

import itertools
import math
import random

import numpy as np
import pytest

from tcompile.aot.partition import saving
from tcompile.ir import primitives as P
from tcompile.ir.dtypes import float32, int64
from tcompile.ir.graph import Builder, Graph, ancestors
from tcompile.ir.rewrite import Rules
from tcompile.machine.options import CompileOptions
from tcompile.runtime.plan import Launch
from tcompile.schedule import buffers
from tcompile.schedule.index import Axis, Digit, Index, SplitAxis, combine, flatten, unflatten
from tcompile.schedule.step import Step

from .generate import generate
from .run import runner


def evaluate(index, point):
    def of(atom):
        if not isinstance(atom, Digit):
            return point[atom]
        inner = evaluate(atom.index, point)
        assert (inner >= 0).all()  # where C and Python divide alike
        return inner // atom.divisor % atom.extent

    return sum((of(atom) * stride for atom, stride in index.terms.items()), np.array(index.offset))


def test_coordinates_are_those_that_numpy_finds():
    """For positions that run forwards and backwards, in steps, and through two reshapes."""
    outcomes = set()
    for seed in range(1500):
        rng = random.Random(seed)
        axes = [
            Axis(rng.choice((2, 3, 4, 6, 7)), 1 << n, f"i{n}") for n in range(rng.randint(1, 3))
        ]
        point = dict(zip(axes, np.indices([axis.extent for axis in axes])))
        flat = Index({axis: rng.choice((1, 1, 2, 3, 4, 6, 12, 24, -1, -2, -6)) for axis in axes})
        flat = combine([flat], [1], rng.choice((0, 0, 1, 6)) - int(evaluate(flat, point).min()))
        try:
            for _ in range(2):
                shape = [rng.choice((1, 2, 3, 4, 6, 12)) for _ in range(rng.randint(0, 3))]
                shape.insert(0, int(evaluate(flat, point).max()) // math.prod(shape) + 1)
                coordinates = unflatten(flat, tuple(shape))
                for index, expected in zip(
                    coordinates, np.unravel_index(evaluate(flat, point), shape)
                ):
                    assert (evaluate(index, point) == expected).all(), seed
                    outcomes.update(type(atom) for atom in index.terms)
                flat = flatten(coordinates[::-1], tuple(shape[::-1]))
        except SplitAxis as split:
            assert 1 < split.inner < split.axis.extent and split.axis.extent % split.inner == 0
            outcomes.add(SplitAxis)
    assert outcomes == {Axis, Digit, SplitAxis}


def test_a_cut_is_enough_and_has_nothing_to_spare(monkeypatch):
    """`tests/capture/test_partition.py` shows that it is also the cheapest."""
    choose, sizes = saving.choose_saved, []

    def checked(joint, options):
        saved = choose(joint, options)
        needed = set(ancestors(joint.gradients, set(saved)))
        assert set(saved) <= (needed & {*joint.forward, *joint.sources}) - joint.never_saved
        for node in needed.difference(saved, joint.never_saved).intersection(joint.forward):
            assert node not in joint.sources and node.op not in (P.Scan, P.Argsort, P.Scatter)
        sizes.append(len(saved))
        return saved

    monkeypatch.setattr(saving, "choose_saved", checked)
    for program in map(generate, range(100)):
        if "memory_budget" not in program.options:
            runner(program, "numpy")(program)
    assert len(sizes) > 30 and max(sizes) > 3


def random_steps(rng):
    build, numbers = Builder(), itertools.count()

    def buffer(count):
        return build(P.Full, (), (count,), float32, next(numbers))

    counts = [rng.choice((1, 17, 4096, 4097, 70_000, 300_000)) for _ in range(3)]
    inputs = [build.input((rng.choice(counts),), float32) for _ in range(2)]
    made, uses = [], []
    for _ in range(rng.randint(1, 25)):
        read = list(dict.fromkeys(rng.choices(inputs + made[-6:], k=rng.randint(0, 3))))
        uses.append((read, [buffer(rng.choice(counts)) for _ in range(rng.randint(1, 2))]))
        made += uses[-1][1]
    outputs, steps = rng.sample(made, min(len(made), rng.randint(1, 3))), []
    for number, (read, written) in enumerate(uses):
        later = {x for others, _ in uses[number + 1 :] for x in others}.union(outputs, inputs)
        fitting = [
            x for x in read if x not in later and x.nbytes == written[0].nbytes > buffers.SMALL
        ]
        reuse = {written[0]: fitting[0]} if fitting and rng.random() < 0.5 else {}
        steps.append(Step(written[0], read + written, written, (), reuse))
    return inputs, outputs, steps, uses


def test_a_plan_keeps_each_value_until_its_last_use():
    """Plays the plan on memory that remembers which value each range of bytes holds."""
    shared = 0
    for seed in range(400):
        inputs, outputs, steps, uses = random_steps(random.Random(seed))
        plan = buffers.lay_out(inputs, outputs, steps, [Launch("step", "c", None) for _ in steps])
        memory = {slot: {x: 0} for slot, x in enumerate(inputs)}  # each slot's values, and offsets
        assert [n for p in plan.phases for n in range(p.begin, p.end)] == list(range(len(steps)))
        for phase in plan.phases:
            assert memory.keys().isdisjoint(phase.allocate)
            memory.update({slot: {} for slot in phase.allocate})
            for step, (read, written) in list(zip(steps, uses))[phase.begin : phase.end]:
                places = dict(zip(step.buffers, plan.launches[steps.index(step)].buffers))
                assert all(memory[places[x][0]].get(x) == places[x][1] for x in read), seed
                for new in written:
                    slot, start = places[new]
                    assert start % 64 == 0 and start + new.nbytes <= plan.sizes[slot - len(inputs)]
                    for old, at in list(memory[slot].items()):
                        if at < start + new.nbytes and start < at + old.nbytes:
                            assert old not in places or step.reuse.get(new) is old, seed
                            shared += 1
                            del memory[slot][old]
                    memory[slot][new] = start
            for slot in phase.release:
                del memory[slot]
        assert [memory[slot] for slot in plan.outputs] == [{x: 0} for x in outputs], seed
    assert shared > 400


BROKEN = {
    "the slice is inside": lambda build, x: build(P.Slice, [x], 1, 1, 2, 2),
    "number of elements": lambda build, x: build(P.Reshape, [x], (5,)),
    "one type": lambda build, x: build(P.Add, [x, build.constant(1, int64)]),
    "inner sizes": lambda build, x: build(P.Matmul, [x, x]),
    "a condition is a bool": lambda build, x: build(P.Where, [x, x, x]),
    "not among the graph's inputs": lambda build, x: build.input((1,), float32),
}


@pytest.mark.parametrize("complaint", BROKEN)
def test_the_verifier_refuses(complaint, monkeypatch):
    monkeypatch.setattr("tcompile.ir.graph.VERIFY", True)
    build = Builder()
    x = build.input((2, 3), float32)
    with pytest.raises(AssertionError, match=complaint):
        Graph([x], [BROKEN[complaint](build, x)])


def test_the_verifier_names_a_rule_that_changes_a_shape(monkeypatch):
    monkeypatch.setattr("tcompile.ir.rewrite.VERIFY", True)
    build, rules = Builder(), Rules()
    x = build.input((2, 3), float32)

    @rules.rule(P.Sum)
    def forget_to_sum(build, node):
        return node.inputs[0]

    with pytest.raises(AssertionError, match="forget_to_sum"):
        rules.apply(Graph([x], [build(P.Sum, [x], (0,))]), CompileOptions())
