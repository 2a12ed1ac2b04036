"""The first training step of `examples/gpt.py` on a GPU, in a fresh process that `start.py` runs.

It prints JSON: the seconds of each stage, on the clock and of this process's CPU. A stage's time
leaves out the stages within it. Triton builds in other processes, so that shows only on the clock.
"""

import functools
import importlib
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

GPT = Path(__file__).parent.parent / "examples/gpt.py"
# Each stage's functions, in the modules that call them.
STAGES = {
    "capture and guards": ["capture.compile:Compiled._run"],
    "tracing": ["aot.program:_trace", "aot.history:FakeHistory.trace"],
    "saved values and graphs": [
        "aot.region:Region.partition",
        "aot.region:Region.compile",
        "aot.backwards:Backwards.new_variant",
    ],
    "attention for cuDNN": [
        "passes.library.attention:LibraryAttention.take",
        "passes.library.attention:LibraryAttention.take_backward",
    ],
    "the cut": ["aot.partition.saving:Saving.between_calls"],
    "passes": ["codegen.planner:run_passes"],
    "scheduling": ["codegen.planner:schedule", "codegen.planner:bundled"],
    "printing and memory": ["codegen.backends:plan_kernels"],
    "plans on disk": ["codegen.backends:_cached_plan"],
    "kernels, built or found": [
        "runtime.triton.toolchain:_finish",
        "runtime.triton.toolchain:start_building",
    ],
    "loading libraries": ["runtime.cuda.libraries:GpuLibraries.provider"],
    "checking libraries": ["runtime.cuda.libraries:GpuLibraries.trusts"],
    "library plans": ["runtime.cuda.libraries:GpuLibraries.plan"],
    "binding and running": ["aot.program:Program.run", "aot.node:CompiledNode.backward"],
}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._stages: list[str] = []
        self._since = time.perf_counter(), time.process_time()

    def _charge(self) -> None:
        now = time.perf_counter(), time.process_time()
        for kind in (0, 1) if self._stages else ():
            self.seconds[self._stages[-1]][kind] += now[kind] - self._since[kind]
        self._since = now

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._charge()
        self._stages.append(name)
        try:
            yield
        finally:
            self._charge()
            self._stages.pop()

    def watch(self, stage: str, place: str) -> None:
        module, _, path = place.partition(":")
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(f"tcompile.{module}"))
        setattr(owner, name, self.stage(stage)(getattr(owner, name)))


@contextmanager
def _null_gpu_with_real_costs() -> Iterator[None]:
    """The libraries are still loaded, where installed, and what checks them is computed."""
    from tcompile.runtime.cuda import cublas, cudnn, verdicts
    from tcompile.runtime.cuda.provider import LibraryMissing

    from .null_driver import null_gpu

    def load(real: Callable[[], Any], null: Callable[[], Any]) -> Any:
        with suppress(LibraryMissing):
            real()
        return null()

    def compare(gpu: Any, provider: Any, sample: Any) -> None:
        verdicts.interpret(verdicts.definition(*sample[:3]), verdicts._values_for(sample), {})

    load_cublas, load_cudnn, fault_of = cublas.load, cudnn.load, verdicts.fault_of
    with (
        null_gpu(),
        patch.object(cublas, "load", functools.partial(load, load_cublas, cublas.load)),
        patch.object(cudnn, "load", functools.partial(load, load_cudnn, cudnn.load)),
        patch.object(verdicts, "fault_of", fault_of),
        patch.object(verdicts, "_compare", compare),
    ):
        yield


def _gpt(library: str, layers: int) -> Any:
    """The example, spelled with `tcompile` or with `torch`. Its values do not matter here."""
    source, scope = GPT.read_text().replace("tcompile", library), {"__name__": "gpt"}
    exec(compile(source, GPT, "exec"), scope)
    with scope["torch"].device("meta"):
        model = scope["GPT"](layers).bfloat16()
    return model.to_empty(device="cuda")


def main(contestant: str, layers: int) -> None:
    """The contestant is "inductor", "tcompile", or "null": tcompile with no real GPU."""
    library, watch = "torch" if contestant == "inductor" else "tcompile", Stopwatch()
    with watch.stage("import"):
        xp = importlib.import_module(library)
        for module in ("nn", "compiler"):
            importlib.import_module(f"{library}.{module}")
    with _null_gpu_with_real_costs() if contestant == "null" else nullcontext():
        model = _gpt(library, layers)
        ids, targets = (xp.zeros(8, 1024, dtype=xp.int64).cuda() for _ in range(2))
        with watch.stage("import"):
            for stage, places in STAGES.items() if library == "tcompile" else ():
                for place in places:
                    watch.watch(stage, place)
        with watch.stage("the rest"):
            xp.compile(model)(ids, targets).backward()
            xp.cuda.synchronize()
    print(json.dumps(watch.seconds))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
