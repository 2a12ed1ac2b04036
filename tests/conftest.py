import gc
import os
import sys
import tempfile
from collections import defaultdict

import pytest

# Tests run side by side, and a BLAS that spins in each of them slows them all.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("TCOMPILE_VERIFY", "1")

pytest_plugins = ["gpus"]
TURNS = 3  # of the tests marked `takes_turns(0)`, `(1)` and `(2)`, `make test` runs one group


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the wide sweeps whole")
    parser.addoption("--emulate", choices=["avx512", "neon"], help="run C kernels in an emulator")


def pytest_configure(config):
    """The kernel cache starts empty, unless one is named. Workers inherit it."""
    if "TCOMPILE_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="tcompile-tests-")
        os.environ["TCOMPILE_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
    if machine := config.getoption("--emulate"):
        import emulated_cpu

        emulated_cpu.install(machine)


def pytest_collection_modifyitems(config, items):
    from support import start_of_sample

    if config.getoption("--long"):
        return
    cases_of = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("long"):
            cases_of[item.function].append(item)
    chosen = set()
    for cases in cases_of.values():
        turns = cases[0].get_closest_marker("takes_turns")
        if turns and turns.args[0] != start_of_sample(TURNS, "whole tests"):
            continue
        marker = cases[0].get_closest_marker("one_in")
        every = min(marker.args[0], len(cases)) if marker else 1
        chosen.update(cases[start_of_sample(every, len(cases)) :: every])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(autouse=True, scope="module")
def older_objects_are_not_collected():
    """Each full collection would take a second to walk PyTorch, the tests and what they have cached."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def process_wide_modes():
    from tcompile.core.state import modes, state

    return {
        "modes": modes(),
        "capture": (state.tape, state.tracer, state.transforms, state.saved_hooks),
        "anomaly": state.shared.anomaly,
        "trace function": sys.gettrace(),
        "profile function": sys.getprofile(),
        "collector": gc.isenabled(),
    }


@pytest.fixture(autouse=True)
def no_mode_is_left_behind():
    """Such a test fails itself, and not those that happen to run after it."""
    before = process_wide_modes()
    yield
    assert process_wide_modes() == before
