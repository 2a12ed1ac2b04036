"""A write to a slice of an input touches only that slice."""

import pytest
import torch
from support import assert_same, normal

import tcompile as tc

WRITES = {  # with the elements that each changes
    "x[2] = y[0]": 50,
    "x[:, 3:5] += y[:, :2]": 80,
    "x[1:3, 10:20] *= 2": 20,
    "x[1:3] = x[2:4] + 1": 100,
    "x[0], x[-1] = x[-1].clone(), x[0].clone()": 100,
    "x[:2] = y[:2].softmax(1); x[5] = x[0] - x[7]": 150,
}


def function(statement):
    scope = {}
    exec(f"def write(x, y):\n    {statement}", scope)
    return scope["write"]


@pytest.mark.parametrize("statement", WRITES)
def test_the_bytes_written(statement):
    report = tc.explain(function(statement), tc.ones(40, 50), tc.ones(40, 50), target="cpu")
    (graph,) = report.to_dict()["graphs"]
    written = sum(kernel["bytes_written"] for kernel in graph["forward"])
    assert written <= 3 * 4 * WRITES[statement]  # a value may be set aside first


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("statement", WRITES)
def test_the_values(statement, backend):
    def run(xp, write, rows):
        x = normal(xp, rows, 23)
        write(x, normal(xp, rows, 23, seed=1))
        return x

    compiled = tc.compile(function(statement), backend=backend, fullgraph=True)
    for rows in (9, 11):
        assert_same(run(tc, compiled, rows), run(torch, function(statement), rows))
