"""How long a fresh process takes over its first training step, beside Inductor and JAX.

    python -m benchmarks.start [--group model] [--only gpt2]

Cold is the first step with empty caches. Warm is the import and the first step with full ones.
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
CACHES = ("TCOMPILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "TMPDIR")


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


def cold_and_warm(contestant: str, name: str) -> tuple[float, float]:
    script = (
        f"from benchmarks.start import in_this_process; in_this_process({contestant!r}, {name!r})"
    )
    with tempfile.TemporaryDirectory() as folder:
        env = (
            os.environ
            | dict.fromkeys(CACHES, folder)
            | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        )
        cold, warm = (
            json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))
            for _ in range(2)
        )
    return cold[1], sum(warm)


def main() -> None:
    from .contestants import add_choice_of_workloads, chosen_workloads, has_jax_twin

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add_choice_of_workloads(parser)
    for name in chosen_workloads(parser.parse_args()):
        times = {c: cold_and_warm(c, name) for c in MODULES if c != "jax" or has_jax_twin(name)}
        shown = (
            f"{contestant} cold {cold:5.2f} s, warm {warm:5.2f} s"
            for contestant, (cold, warm) in times.items()
        )
        print(f"{name:22}{'   '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
