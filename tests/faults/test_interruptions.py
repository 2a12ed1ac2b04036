"""Threads, forks and Ctrl-C, at the worst moments."""

import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import assert_same, counted, normal, run_python, sampled

import tcompile as tc


def step(function, size, seed=0):
    x = normal(tc, size, 5, seed=seed, grad=True)
    loss = function(x)
    loss.backward()
    return loss, x.grad


def test_threads_compile_and_call_at_once():
    functions = [lambda x, n=n: (x * (x @ x.t()).sum(1, True) + n).sin().sum() for n in (0, 1)]
    compiled, start = [tc.compile(function) for function in functions], threading.Barrier(6)

    def work(number):
        start.wait()
        return [step(compiled[number % 2], 2 + (number + n) % 5, number) for n in range(20)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool, counted() as rise:
            results = list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    for number, got in enumerate(results):
        expected = [step(functions[number % 2], 2 + (number + n) % 5, number) for n in range(20)]
        assert_same(got, expected, 1e-4, floor=1.0)
    assert rise["fallbacks"] == 0


def test_threads_share_tritons_interpreter():
    """It patches Triton's language for the whole process while a kernel runs."""

    def function(x):
        return (x * 1.25).sin().sum()

    compiled = tc.compile(function, backend="triton")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: step(compiled, 2 + n % 2, n), range(9)))
    assert_same(results, [step(function, 2 + n % 2, n) for n in range(9)], 1e-4, floor=1.0)


def test_a_child_forked_while_other_threads_work():
    run_python("""
        import os, signal, threading, tcompile as tc
        tc.set_num_threads(2)
        x, done = tc.ones(300, 300, requires_grad=True), threading.Event()

        def train(n):
            loss = tc.compile(lambda x: (x * n + tc.rand_like(x) * 0).sum(1).mean())(x)
            return loss.item() == 300 * n and tc.autograd.grad(loss, x)[0].shape == x.shape

        def keep_compiling():
            while not done.is_set():
                assert train(3)

        train(3)
        thread = threading.Thread(target=keep_compiling, daemon=True)
        thread.start()
        for _ in range(6):
            done.wait(0.01)
            if (child := os.fork()) == 0:
                signal.alarm(100)
                os._exit(not train(4))
            assert os.waitpid(child, 0)[1] == 0
        assert thread.is_alive()
        done.set()
        thread.join()
    """)


@contextmanager
def ctrl_c_after(seconds):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_ctrl_c_stops_the_c_compiler_and_keeps_the_first_step(tmp_path, monkeypatch):
    """The compiler here would never end. The optimizer's new state must get its values."""
    compiler = tmp_path / "cc"
    compiler.write_text(f"#!/bin/sh\nsleep 999 & echo $! >> {tmp_path}/pids\nkill -INT $PPID\nwait")
    compiler.chmod(0o700)
    monkeypatch.setattr("tcompile.runtime.cpu.executor.cores", lambda: 1)
    tc.compile(lambda x: x + 1)(tc.ones(1))

    def trainer():
        weight = normal(tc, 3, 11, grad=True)
        optimizer = tc.optim.Adam([weight], lr=0.1)

        def train():
            optimizer.zero_grad()
            (weight * weight).sum().backward()
            optimizer.step()

        return weight, train

    (weight, train), (expected, train_eagerly) = trainer(), trainer()
    compiled = tc.compile(train)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):
            broken.setenv("CC", str(compiler))
            compiled()
    finally:
        signal.signal(signal.SIGINT, before)
    for _ in range(3):
        compiled()
    for _ in range(4):
        train_eagerly()
    assert_same(weight, expected)
    deadline = time.monotonic() + 60
    while any(map(is_running, (tmp_path / "pids").read_text().split())):
        assert time.monotonic() < deadline


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_ctrl_c_ends_a_long_step_between_two_kernels():
    def slow(x, weight, mark):
        for _ in range(200):
            x = (x @ weight).tanh()
        mark.add_(x.abs().sum() + 1)

    compiled, mark = tc.compile(slow, dynamic=True), tc.zeros(())
    compiled(tc.ones(8, 9), tc.eye(9), tc.zeros(()))
    large = tc.ones(1200, 1100), tc.eye(1100)
    with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
        compiled(*large, mark)
    assert mark.item() == 0
    compiled(tc.zeros(8, 9), tc.eye(9), mark)
    assert mark.item() == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("seed", sampled(range(10), every=10))
def test_ctrl_c_at_any_moment_leaves_everything_usable(seed):
    rng, layer = random.Random(seed), tc.nn.Linear(5, 5)

    def function(x):
        for n in range(6):
            x = layer(x).tanh() * (n + 2.5)
        return x.softmax(1)[:, 1:].square().sum()

    expected, interruptions = step(function, 4), 0
    step(tc.compile(function), 4)  # builds the kernels
    began = time.perf_counter()
    step(tc.compile(function), 4)
    duration = time.perf_counter() - began
    for _ in range(40):
        compiled = tc.compile(function)
        try:
            with ctrl_c_after(duration * rng.random() ** 2 + 1e-5):
                step(compiled, 4)
        except KeyboardInterrupt:
            interruptions += 1
        assert tc.is_grad_enabled() and not tc.compiler.is_compiling() and sys.gettrace() is None
        assert_same([step(compiled, 4), step(function, 4)], [expected] * 2, 1e-4)
    assert interruptions
