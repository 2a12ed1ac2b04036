"""How long a fresh process takes over its first training step, beside Inductor and JAX.

    python -m benchmarks.start [--group model] [--only gpt2]
    python -m benchmarks.start --gpu [--layers 12]

Cold is the first step with empty caches. Warm is the import and the first step with full ones.
With --gpu the step is one of `examples/gpt.py`, in bfloat16 on 8 x 1024 tokens, timed by stage.
Without a real GPU, tcompile runs alone, against a driver that does nothing.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time

MODULES = {
    "tcompile": ["tcompile", "tcompile.compiler", "tcompile.nn"],  # which load on first use
    "inductor": ["torch", "torch._inductor.compile_fx"],
    "jax": ["jax"],
}
CACHES = (
    "TCOMPILE_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "JAX_COMPILATION_CACHE_DIR",
    "TMPDIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)


def in_this_process(contestant: str, name: str) -> None:
    began = time.perf_counter()
    for module in MODULES[contestant]:
        importlib.import_module(module)
    imported = time.perf_counter() - began

    from .contestants import training_step  # only now, so that NumPy counts as part of the import

    step = training_step(contestant, name)
    began = time.perf_counter()
    step()
    print(json.dumps([imported, time.perf_counter() - began]))


def twice(*arguments: str) -> list:
    """What Python prints for these arguments, with empty caches and then with full ones."""
    with tempfile.TemporaryDirectory() as folder:
        env = (
            os.environ
            | dict.fromkeys(CACHES, folder)
            | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        )
        command = [sys.executable, *arguments]
        return [json.loads(subprocess.check_output(command, env=env)) for _ in range(2)]


def cold_and_warm(contestant: str, name: str) -> tuple[float, float]:
    script = (
        f"from benchmarks.start import in_this_process; in_this_process({contestant!r}, {name!r})"
    )
    cold, warm = twice("-c", script)
    return cold[1], sum(warm)


def on_a_gpu(layers: int) -> None:
    import tcompile
    from tcompile.runtime.cpu.threads import cores

    is_real = tcompile.cuda.is_available()
    gpu = tcompile.cuda.get_device_name() if is_real else "NO GPU: a driver that does nothing"
    print(f"{gpu}; {layers} layers; {cores()} cores; seconds")
    for contestant in ("tcompile", "inductor") if is_real else ("null",):
        runs = twice("-m", "benchmarks.first_step", contestant, str(layers))
        rows = {stage: [x for run in runs for x in run.get(stage, (0, 0))] for stage in runs[0]}
        rows["in all"] = [sum(column) for column in zip(*rows.values())]
        name = "inductor" if contestant == "inductor" else "tcompile"
        print(f"\n{name:26}" + "".join(f"{x:>9}" for x in ("cold", "its CPU", "warm", "its CPU")))
        for stage, seconds in rows.items():
            print(f"{stage:26}" + "".join(f"{x:9.2f}" for x in seconds), flush=True)


def main() -> None:
    from .contestants import add_choice_of_workloads, chosen_workloads, has_jax_twin

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_choice_of_workloads(parser)
    parser.add_argument("--gpu", action="store_true", help="time a GPT's start on a GPU")
    parser.add_argument("--layers", type=int, default=12, help="of that GPT")
    options = parser.parse_args()
    if options.gpu:
        return on_a_gpu(options.layers)
    for name in chosen_workloads(options):
        times = {c: cold_and_warm(c, name) for c in MODULES if c != "jax" or has_jax_twin(name)}
        shown = (
            f"{contestant} cold {cold:5.2f} s, warm {warm:5.2f} s"
            for contestant, (cold, warm) in times.items()
        )
        print(f"{name:22}{'   '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
