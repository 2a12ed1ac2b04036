"""Has the real cuDNN plan our graphs for a chip that is only described. Run as a script, since it
puts a stub in place of the driver: `python plan_with_cudnn.py TARGET [build]`."""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton

import tcompile as tc
import tcompile.nn.functional as F
from tcompile.machine.chips import CHIPS
from tcompile.report import describe
from tcompile.runtime.cuda import cudnn, verdicts
from tcompile.runtime.cuda.provider import Problem
from tcompile.runtime.plan import LibraryCall


def load_stub_driver():
    """Every function says that it is a stub, but for the two with which cuDNN loads its kernels."""
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    names = set(re.findall(r"\bcu[A-Z]\w+", header))
    loading = {"cuLibraryLoadData", "cuLibraryGetKernel"}
    source = "".join(f"int {name}(void) {{ return 34; }}\n" for name in names - loading)
    source += "".join(f"int {name}(void **out) {{ *out = out; return 0; }}\n" for name in loading)
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libcuda.so.1",
            "-xc",
            "-",
            "-o",
            "stub.so",
        ]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        ctypes.CDLL(f"{folder}/stub.so", ctypes.RTLD_GLOBAL)


def description(chip):
    return {
        **{"deviceVer": 10 * chip.architecture, "driverVer": 13000, "deviceName": "GPU"},
        **{"multiProcessorCount": chip.units, "smCountOrigin": 0, "warpSize": 32},
        **{"maxGridSize": [2**31 - 1, 65535, 65535], "maxBlockSize": [1024, 1024, 64]},
        **{"regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152},
        **{"maxSharedMemoryPerBlockOptin": chip.shared_bytes, "reservedSharedMemoryPerBlock": 1024},
        **{"maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048},
        **{"pciDeviceId": 0, "cudaDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1},
        **{"oversizedSharedMemoryPerBlock": 0, "memoryBusWidth": 5120},
        **{"totalGlobalMem": 80 << 30, "l2CacheSize": 50 << 20},
        **{"smClockRateKHz": 1_980_000, "memClockRateKHz": 2_619_000},
    }


class Described(cudnn.Cudnn):
    builds = "build" in sys.argv

    def new_graph(self, **types):
        device = self.frontend.create_device_properties(json.dumps(description(self.chip)))
        graph = self.frontend.pygraph(
            sm_version=self.chip.architecture, device_property=device, **types
        )
        if not self.builds:  # compiling an attention's kernels takes seconds
            vars(graph).update(build_plans=lambda: None, get_workspace_size=lambda: 0)
        return graph


def meta(*shape, dtype=tc.bfloat16, format=tc.contiguous_format):
    return tc.empty(shape, dtype=dtype, device="meta", memory_format=format).requires_grad_()


def packed(x):
    q, k, v = x.view(2, 333, 3, 4, 64).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def window(q, k, v):
    apart = tc.arange(256) - tc.arange(256)[:, None]
    return F.scaled_dot_product_attention(q, k, v, (apart <= 0) & (apart > -64), enable_gqa=True)


def programs():
    last = {"format": tc.channels_last}
    yield packed, [meta(2, 333, 768)]
    yield window, [meta(1, heads, 256, 128, dtype=tc.float16) for heads in (8, 2, 2)]
    yield F.scaled_dot_product_attention, [meta(6, length, 40) for length in (17, 77, 77)]
    stem = [meta(8, 3, 224, 224, **last), meta(64, 3, 7, 7, **last)]
    yield lambda x, w: F.conv2d(x, w, stride=2, padding=3), stem
    yield lambda x, w: F.conv2d(x, w, groups=2), [meta(8, 64, 1, 1, **last), meta(32, 32, 1, 1)]
    plain = [meta(*shape, dtype=tc.float32) for shape in [(2, 16, 20), (8, 16, 4)]]
    yield lambda x, w: F.conv1d(x, w, padding="same"), plain
    volume = [meta(*shape, dtype=tc.float64) for shape in [(1, 4, 5, 6, 7), (4, 4, 3, 3, 3)]]
    yield lambda x, w: F.conv_transpose3d(x, w, stride=2, output_padding=1), volume


def main(target):
    load_stub_driver()
    tc.backends.cudnn.allow_tf32, tc.backends.cudnn.deterministic = False, True
    provider, problems = Described(cudnn.load(), CHIPS[target]), []
    for fn, args in programs():
        with tc.device("meta"):
            (joint,) = tc.explain(fn, *args, target=target)._joints
        launches = [x for half in joint.halves.values() for x in half.plan.launches]
        for call in (x.code for x in launches if isinstance(x.code, LibraryCall)):
            settings = joint.options.for_routine(call.routine).settings
            problems.append(Problem(call.routine, call.operands, call.results, settings, 16))
    for problem in dict.fromkeys([*problems, *map(verdicts.sample_of, problems)]):
        print(problem, provider.plan(problem).workspace_bytes, flush=True)


if __name__ == "__main__":
    describe.has_triton = lambda: False  # the generated kernels need not be built
    main(sys.argv[1])
