"""The generated C, the matmul and the pool, under the address and undefined-behaviour sanitizers."""

import os
import pickle
import shutil
import subprocess

import pytest
from codegen.convolution_cases import random_case
from support import ROOT, run_python, sampled

from .generate import generate
from .program import Input, Program

# Each buffer is allocated by itself and to the byte, so that the sanitizer sees its end.
SCRIPT = """
import ctypes, pickle, sys
import tcompile
from tcompile.schedule import buffers
from tcompile.runtime import memory, plan
from tests.fuzz.run import runner

def reserve(nbytes):
    address = ctypes.c_void_p()
    assert not ctypes.CDLL(None).posix_memalign(ctypes.byref(address), 64, max(nbytes - SHORT, 1))
    return address.value, None

SHORT = int(sys.argv[2])
memory._reserve, plan.size_class, buffers.SMALL = reserve, lambda nbytes: nbytes, 0
tcompile.set_num_threads(2)
for program in pickle.loads(bytes.fromhex(sys.argv[1])):
    print(program, flush=True)
    fallbacks = tcompile.stats()["fallbacks"]
    runner(program, "c")(program)
    assert tcompile.stats()["fallbacks"] == fallbacks or program.writes_in_a_checkpoint()
assert tcompile.stats()["launches"]["c"]
"""


def sanitized(programs, cache, bytes_short=0):
    asked = ["gcc", "-print-file-name=libasan.so"]
    library = shutil.which("gcc") and subprocess.check_output(asked, text=True).strip()
    if not library or not os.path.isabs(library):
        pytest.skip("GCC's sanitizers are not installed")
    env = os.environ | {
        "CC": "gcc -fsanitize=address,undefined -fno-sanitize-recover=all",
        "LD_PRELOAD": library,
        "ASAN_OPTIONS": "detect_leaks=0",
        "TCOMPILE_CACHE_DIR": str(cache),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    return run_python(SCRIPT, pickle.dumps(programs).hex(), str(bytes_short), env=env, check=False)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("sanitized")


@pytest.mark.parametrize("block", sampled(range(60), every=60))
def test_random_programs(block, cache):
    done = sanitized([generate(seed) for seed in range(4 * block, 4 * block + 4)], cache)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr


@pytest.mark.takes_turns(1)
def test_scratch_memory_holds_all_the_rows_that_go_side_by_side(cache):
    inputs = {
        "a0": Input((33, 1), "float32", grad="computed"),
        "a1": Input((8, 1), "float32", layout="stepped"),
        "a2": Input((8, 32), "float32", layout="stepped"),
    }
    lines = "v0 = a0 @ a1.mT / 8", "v1 = v0.softmax(-1) @ a2"
    done = sanitized([Program(inputs, lines, ("v1", "v0"), miniature=True)], cache)
    assert done.returncode == 0, done.stderr


@pytest.mark.long
@pytest.mark.parametrize("block", range(4))
def test_random_convolutions(block, cache):
    programs = []
    for seed in range(40 * block, 40 * block + 40):
        name, shapes, _, options = random_case(seed)
        inputs = {f"a{n}": Input(shape, "float32", grad="leaf") for n, shape in enumerate(shapes)}
        line = f"v0 = xp.{name}(a0, a1, **{options})"
        programs.append(Program(inputs, (line,), ("v0",), miniature=seed % 2 == 0))
    done = sanitized(programs, cache)
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr


def test_a_buffer_that_is_too_short_is_noticed(cache):
    assert "heap-buffer-overflow" in sanitized([generate(0)], cache, bytes_short=1).stderr
