"""What the tests share: PyTorch as the oracle, counters, and sampling of wide sweeps."""

import random
import socket
import subprocess
import sys
import textwrap
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tcompile

ROOT = Path(__file__).resolve().parent.parent
# Relative to a tensor's largest entry.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


# Each change that users can see moves the sample on, and it stays put while a failure is debugged.
TURN = zlib.crc32((ROOT / "CHANGELOG.md").read_bytes())


def start_of_sample(every, sweep):
    """The first case that `make test` runs, of a sweep of which it runs one in `every`.

    Each `sweep` starts at its own place, or some cases of two stacked ones would never meet.
    """
    return random.Random(f"{TURN} {sweep}").randrange(every)


def sampled(cases, every, ids=str):
    """Parameters of which `make test` runs one in `every` and at least one, and `make test-long` all."""
    cases = list(cases)
    every = min(every, len(cases))
    sweep = [ids(case) for case in cases]  # equal sweeps get equal samples, and share their kernels
    start = start_of_sample(every, sweep)
    return [
        pytest.param(
            case, id=ids(case), marks=[] if number % every == start else [pytest.mark.long]
        )
        for number, case in enumerate(cases)
    ]


def is_tensor(value):
    return hasattr(value, "requires_grad")


def dtype_name(tensor):
    return str(tensor.dtype).rpartition(".")[2]


def to_array(tensor):
    """For a tensor of either library. Half types come as float32."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if dtype_name(tensor) in ("float16", "bfloat16") else tensor).numpy()


def assert_same(got, expected, tolerance=None, path="result", floor=0.0):
    """Structure, dtypes, shapes, NaNs, infinities and integers exactly; floats within a tolerance.

    The tolerance is relative to a tensor's largest entry, or to `floor` if that is larger.
    """
    if is_tensor(expected):
        assert is_tensor(got), f"{path}: expected a tensor, got {got!r}"
        assert (dtype_name(got), tuple(got.shape)) == (
            dtype_name(expected),
            tuple(expected.shape),
        ), path
        a, b = to_array(got), to_array(expected)
        if b.dtype.kind != "f":
            return np.testing.assert_array_equal(a, b, err_msg=path)
        relative = tolerance or TOLERANCE[dtype_name(expected)]
        largest = np.abs(b[np.isfinite(b)]).max(initial=floor)
        np.testing.assert_allclose(a, b, rtol=relative, atol=relative * largest, err_msg=path)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys(), path
        for key in expected:
            assert_same(got[key], expected[key], tolerance, f"{path}[{key!r}]", floor)
    elif isinstance(expected, tuple | list):
        assert isinstance(got, tuple | list) and len(got) == len(expected), (
            f"{path}: {got!r} != {expected!r}"
        )
        for number, pair in enumerate(zip(got, expected)):
            assert_same(*pair, tolerance, f"{path}[{number}]", floor)
    elif isinstance(expected, float):
        assert got == pytest.approx(expected, rel=tolerance or TOLERANCE["float32"], nan_ok=True), (
            path
        )
    else:
        assert not is_tensor(got) and got == expected, f"{path}: {got!r} != {expected!r}"


def normal(xp, *shape, seed=0, dtype="float32", grad=False):
    """The same random tensor in either library."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return xp.tensor(values, dtype=getattr(xp, dtype)).requires_grad_(grad)


@contextmanager
def counted():
    """A dict that, after the block, has how much each counter rose. Launches go by back end."""

    def flat():
        stats = tcompile.stats()
        return stats.pop("launches") | stats

    before, rise = flat(), {}
    yield rise
    rise.update({name: count - before[name] for name, count in flat().items()})


def run_python(source, *arguments, env=None, check=True):
    """Run a script, given as text or as a path, in a fresh process."""
    script = [source] if isinstance(source, Path) else ["-c", textwrap.dedent(source)]
    done = subprocess.run(
        [sys.executable, *script, *arguments],
        capture_output=True,
        text=True,
        env=env,
        cwd=ROOT,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(*arguments, env):
    """What two processes print, which talk over gloo on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    done = subprocess.run(command, env=env | LOOPBACK, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
