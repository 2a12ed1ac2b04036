"""What can be checked against NVIDIA's own headers and libraries without a GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib
from support import run_python

from tcompile.runtime.cuda import cublas


def include_folder():
    return Path(load_nvidia_dynamic_lib("cublasLt").abs_path).parent.parent / "include"


def test_cublas_constants_and_its_struct_are_the_headers(tmp_path):
    constants = {n: v for n, v in vars(cublas).items() if re.match("CUBLAS|CUDA_", n)}
    headers = "".join(
        (include_folder() / name).read_text()
        for name in ("library_types.h", "cublas_api.h", "cublasLt.h")
    )
    # The enums and structs alone, since the rest needs the headers of CUDA's compiler.
    types = re.findall(r"^typedef (?:enum|struct)[ \w]*\s*\{.*?^\} *\w+;", headers, re.S | re.M)
    kind = "cublasLtMatmulHeuristicResult_t"
    facts = [f"{name} == {value}" for name, value in constants.items()]
    facts += [f"sizeof({kind}) == {ctypes.sizeof(cublas.Heuristic)}"]
    facts += [
        f"offsetof({kind}, {name}) == {getattr(cublas.Heuristic, name).offset}"
        for name, _ in cublas.Heuristic._fields_
    ]
    wanted = [text for text in types if text.startswith("typedef enum") or "Algo_t" in text]
    checks = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    source = "\n".join(["#include <stddef.h>", "#include <stdint.h>", *wanted, *checks])
    done = subprocess.run(
        ["cc", "-fsyntax-only", "-xc", "-"], input=source, text=True, capture_output=True
    )
    assert len(constants) > 20 and done.returncode == 0, done.stderr


def test_cublas_prototypes_are_the_headers():
    header = re.sub(
        r"/\*.*?\*/|//[^\n]*", "", (include_folder() / "cublasLt.h").read_text(), flags=re.S
    )
    handles = set(re.findall(r"typedef [\w ]+\* (\w+);", header)) | {"cudaStream_t"}
    numbers = {"size_t": ctypes.c_size_t, "uint64_t": ctypes.c_uint64, "int64_t": ctypes.c_int64}
    for name, ours in cublas.PROTOTYPES.items():
        (declared,) = re.findall(rf"cublasStatus_t\s+CUBLASWINAPI\s+{name}\((.*?)\);", header, re.S)
        for parameter, kind in zip(declared.split(","), ours, strict=True):
            first = parameter.replace("const", "").split()[0]
            if "*" in parameter or "[" in parameter or first in handles:
                assert kind is ctypes.c_void_p or hasattr(kind, "contents"), (name, parameter)
            else:
                assert kind is numbers.get(first, ctypes.c_int), (name, parameter)


@pytest.mark.parametrize(
    "arguments",
    [
        ["sm_90"],
        *(pytest.param([x, "build"], marks=pytest.mark.long) for x in ("sm_80", "sm_90", "sm_100")),
    ],
    ids=" ".join,
)
def test_the_real_cudnn_plans_our_graphs(arguments):
    """Those of real programs, and the small ones that are tried first."""
    pytest.importorskip("cudnn")
    planned = run_python(Path(__file__).with_name("plan_with_cudnn.py"), *arguments).stdout
    assert planned.count("attention_backward(") >= 5 and planned.count("convolution") >= 18
