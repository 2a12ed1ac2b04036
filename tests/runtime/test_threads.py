"""The thread pool, and the memory that kernels are given."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import normal, run_python

import tcompile


def work(x):
    return x.softmax(1).sum(0), (x @ x.t()).tanh().sum()


@pytest.fixture
def threads():
    before = tcompile.get_num_threads()
    yield tcompile.set_num_threads
    tcompile.set_num_threads(before)


def test_results_do_not_depend_on_the_thread_count(threads):
    compiled, x, results = tcompile.compile(work), normal(tcompile, 700, 300), []
    for count in (1, 2, 5):
        threads(count)
        results.append([out.tolist() for out in compiled(x)])
    assert results[0] == results[1] == results[2]


def test_callers_share_the_pool(threads):
    threads(3)
    compiled, inputs = (
        tcompile.compile(work),
        [normal(tcompile, 700, 300, seed=seed) for seed in range(12)],
    )
    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(lambda x: compiled(x)[0].tolist(), inputs))
    assert together == [compiled(x)[0].tolist() for x in inputs]


def test_a_bad_thread_count_is_refused():
    with pytest.raises(RuntimeError, match="1 to 256"):
        tcompile.set_num_threads(0)


def test_a_forked_child_goes_on_working():
    run_python("""
        import os, tcompile
        tcompile.set_num_threads(2)
        compiled, x = tcompile.compile(lambda x: (x + 1).sum(1)), tcompile.ones(1000, 1000)
        compiled(x)
        if os.fork() == 0:
            os._exit(compiled(x).tolist() != [2000] * 1000)
        assert os.wait()[1] == 0
    """)


def test_a_result_outlives_later_calls_and_its_tensor():
    compiled = tcompile.compile(lambda x: x + 1)
    arrays = [compiled(tcompile.full((100_000,), float(n))).numpy() for n in range(4)]
    tcompile.empty_cache()
    assert [np.unique(array).tolist() for array in arrays] == [[1], [2], [3], [4]]
