"""`max-autotune` times a matmul's other tiles, and generated matmuls against the library's."""

import pytest
from support import assert_same, normal

import tcompile as tc
from tcompile.runtime.cuda import device as cuda_device
from tcompile.runtime.cuda import kernel, tuning


@pytest.fixture
def race(library, monkeypatch, tmp_path):
    """Sets the clock: it takes the time of a kernel with so many programs, or of the library."""
    gpu, grids, launch = cuda_device.open_gpu(0), [], kernel.LoadedKernel.launch

    def noting(self, stream, programs, *rest):
        grids.append(programs)
        launch(self, stream, programs, *rest)

    def set_clock(seconds_of):
        def milliseconds(run):
            before = len(grids)
            run()
            return seconds_of(grids[-1] if len(grids) > before else None)

        monkeypatch.setattr(gpu, "milliseconds", milliseconds)
        return grids

    monkeypatch.setattr(kernel.LoadedKernel, "launch", noting)
    monkeypatch.setattr(tuning, "RUNS", 1)
    monkeypatch.setattr(tuning.disk, "folder", lambda name, real=tuning.disk.folder: (
        tmp_path if name == "tuning" else real(name)
    ))  # fmt: skip
    monkeypatch.setattr("tcompile.runtime.cuda.table.variations", lambda launch: [launch])
    return set_clock


def grids_of(library, monkeypatch):
    seen, work = [], library._work
    monkeypatch.setattr(library, "_work", lambda *a: seen.append(a[1]) or work(*a))
    return seen


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_tile_with_another_grid_can_win(library, no_libraries, race, monkeypatch, dynamic):
    def function(a, b):
        return (a @ b).relu(), a.sum(1)

    tried = race(lambda programs: abs(programs - 2) + 1)
    a, b = normal(tc, 60, 24).half(), normal(tc, 24, 50).half()
    compiled = tc.compile(function, mode="max-autotune", dynamic=dynamic)
    for _ in range(3):
        assert_same(compiled(a.cuda(), b.cuda()), function(a, b), 1e-2)
    assert library.calls["cuGraphLaunch"] == 2
    if not dynamic:
        assert tried[0] == 4 and {1, 2} < set(tried)
        seen, count = grids_of(library, monkeypatch), len(tried)
        tc.compile(function, mode="max-autotune-no-cudagraphs")(a.cuda(), b.cuda())
        assert 2 in seen and 4 not in seen and len(tried) == count


@pytest.mark.parametrize("winner", ["library", "generated"])
def test_the_library_is_timed_against_generated_kernels(library, race, winner):
    def function(x, weight, bias):
        hidden = tc.nn.functional.linear(x[:, 8:], weight, bias)
        return hidden, tc.addmm(x[:, 8:] @ weight.T * 1, hidden, weight @ weight.T)

    tried = race(lambda programs: 1 + ((programs is None) != (winner == "library")))
    args = normal(tc, 32, 24), normal(tc, 32, 16), normal(tc, 32)
    compiled, there = tc.compile(function, mode="max-autotune"), [x.cuda() for x in args]
    for _ in range(3):
        assert_same(compiled(*there), function(*args), 1e-4)
    assert tried and library.calls["cuGraphLaunch"] == 2
    assert bool(library.calls["cuGraphAddChildGraphNode"]) == (winner == "library")
