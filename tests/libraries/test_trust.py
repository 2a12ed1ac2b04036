"""A library that is missing, refuses, fails or is wrong never changes a result."""

import warnings
from contextlib import nullcontext

import gpus
import numpy as np
import pytest
from library_steps import check_against_float64
from simulated_gpu.library import Library
from support import normal

import tcompile as tc
from tcompile.cli import doctor
from tcompile.ir.extern import Strided
from tcompile.ir.routines import AttentionBackward, AttentionForward
from tcompile.machine.chips import CHIPS
from tcompile.machine.settings import Settings
from tcompile.runtime.cuda import cublas, cudnn, verdicts
from tcompile.runtime.cuda.provider import LibraryMissing, Problem, Refused

pytestmark = pytest.mark.usefixtures("own_verdicts")


def multiply(rows=24):
    check_against_float64(lambda xp: xp.matmul, [(rows, 16), (16, 8)], "float32", tc.compile)


def attend():
    def make(xp):
        return xp.nn.functional.scaled_dot_product_attention

    check_against_float64(make, [(1, 2, 32, 16)] * 3, "float16", tc.compile, tolerance=1e-2)


def samples(library):
    return [call for call in library.cublas.calls if 48 in call["layouts"][0][1:3]]


def test_a_kind_of_call_is_checked_once_for_all_processes():
    with gpus.simulating(Library(), {}) as library, warnings.catch_warnings(action="error"):
        multiply()
        multiply(rows=40)
        assert len(samples(library)) == 3  # the forward's layout, and each gradient's
    with gpus.simulating(Library(), {}) as library:
        multiply()
        assert len(library.cublas.calls) == 3 and not samples(library)


def test_a_wrong_library_gets_one_warning_and_no_work():
    with gpus.simulating(Library(), {}) as library:
        library.cublas.spoil = lambda product: product[:, ::-1]
        with pytest.warns(UserWarning, match="cuBLAS .* differs from NumPy") as caught:
            multiply()
            multiply(rows=40)
        assert len(caught) == 1 and library.cublas.calls == samples(library)
    with gpus.simulating(Library(), {}) as library:
        with pytest.warns(UserWarning, match="differs from NumPy"):
            multiply()
        assert not library.cublas.calls
        with pytest.raises(RuntimeError, match=r"is not used for .*matmul\(f32\[16, 48\]"):
            doctor._library("cublas", cublas.load, doctor._multiply)


def test_a_wrong_backward_leaves_the_forward_in_the_library(library):
    def spoil(value):
        return -value if library.cudnn.calls[-1].name == "sdpa_backward" else value

    library.cudnn.spoil = spoil
    with pytest.warns(UserWarning, match="cuDNN .* attention_backward"):
        attend()
    assert [graph.name for graph in library.cudnn.calls if graph.inputs[0].dim[0] == 1] == ["sdpa"]


def test_a_refused_shape_is_generated(library, monkeypatch, capsys):
    monkeypatch.setenv("TCOMPILE_LOGS", "kernels")
    library.cublas.refuses = lambda call: call["layouts"][3].columns == 24
    with warnings.catch_warnings(action="error"):
        multiply()
    assert len(library.cublas.calls) - len(samples(library)) == 1
    assert "refuses matmul(f32[24, 16], f32[16, 8])" in capsys.readouterr().err


def test_a_call_that_fails_later_is_generated(library):
    multiply()
    library.cublas.fails = True
    with pytest.warns(UserWarning, match="status 13"):
        multiply()


def test_a_version_with_known_faults_gets_no_attention(library):
    library.cudnn.version = 91300
    with pytest.warns(UserWarning, match="needs cuDNN 9.15.1"):
        attend()
    assert not library.cudnn.built


def test_missing_libraries(library, monkeypatch):
    def missing():
        raise LibraryMissing("not here")

    for module in (cublas, cudnn):
        monkeypatch.setattr(module, "load", missing)
    with warnings.catch_warnings(action="error"):
        multiply()
        attend()
    assert not library.cublas.calls and not tc.backends.cudnn.is_available()
    with pytest.raises(doctor._Absent, match="not here"):
        doctor._library("cublas", cublas.load, normal)


def test_a_library_is_loaded_only_for_a_graph_that_could_call_it(library, monkeypatch):
    loaded = []
    monkeypatch.setattr(cublas, "load", lambda: loaded.append("cublas") or library.cublas)
    monkeypatch.setattr(cudnn, "load", lambda: loaded.append("cudnn") or library.cudnn)
    x = tc.ones(4, 8, device="cuda", requires_grad=True)
    tc.compile(lambda x: x.softmax(1).sum())(x * 2).backward()
    assert not loaded
    multiply()
    assert loaded == ["cublas"] and library.cublas.calls
    attend()
    assert loaded == ["cublas", "cudnn"] and library.cudnn.built


def test_the_small_input_of_a_backward_cannot_overflow():
    """Its weights are a softmax's, so a kernel may hold their gradient in float16."""
    wide, rows = (
        Strided.dense((1, 2, 64, n), range(4), t) for n, t in ((256, tc.half), (1, tc.float))
    )
    problem = Problem(
        AttentionBackward(1.0, False), (*[wide] * 5, rows), (wide,) * 3, Settings(), 16
    )
    sample = verdicts.sample_of(problem)
    q, k, v, output, _, log_sum_exp = (x.astype(float) for x in verdicts._values_for(sample))
    weights = np.exp(q @ k.mT * sample.routine.scale - log_sum_exp)
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-4)
    np.testing.assert_allclose(weights @ v, output, atol=1e-2)


@pytest.mark.parametrize(
    ("chip", "version", "is_refused"),
    [("sm_100", 92400, True), ("sm_100", 92900, False), ("sm_90", 92400, False)],
)
def test_values_wider_than_keys_meet_a_known_fault(chip, version, is_refused):
    q, v = (Strided.dense((1, 2, 64, n), range(4), tc.half) for n in (128, 256))
    problem = Problem(AttentionForward(1.0, True), (q, q, v), (v,), Settings(), 16)
    with pytest.raises(Refused, match="in place of values") if is_refused else nullcontext():
        cudnn.check_known_faults(problem, version, CHIPS[chip])


def test_the_small_input_has_gaps_where_the_result_has():
    packed = Strided((2, 4, 64, 32), (64 * 384, 32, 384, 1), tc.half)
    rows = Strided.dense((2, 4, 64, 1), range(4), tc.float)
    problem = Problem(AttentionForward(1.0, False), (packed,) * 3, (packed, rows), Settings(), 16)
    output, log_sum_exp = verdicts.sample_of(problem).results
    assert output == ((2, 2, 40, 32), (40 * 128, 32, 128, 1), tc.half)
    assert log_sum_exp.meta.is_contiguous()
