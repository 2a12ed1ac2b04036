"""`python -m benchmarks`, at a size that shows only that it works. PyTorch stays on the CPU."""

import json

import pytest
import torch
from support import assert_same

import tcompile
from benchmarks import __main__ as suite
from benchmarks import attention_peers
from benchmarks.entrants import Contest, Setting
from benchmarks.meters import CpuMeter, GpuMeter
from benchmarks.workloads import WORKLOADS


def report_of(setting, meter, folder, *arguments):
    files = f"--json={folder}/results.json", f"--chart={folder}/chart.svg"
    names, options = suite.parse([*arguments, *files])
    passed = suite.run(names, setting, meter, options)
    return passed, json.loads((folder / "results.json").read_text())["workloads"]


def test_on_a_gpu(cuda, tmp_path, monkeypatch):
    entrant = Contest.entrant  # Inductor has no GPU here
    monkeypatch.setattr(
        Contest, "entrant", lambda c, who: entrant(c, who if who in suite.OURS else "eager")
    )
    setting = Setting("cuda", "tiny", "bfloat16", torch_device="cpu")
    passed, rows = report_of(
        setting, GpuMeter(2), tmp_path, "--only=swiglu", "--peers=eager,inductor_graphs"
    )
    row, ours = rows["swiglu"], rows["swiglu"]["entrants"]["tcompile"]
    assert passed and set(row["entrants"]) == {"tcompile", "graphs", "eager", "inductor_graphs"}
    assert row["launches"] == 2 and row["share_of_bandwidth"] > 0
    assert ours["peak_bytes"] == 3 * 512 and 0 < ours["error"] < 3e-2
    assert ours["ms"] == pytest.approx(ours["forward_ms"] + ours["backward_ms"])
    assert "swiglu" in (tmp_path / "chart.svg").read_text()


def test_wrong_values_fail_a_workload_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(tcompile.nn.functional, "silu", tcompile.relu)
    arguments = "--only=swiglu,rmsnorm", "--peers=eager"
    passed, rows = report_of(Setting("cpu", "tiny"), CpuMeter(1), tmp_path, *arguments)
    assert not passed and "values are off" in rows["swiglu"]["failed"]
    assert rows["rmsnorm"]["ratios"]["eager"] > 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_workload_that_draws_is_checked_too(factor, tmp_path, monkeypatch):
    compile = tcompile.compile
    monkeypatch.setattr(
        tcompile, "compile", lambda f, **options: compile(lambda *x: f(*x) * factor, **options)
    )
    arguments = "--only=dropout_residual", "--peers=eager"
    passed, rows = report_of(Setting("cpu", "tiny"), CpuMeter(1), tmp_path, *arguments)
    assert passed == (factor == 1) != ("values are off" in str(rows))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", attention_peers.FLEX)
def test_attentions_peers_compute_the_workload(name):
    fn, args = WORKLOADS[name].make(torch, "tiny")
    args = [x.detach() for x in args]
    peers = [attention_peers.with_flex(name, args)]
    if name in attention_peers.CUDNN:
        peers.append(attention_peers.with_cudnn(name, args, torch.nn.attention.SDPBackend.MATH))
    for peer in peers:
        assert_same(peer(*args), fn(*args))
