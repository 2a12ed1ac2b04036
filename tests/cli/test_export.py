import importlib.util
import json
import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from command import environment, refused, tcompile
from support import run_python, sampled

from tcompile.cli.export import formulas
from tcompile.cli.sizes import with_leading_size_free
from tcompile.cli.specs import parse_inputs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
HERE = Path(__file__).parent
PROGRAMS = HERE / "exported_programs.py"
CASES = {
    "norm_mlp": "f32[8,16]:grad f32[16]:grad f32[24,16]:grad",
    "by_size": "f32[8,16]:grad",
    "add_norm": "f32[b=8,s=64,w=96]:grad f32[b,s,w] f32[w]:grad",
    "heads": "f32[8,4]:grad f32[8,4]:grad f32[8,4]:grad",
    "squeezed": "f32[8,4]:grad",
    "image": "f32[8,6,4,5]:grad:channels_last f32[6]:grad",
    "running": "f32[8,20]:grad",
    **dict.fromkeys(["first_two", "ramp", "unbiased", "apart"], "f32[8,4]:grad"),
    "loss": "f32[8,10]:grad i64[8] 0.1",
    "gathered": "f32[8,10]:grad i64[8]",
    "indexed": "f32[8,10]:grad i64[8]",
    "many": "f32[8,4]:grad f32[8,4]",
    "attention": " ".join(["f32[2,2,length=32,16]:grad"] * 3),
    "tied_loss": "f32[8,16]:grad f32[300,16]:grad i64[8]",
    "half": "bf16[16,16]:grad bf16[16,16]:grad",
    "product": "f32[8,5]:grad f32[4]:grad",
    "halves": "f32[16,4]:grad",
    "wide": "f64[8,4]:grad",
    "dropout": "f32[8,50]:grad",
    "Net": "f32[8,6]:grad",
}


# In threes, since each check pays for importing PyTorch.
GROUPS = [list(CASES)[start : start + 3] for start in range(0, len(CASES), 3)]


def export(name, folder):
    inputs, file = CASES[name].split(), folder / f"exported_{name}.py"
    tcompile("export", f"{PROGRAMS}:{name}", "-i", *inputs, "-o", file)


@pytest.mark.parametrize("names", sampled(GROUPS, len(GROUPS), "-".join))
def test_exported_files_stand_alone_and_equal_pytorch(names, tmp_path):
    for name in names:
        export(name, tmp_path)
    env = environment({"TRITON_INTERPRET": "1"})
    done = run_python(HERE / "check_exported.py", tmp_path, *names, env=env)
    failures = json.loads(done.stdout)
    assert not failures, "\n".join(failures.values())


@pytest.mark.takes_turns(2)
def test_exported_kernels_compile_through_tritons_own_launcher(tmp_path):
    export("by_size", tmp_path)
    env = environment({"TRITON_CACHE_DIR": str(tmp_path / "triton")})
    run_python(HERE / "check_exported.py", tmp_path, env=env)


@pytest.mark.takes_turns(0)
def test_a_matmul_with_tensor_descriptors_has_a_plain_one_beside_it(tmp_path):
    """For a chip so small that they pay at sizes which the interpreter can run."""
    program = tmp_path / "small_chip.py"
    program.write_text(f"""
import dataclasses, runpy, tcompile
from tcompile.machine.chips import CHIPS

costs = dataclasses.replace(CHIPS["sm_90"].costs, launch_seconds=1e-9)
CHIPS["sm_90"] = dataclasses.replace(CHIPS["sm_90"], units=2, costs=costs)
tcompile.config.libraries = False
described = runpy.run_path({str(PROGRAMS)!r})["described"]
""")
    inputs, file = ["bf16[n=250,192]:grad", "bf16[128,192]"], tmp_path / "exported_described.py"
    tcompile("export", f"{program}:described", "-i", *inputs, "-o", file)
    env = environment({"TRITON_INTERPRET": "1"})
    done = run_python(HERE / "check_exported.py", tmp_path, "described", env=env)
    assert not json.loads(done.stdout), done.stdout


def test_a_norm_with_free_sizes_is_one_short_function(tmp_path):
    inputs, file = ["bf16[b=8,s=1024,w=768]:grad", "bf16[b,s,w]", "bf16[w]:grad"], tmp_path / "a.py"
    tcompile("export", f"{PROGRAMS}:add_norm", "-i", *inputs, "-o", file)
    source = file.read_text()
    assert source.count("(torch.autograd.Function)") == 1 and source.count("\n") < 300
    assert "(x_ptr, residual_ptr, weight_ptr, " in source and ": tl.constexpr)" in source


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("clamped", "a number given to div at exported_programs.py"),
        ("branching", "another at batch=77"),
        pytest.param("looping", "batch cannot be free", marks=pytest.mark.long),
        pytest.param("as_data", "batch cannot be free", marks=pytest.mark.long),
        pytest.param("breaking", "is not one graph", marks=pytest.mark.long),
    ],
)
def test_what_cannot_be_derived_is_refused_and_never_frozen(name, cause, tmp_path):
    file = tmp_path / "out.py"
    done = tcompile("export", f"{PROGRAMS}:{name}", "-i", "f32[8,4]", "-o", file, status=2)
    assert cause in done.stderr.splitlines()[-1] and not file.exists()


@pytest.mark.parametrize(
    ("function", "inputs", "names"),
    [
        (lambda x, i: x.gather(1, i[:, None]), "f32[8,3] i64[8]", ["batch", "batch"]),
        (lambda i, x: x.gather(1, i[:, None]), "i64[8] f32[8,3]", ["batch", "batch"]),
        (lambda x, i: x[i, i], "f32[8,3] i64[8]", ["batch", "batch2"]),
        (lambda x, w: x @ w.T, "f32[8,3] f32[8,3]", ["batch", 8]),
    ],
)
def test_which_leading_sizes_are_free(function, inputs, names):
    freed = with_leading_size_free(SimpleNamespace(function=function), parse_inputs(inputs.split()))
    assert [spec.shape[0] for spec in freed.specs] == names


def test_names_stay_text_and_the_source_is_not_overwritten(tmp_path):
    source = tmp_path / 'a"""\nimport b #.py'
    source.write_text(text := "def max(x):\n    return x * 2  # '''\n")
    arguments = "export", f"{source}:max", "-i", "f32[4]", "--fixed", "-o"
    assert "being read" in refused(*arguments, source) and source.read_text() == text
    tcompile(*arguments, tmp_path / "out.py")
    exported = (tmp_path / "out.py").read_text()
    compile(exported, "out.py", "exec")
    assert "\nimport b" not in exported and "def max(x)" in exported


@pytest.mark.parametrize(
    "rule",
    [
        lambda b, t: b * (t - 1),
        lambda b, t: (3 * t + 2) // 4,
        lambda b, t: 1 / (b * t),
        lambda b, t: 0.1 / math.sqrt(t),
        lambda b, t: 1 / (b - 1),
        lambda b, t: math.log(t),
    ],
)
def test_a_formula_holds_beyond_its_points(rule):
    values = (2, 3, 4, 5, 6, 7, 8, 9, 33, 1000, 4099)
    points = [{"b": n, "t": 16} for n in values] + [{"b": 4, "t": n} for n in values]
    found = formulas.formula([rule(**p) for p in points], points, ["t - 1"])
    assert formulas.evaluate(found, {"b": 321, "t": 54}) == pytest.approx(rule(321, 54), rel=1e-11)


def test_shortened_conditions_mean_the_same():
    rng = random.Random(0)
    sides = ["n", "(n + 31) // 32", "4 * ((n + 7) // 8)", "n * m", "3 * n * m", "64 // n", "n % 4"]
    sides += ["(n * m + 3) // 4", "2 * ((n + 1) // 2) * m", "(n + 1) // 4", "n * n * m"]
    for _ in range(150):
        conditions = [
            f"{rng.choice(['', 'not '])}{rng.choice(sides)} "
            f"{rng.choice(['<', '<=', '==', '>', '>=', '!='])} {rng.choice([0, 1, 2, 8, 40, 90])}"
            for _ in range(3)
        ]
        before, after = (
            compile(" and ".join(each), "", "eval")
            for each in (conditions, formulas.simplified(conditions))
        )
        for n in range(1, 100):
            assert eval(before, {"n": n, "m": 2}) == eval(after, {"n": n, "m": 2}), conditions
