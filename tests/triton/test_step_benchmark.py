"""`benchmarks.steps` and `benchmarks.calibrate`, at sizes that show only that they work."""

import json
from dataclasses import asdict

import numpy as np
import pytest

import tcompile
from benchmarks import calibrate, gpu_check, steps
from benchmarks.models import MODELS
from tcompile.ir import dtypes
from tcompile.machine.chips import CHIPS, DATA
from tcompile.machine.costs import Costs


@pytest.mark.takes_turns(2)
@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(x, marks=pytest.mark.long) for x in MODELS if x != "llama")]
)
def test_a_model_trains_on_a_gpu_with_pytorchs_losses(name, library, monkeypatch):
    monkeypatch.setattr(steps, "CHECKED_STEPS", 2)
    ours = steps.Trainer(name, "tcompile", "tiny", "cuda")
    theirs = steps.Trainer(name, "eager", "tiny", "cpu")
    found = ours.start()
    assert found["losses"] == pytest.approx(theirs.start()["losses"], rel=5e-3)
    assert found["peak_bytes"] > 0 and not found["missing"]


def test_the_models_have_their_published_sizes():
    def parameters(name):
        build, sizes = MODELS[name]
        with tcompile.device("meta"):
            model, _ = build(tcompile, np.random.default_rng(0), 1, *sizes["gpu"][1:])
        return sum(x.numel() for x in model.parameters())

    assert parameters("gpt2") == 124_439_808 and parameters("resnet50") == 25_557_032


@pytest.mark.long
def test_sides_take_turns_in_their_own_processes(tmp_path, capsys):
    arguments = "--only=gpt2", "--peer=eager", "--device=cpu", "--size=tiny"
    assert steps.run(steps.parse([*arguments, f"--json={tmp_path}/steps.json"]))
    row = json.loads((tmp_path / "steps.json").read_text())["workloads"]["gpt2"]
    ours, theirs = row["sides"].values()
    assert row["ratio"] == theirs["ms"] / ours["ms"]
    assert theirs["kernels"][0]["name"] in capsys.readouterr().out


def test_other_losses_or_a_missing_side_give_no_ratio():
    good = {"ms": 2.0, "losses": [5.0, 4.0]}
    assert steps.judged({"a": good, "b": good | {"ms": 3.0}})["ratio"] == 1.5
    for bad in {"ms": 1.0, "losses": [5.0, float("nan")]}, {"ms": 1.0, "losses": [5.0, 5.0]}:
        assert "the losses are" in steps.judged({"a": bad, "b": good})["failed"]
    assert steps.judged({"a": good, "b": {"failed": "no room"}})["failed"] == "b: no room"


def test_idle_time_is_what_no_kernel_covers():
    busy = steps.covered([(5, 6), (0, 2), (1, 3), (1, 2)])
    side = {"ms": 5.0, "losses": [1.0], "busy_ms": busy}
    row = steps.judged({"tcompile": side, "inductor": side | {"ms": 8.0}})
    assert gpu_check.idle_shares(row) == "20.0% with tcompile, 50.0% with inductor"


def test_fitted_costs_predict_the_rates_that_were_measured():
    names = "memory", "cache", "instructions", "launches", "library", "generated", "unaligned"
    rates = {name: 10.0 + n for n, name in enumerate([*names, "float32", "float64"])}
    costs = calibrate.fitted(CHIPS["sm_90"].costs, rates)
    assert costs.traffic(rates["memory"]) == costs.instructions(rates["instructions"]) == 1
    for name, dtype, in_library in [
        ("library", dtypes.bfloat16, True),
        ("generated", dtypes.bfloat16, False),
        ("float32", dtypes.float32, True),
        ("float64", dtypes.float64, True),
    ]:
        predicted = costs.matmul_rate(dtype, tf32=False, in_library=in_library)
        assert predicted == pytest.approx(rates[name])


def test_calibration_replaces_one_chips_figures(library, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrate, "CHAIN", 2)
    monkeypatch.setattr(tcompile.config, "libraries", True)
    assert calibrate.calibrate(tmp_path / "chips.json", calibrate.Sizes(64, 16, 16, 1)) is None
    before, after = (json.loads(path.read_text()) for path in (DATA, tmp_path / "chips.json"))
    (changed,) = [after[target] for target in before if before[target] != after[target]]
    assert tcompile.cuda.get_device_name() in changed["source"]
    assert all(value > 0 for value in asdict(Costs(**changed["costs"])).values())
