"""The C under other compilers and instruction sets: run where it can be, else cross-compiled."""

import os
import platform
import shutil
import subprocess

import pytest
from support import ROOT, run_python

import tcompile
from tcompile.ir.dtypes import ALL

from .test_dtypes import everything, operands

INCLUDE = ROOT / "tcompile/runtime/cpu/c"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags are for x86-64")


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


@pytest.mark.takes_turns(1)
@pytest.mark.one_in(2)
@pytest.mark.parametrize("compiler", ["clang", pytest.param("gcc -mno-avx", marks=on_x86)])
def test_the_kernel_tests_pass_with(compiler):
    need(compiler.split()[0])
    files = [f"tests/codegen/test_{name}.py" for name in ("c_functions", "dtypes", "matmul")]
    chosen = "not triton and not int8 and not int16 and not stepped"
    run_python(
        "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))",
        *files,
        "-k",
        chosen,
        env=os.environ | {"CC": compiler},
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("machine", "programs"),
    [
        ("neon", ["qemu-aarch64", "aarch64-linux-gnu-gcc"]),
        pytest.param("avx512", ["bochs"], marks=on_x86),
    ],
)
@pytest.mark.parametrize(
    "name", ["c_functions", "dtypes", "matmul", "large_kernels", "convolution"]
)
def test_the_kernel_tests_pass_in_an_emulator(name, machine, programs):
    for program in programs:
        need(program)
    chosen = "not triton and not long_sums"
    if machine == "avx512":  # see tests/emulated_cpu
        chosen += " and not (convert_exactly and not bfloat16)"
    arguments = f"tests/codegen/test_{name}.py", "--emulate", machine, "-k", chosen
    run_python("import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))", *arguments)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("gcc -march=skylake-avx512", marks=on_x86),
        "clang --target=x86_64-linux-gnu -march=skylake-avx512",
        "clang --target=aarch64-linux-gnu",
        pytest.param("aarch64-linux-gnu-gcc", marks=pytest.mark.long),
    ],
)
def test_it_cross_compiles_with(compiler, tmp_path):
    need(compiler.split()[0])
    sources = set()
    for dtype in (d for d in ALL if d.name in ("bool", "bfloat16", "float32")):
        (graph,) = tcompile.explain(everything, *operands(dtype), target="cpu").to_dict()["graphs"]
        sources |= {kernel["source"] for kernel in graph["forward"] if kernel["kind"] == "c"}
    kernels = tmp_path / "kernels.c"
    kernels.write_text(
        "\n".join(source.replace("KERNEL", f"kernel{n}") for n, source in enumerate(sources))
    )
    command = [
        *compiler.split(),
        "-O1",
        "-w",
        "-c",
        *("-DT=float", "-DBLOCK_BYTES=262144", "-DDEPTHWISE=0", "-DWIDEST_VECTOR=64"),
        f"-I{INCLUDE}",
        kernels,
        INCLUDE / "matmul.c",
        INCLUDE / "convolution.c",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


# As in BERT's embeddings, for a sequence that is shorter than a vector.
SHORT_LOOKUPS = """
#include "functions.h"
int lookups(const i64 *restrict places, const i64 *restrict kinds, i64 *restrict found,
            i64 *restrict checked, i64 units) {
    int errors = 0;
    for (i64 unit = 0; unit < units; unit++) {
        const vi64 v0 = load_i64(places, 7);
        const vi64 v1 = (vi64)EACH_LANE(7, checked_index(v0[l], 32, 0, &errors, 2));
        const vi64 v2 = (vi64)EACH_LANE(7, kinds[v1[l]]);
        const vi64 v3 = (vi64)EACH_LANE(7, checked_index(v0[l], 32, 0, &errors, 1));
        store_i64(found, v2, 7);
        store_i64(checked, v3, 7);
    }
    return errors;
}
"""


@on_x86
def test_gcc_builds_masked_stores_of_indices_for_avx512(tmp_path):
    need("gcc")
    (tmp_path / "lookups.c").write_text(SHORT_LOOKUPS)
    flags = "-O2 -w -fno-strict-aliasing -fchecking -march=skylake-avx512 -DWIDEST_VECTOR=64"
    command = ["gcc", *flags.split(), f"-I{INCLUDE}", "-c", "lookups.c"]
    subprocess.run(command, cwd=tmp_path, check=True)
