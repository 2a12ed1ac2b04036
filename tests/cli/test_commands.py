import json
import re

import pytest
from command import GPT, refused, tcompile

from tcompile import compile, device, ones
from tcompile.cli.bench import bench
from tcompile.cli.loading import Subject
from tcompile.cli.specs import parse_inputs
from tcompile.cli.trace import Trace
from tcompile.nn.functional import conv2d
from tcompile.runtime.events import listening

COMMANDS = ("inspect", "trace", "export", "bench", "doctor", "cache", "demo")
SCRIPT = """\
import sys
import tcompile as torch
from neighbour import SCALE

@torch.compile
def f(x):
    return (x * SCALE).sum()

@torch.compile
def g(x):
    y = x + 1
    print("inside", y.sum().item())
    return y * 2

if __name__ == "__main__":
    for n in (4, 4, 6, 7):
        f(torch.ones(n, requires_grad=True)).backward()
        g(torch.ones(2))
    print(sys.argv[1:])
    sys.exit(3)
"""
STEP = """\
import tcompile as torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters())
def step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("a step")
    return loss
"""
TORCH_SCRIPT = """\
import torch
from tcompile.torch_backend import backend

@torch.compile(backend=backend)
def f(x):
    y = x.sin()
    print("a break")
    return y

f(torch.ones(3)), f(torch.ones(5))
"""


def test_the_demo_learns_and_shows_its_figures():
    done = tcompile("demo", "--steps", "20")
    first, last = map(float, re.findall(r"^step +\d+ +loss (\S+)", done.stdout, re.M))
    assert last < first - 1
    for shown in ("eager", "compiled", "kernels launched", "@triton.jit"):
        assert shown in done.stdout


@pytest.mark.parametrize(
    "arguments", [(), ("nonsense",), ("demo", "--steps", "0"), ("trace", "nowhere.py")]
)
def test_bad_usage_is_one_line(arguments):
    assert "Traceback" not in refused(*arguments)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_has_an_example(command):
    assert f"example:\n  tcompile {command}" in tcompile(command, "--help").stdout


def test_trace_runs_the_script_unchanged_and_gives_causes(tmp_path):
    (tmp_path / "neighbour.py").write_text("SCALE = 3\n")
    script, file = tmp_path / "train.py", tmp_path / "trace.json"
    for shift in range(2):  # the second run finds its plans on disk, and has other lines
        script.write_text("\n" * shift + SCRIPT)
        shown = tcompile("trace", "--json", file, script, "--json", "-h", status=3).stdout
        assert shown.startswith("inside 4.0\n" * 4 + "['--json', '-h']\n")
        content = json.loads(file.read_text())
        events = [(c["kind"], c["cause"]) for c in content["compiles"] if c["function"] == "f"]
        assert [kind for kind, _ in events] == ["compile", "backward", "recompile", "backward"]
        assert "was 4, and is 6" in events[2][1] in shown
        assert all(entry["seconds"] > 0 for entry in content["compiles"])
        (found,) = content["breaks"]
        assert (found["function"], found["line"], found["count"]) == ("g", 12 + shift, 4)
        assert {f["name"]: bool(f["replayed"]) for f in content["functions"]} == {
            "f": False,
            "g": True,
        }
        for half in ("forward", "backward"):
            assert content["graphs"][0][half][0]["lines"] == [
                {"file": str(script), "line": 7 + shift}
            ]


def test_trace_reports_even_if_the_script_fails(tmp_path):
    script = tmp_path / "fails.py"
    script.write_text("import tcompile as tc\ntc.compile(tc.exp)(tc.ones(2))\n1 / 0\n")
    done = tcompile("trace", script, status=1)
    assert "1 graph compiled" in done.stdout
    assert done.stderr.count('File "') == 1 and "ZeroDivisionError" in done.stderr


def test_bench_times_each_kernel_and_writes_a_chrome_trace(tmp_path):
    file = tmp_path / "step.json"
    inputs = "-i", "f32[64,256]:grad", "f32[64,256]", "f32[256]:grad"
    options = "--seconds", "0", "--chrome-trace", file
    content = json.loads(
        tcompile("bench", f"{GPT}:add_rms_norm", *inputs, *options, "--json").stdout
    )
    assert content["largest_difference"] < 1e-5 and content["runs"] == {"eager": 3, "compiled": 3}
    assert {kernel["id"][0] for kernel in content["kernels"]} == {"f", "b"}
    assert all(kernel["seconds"] > 0 and kernel["lines"] for kernel in content["kernels"])
    assert content["kernels"][0]["eager_seconds"] > 0
    step, *spans, _ = json.loads(file.read_text())["traceEvents"]
    assert [span["name"] for span in spans] == [kernel["name"] for kernel in content["kernels"]]
    assert all(0 <= span["ts"] <= step["dur"] - span["dur"] for span in spans)


@pytest.mark.long
def test_bench_takes_a_whole_model():
    ids = "i64[2,64]:below=500"
    done = tcompile("bench", f"{GPT}:GPT(1, 32, 2, 500)", "-i", ids, ids, "--seconds", "0")
    assert "x as fast" in done.stdout and "cross_entropy" in done.stdout


def test_bench_takes_a_whole_training_step(tmp_path):
    (tmp_path / "step.py").write_text(STEP)
    arguments = "bench", "step.py:step", "-i", "f32[4,8]", "--seconds", "0", "--json"
    content = json.loads(tcompile(*arguments, cwd=tmp_path).stdout)
    assert content["largest_difference"] is None
    assert any(at["line"] == 7 for kernel in content["kernels"] for at in kernel["lines"])


def test_bench_does_not_take_rounding_noise_for_a_difference():
    def centred(x, bias):
        return (x + bias).log_softmax(0)

    inputs = parse_inputs(["f32[50,8]:grad", "f32[8]:grad"])
    content, _ = bench(Subject(centred, "f", None), inputs, device("cpu"), 0, {"mode": None})
    assert 0 < content["largest_difference"] < 1e-3


def test_bench_times_a_convolution_in_numpy_too():
    inputs = parse_inputs(["f32[2,8,6,6]:grad", "f32[8,8,3,3]:grad"])
    subject = Subject(lambda x, w: conv2d(x, w), "f", None)
    content, _ = bench(subject, inputs, device("cpu"), 0, {"mode": None})
    convolutions = [kernel for kernel in content["kernels"] if "convolution" in kernel["name"]]
    assert len(convolutions) == 3 and all(kernel["eager_seconds"] > 0 for kernel in convolutions)
    assert content["largest_difference"] < 1e-5


def test_trace_counts_the_launches_on_a_gpu(cuda):
    x, trace = ones(4, 8, device="cuda", requires_grad=True), Trace("train.py")
    with listening(trace):
        compile(lambda x: x.tanh().sum())(x).backward()
    content = trace.content(None, with_kernels=False)
    assert content["target"] == "sm_90"
    assert [each["launches"] for each in content["compiles"]] == [1, 1]


def test_bench_on_a_gpu(cuda):
    subject, inputs = Subject(lambda x: x.tanh().sum(1), "f", None), parse_inputs(["f32[4,8]:grad"])
    content, _ = bench(subject, inputs, device("cuda:0"), 0, {"mode": "reduce-overhead"})
    assert [kernel["ops"][-1] for kernel in content["kernels"]] == ["sum", "tanh backward"]
    assert content["largest_difference"] < 1e-5


@pytest.mark.long
def test_trace_gives_dynamos_causes_too(tmp_path):
    (tmp_path / "train.py").write_text(TORCH_SCRIPT)
    tcompile("trace", "--json", "out.json", "train.py", cwd=tmp_path)
    content = json.loads((tmp_path / "out.json").read_text())
    first, again = (entry for entry in content["compiles"] if entry["function"] == "f")
    assert (first["kind"], first["line"], again["kind"]) == ("compile", 6, "recompile")
    assert "expected 3, actual 5" in again["cause"]
    assert [(found["line"], "print" in found["reason"]) for found in content["breaks"]] == [
        (7, True)
    ]


def test_doctor_says_what_works_and_how_to_mend_the_rest():
    findings = {f["part"]: f for f in json.loads(tcompile("doctor", "--json").stdout)}
    assert findings["C compiler"]["status"] == findings["cache"]["status"] == "ok"
    assert all(f["remedy"] for f in findings.values() if f["status"] != "ok")
    broken = {"CC": "/no/such/cc", "TRITON_INTERPRET": "1"}
    shown = tcompile("doctor", env=broken, status=1).stdout
    assert re.search(r"C compiler +broken .*/no/such/cc", shown) and "install GCC" in shown


def test_cache_info_and_clear(tmp_path):
    env, own = {"TCOMPILE_CACHE_DIR": str(tmp_path)}, tmp_path / "own.txt"
    own.write_text("not the cache's")
    tcompile("inspect", "tcompile:exp", "-i", "f32[4]:grad", "--target", "cpu", env=env)
    shown = tcompile("cache", "info", env=env).stdout
    assert str(tmp_path) in shown and "\n0 entries" not in shown
    tcompile("cache", "clear", env=env)
    assert "\n0 entries" in tcompile("cache", "info", env=env).stdout and own.exists()
