import ast
import codecs
import importlib.util
import json
import os
import pty
import random
import subprocess
import sys

import pytest
from command import GPT, environment, refused, tcompile
from support import run_python, sampled

import tcompile as tc
from tcompile.cli.errors import UsageError
from tcompile.cli.specs import TensorSpec, parse_inputs

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
MODEL = """\
import tcompile as torch

def f(x, w, scale=2):
    h = x @ w
    p = (h * scale).softmax(-1)
    return p.log() * x.shape[0]

def branch(x):
    return x if x.sum() > 0 else -x

def wrong(x):
    return helper(x)

def helper(x):
    return x @ x

three = 3
"""
INPUTS = "-i", "f32[64,32]:grad", "f32[32,16]:grad"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "[bold]model.py").write_text(MODEL)
    return str(tmp_path / "[bold]model.py")


@needs_triton
def test_json_is_the_report_of_explain(model, monkeypatch):
    monkeypatch.setattr(tc.config, "libraries", True)  # as in the command's own process
    content = json.loads(tcompile("inspect", f"{model}:f", *INPUTS, "--json").stdout)
    namespace = {}
    exec(compile(MODEL, model, "exec"), namespace)
    x, w = (tc.zeros(shape, requires_grad=True) for shape in ((64, 32), (32, 16)))
    assert content["graphs"] == tc.explain(namespace["f"], x, w).to_dict()["graphs"]
    (graph,) = content["graphs"]
    for half in ("forward", "backward"):
        lines = {(at["file"], at["line"]) for kernel in graph[half] for at in kernel["lines"]}
        assert lines == {(model, 4), (model, 5), (model, 6)}
    assert sum(k["flops"] for k in graph["backward"]) >= 2 * 2 * 64 * 32 * 16
    assert {entry["name"] for entry in graph["saved"] if entry["is_input"]} == {"x", "w"}


def test_the_summary_fits_a_narrow_terminal_and_names_stay_text(model):
    arguments = "inspect", f"{model}:f", *INPUTS, "--target", "cpu"
    shown = tcompile(*arguments, env={"COLUMNS": "60"}).stdout
    assert max(map(len, shown.splitlines())) <= 60 and "\x1b" not in shown
    for part in ("softmax", "[bold]model.py:5", "estimate", "Saved for backward", "Recomputed"):
        assert part in shown


@pytest.mark.parametrize("no_color", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_terminal_gets_colour_unless_it_is_refused(model, no_color):
    ours, theirs = pty.openpty()
    env = environment({"TERM": "xterm", **({"NO_COLOR": "1"} if no_color else {})})
    command = [sys.executable, "-m", "tcompile", "inspect", f"{model}:branch", "-i", "f32[3]"]
    subprocess.run([*command, "--target", "cpu"], stdout=theirs, env=env, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "Break at" in shown and ("\x1b[36m" in shown) != no_color


STAGES = [
    ("partition", "# saved"),
    ("graph", "def graph("),
    ("joint", "softmax backward"),
    ("c", "KERNEL("),
    ("sass", "EXIT"),
    ("triton", "@triton.jit"),
    ("ptx", ".target sm_90"),
    ("guards", "args[0] is f32[64, 32]"),
]


@needs_triton
@pytest.mark.parametrize("case", sampled(STAGES, 4, ids=lambda case: case[0]))
def test_each_stage(model, case):
    stage, expected = case
    shown = tcompile("inspect", f"{model}:f", *INPUTS, "--show", stage).stdout
    assert expected in shown
    if stage == "triton":
        ast.parse(shown)


def test_a_filter_symbolic_sizes_and_a_number(model):
    inputs = "-i", "F32[rows=64,", "32]:grad", "-i", "float32[32x16]", "-1e-3"
    done = tcompile("inspect", f"{model}:f", *inputs, "--backend", "c", "-k", "softmax", "--json")
    (graph,) = json.loads(done.stdout)["graphs"]
    assert graph["symbols"] == {"s0": 64} and graph["nodes"][0]["type"] == "f32[s0, 32]"
    assert graph["forward"] and all("softmax" in kernel["ops"] for kernel in graph["forward"])


def test_a_huge_model_and_huge_inputs_cost_no_memory(tmp_path):
    (tmp_path / "big.py").write_text(
        "import torch.nn as nn\nnet = nn.Sequential(nn.Linear(10**6, 10**6), nn.GELU())\n"
    )
    shown = run_python(f"""
        import resource
        from tcompile.cli.main import main
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        main(["inspect", "{tmp_path}/big.py:net", "-i", "f32[1000000,1000000]", "--target", "cpu"])
    """).stdout
    assert "4 TB" in shown and "gelu" in shown


@pytest.mark.parametrize(
    "content",
    sampled(
        [
            codecs.BOM_UTF8 + MODEL.replace("\n", "\r\n").encode(),
            ("# coding: latin-1\n# é\n" + MODEL).encode("latin-1"),
        ],
        2,
        ids=lambda content: repr(content[:8]),
    ),
)
def test_a_file_as_an_editor_saves_it(tmp_path, content):
    (tmp_path / "saved.py").write_bytes(content)
    arguments = "inspect", "saved:f", *INPUTS, "--target", "cpu", "--html", "out.html"
    assert "softmax" in tcompile(*arguments, cwd=tmp_path).stdout
    assert '"    h = x @ w"' in (tmp_path / "out.html").read_text("utf-8")


FOR_A_GPU = """\
import torch

net = torch.nn.Linear({width}, {width}, bias=False).cuda()

def f(x):
    assert x.is_cuda
    with torch.autocast("cuda", dtype=torch.bfloat16):
        y = net(x.to("cuda:1"))
        with torch.autocast(x.device.type, enabled=False):
            z = net(x)
        types = y.dtype, y.softmax(-1).dtype, z.dtype
    assert types == (torch.bfloat16, torch.float32, torch.float32), types
    return y * torch.arange({width}, device="cuda")
"""


@pytest.mark.parametrize("width", [16, 10**5])
def test_code_for_a_gpu_needs_none(tmp_path, width):
    (tmp_path / "gpu.py").write_text(FOR_A_GPU.format(width=width))
    arguments = "inspect", "gpu.py:f", "-i", f"f32[4,{width}]", "--show", "graph"
    assert f"bf16[4, {width}]" in tcompile(*arguments, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    "function",
    sampled(
        [
            "outer.py:f",
            "kit/net.py:f",
            "kit.net:lambda x: f(x, late=True)",
            "torch.nn.functional:tanh",
        ],
        2,
        ids=str,
    ),
)
def test_torch_is_read_as_tcompile_wherever_it_is_imported(tmp_path, function):
    (tmp_path / "kit").mkdir()
    files = {
        "outer.py": "from kit.net import f",
        "kit/__init__.py": "import torch",
        "kit/net.py": "from .parts import tanh\ndef f(x, *, late=False): return tanh(x)",
        "kit/parts.py": "def tanh(x):\n    import torch\n    return torch.tanh(x)",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    done = tcompile("inspect", function, "-i", "f32[4]", "--target", "cpu", cwd=tmp_path)
    assert "pointwise_tanh" in done.stdout and done.stderr.count("is read as") == 1


def test_a_file_that_needs_pytorch_itself_is_sent_to_trace(tmp_path):
    (tmp_path / "deep.py").write_text("import torch.fx")
    assert "add --torch" in tcompile("inspect", "deep.py:f", cwd=tmp_path, status=1).stderr
    (tmp_path / "large.py").write_text("import accelerate")
    (tmp_path / "accelerate.py").touch()
    assert "add --torch" in refused("inspect", "large.py:f", cwd=tmp_path)


def test_an_error_in_the_users_code_shows_their_traceback(model):
    said = tcompile("inspect", f"{model}:wrong", "-i", "f32[2,3]", status=1).stderr
    assert "line 12, in wrong" in said and "return x @ x" in said and "RuntimeError" in said
    assert said.count('File "') == 2


BAD = [
    (("{}:g",), "has no g; it has f, branch"),
    (("{}:f", "-i", "f33[2]", "f32[2]"), "unknown dtype 'f33'"),
    (("nowhere.py:f",), "cannot read nowhere.py"),
    (("{}:f", "-i", "f32[2]"), "missing a required argument: 'w'"),
    (("{}:f", *INPUTS, "--target", "h100"), "h100"),
    (("{}:f", *INPUTS, "[f32[2]]"), "name a lambda"),
    (("{}",), "write FILE.py:NAME"),
    (("no.such:f",), "no module"),
    (("{}:three",), "cannot be called"),
    (("{}:f(",), "neither a name nor a call"),
    (("{}:f", *INPUTS, "--target", "cpu", "-k", "conv"), "no kernel matches 'conv'"),
    (("{}:f", *INPUTS, "--target", "cpu", "--show", "ptx"), "no stage ptx"),
    (("{}:f", *INPUTS, "--html", "no/folder/x.html"), "no folder"),
    (("{}:f", *INPUTS, "--mode", "fast"), "'fast'"),
    (("{}:f", *INPUTS, "--memory-budget", "lots"), "'lots'"),
    ((f"{GPT}:Block(1, 2, 3)", "-i", "f32[2]"), "positional arguments"),
]


@pytest.mark.parametrize("case", sampled(BAD, 6, ids=lambda case: case[1]))
def test_bad_usage_is_one_line_with_its_cause(model, case):
    arguments, cause = case
    assert cause in refused("inspect", *(word.format(model) for word in arguments))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("F32[8, 1024]", TensorSpec(tc.float32, (8, 1024))),
        ("float32[8x1024]", TensorSpec(tc.float32, (8, 1024))),
        (" torch.bfloat16(8 x 1_024,) : GRAD ", TensorSpec(tc.bfloat16, (8, 1024), True)),
        ("fp16[BxTx64]", TensorSpec(tc.float16, ("B", "T", 64))),
        ("long[ctx = 4, 0]:below=9", TensorSpec(tc.int64, ("ctx", 0), below=9)),
        ("f64[]:grad", TensorSpec(tc.float64, (), True)),
        ("bool", TensorSpec(tc.bool, ())),
        *[(repr(value), value) for value in (3, -0.5, 1e-6, True, None, "mean", (1, 2))],
    ],
)
def test_inputs_as_people_type_them(text, expected):
    assert repr(parse_inputs([text]).specs) == repr([expected])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[8,4]",
        "f32[8",
        "f32[-1]",
        "f32[1.5]",
        "f32[8,,4]",
        "i64[3]:grad",
        "f32[n=2,n=3]",
        "f32[2]:g",
    ],
)
def test_malformed_inputs(text):
    with pytest.raises(UsageError):
        parse_inputs([text])


def test_no_text_crashes_the_parser():
    pieces = [
        *"[](){},:x= *-_.'\"\\\0\n09é²٣",
        "f32",
        "I8",
        "grad",
        "below=",
        "n",
        "if",
        "9" * 5000,
    ]
    rng, accepted = random.Random(0), 0
    for _ in range(20_000):
        words = [
            "".join(rng.choices(pieces, k=rng.randint(0, 6))) for _ in range(rng.randint(1, 2))
        ]
        words[0] = rng.choice(["{}", "f32[{}]", "u8[2]:{}"]).format(words[0])
        try:
            specs, sizes, _ = parse_inputs(words)
        except UsageError:
            continue
        for spec in specs:
            if isinstance(spec, TensorSpec):
                accepted += 1
                assert all(type(n) is int and n >= 0 for n in spec.sized(sizes))
                assert parse_inputs([str(spec)]).specs[0][:3] == spec[:3]
    assert accepted > 500
