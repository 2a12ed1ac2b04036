"""A workload's training step, for tcompile and for each peer. Libraries are imported on demand."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

from . import varied, vision  # noqa: F401 - they add their workloads
from .workloads import WORKLOADS, make_cotangent, step

# "whole" is tcompile with the backward inside the compiled call, which is what JAX is given.
LIBRARY = {
    "tcompile": "tcompile",
    "whole": "tcompile",
    "eager": "torch",
    "inductor": "torch",
    "jax": "jax",
}


def has_jax_twin(name: str) -> bool:
    has_twin = WORKLOADS[name].group not in ("varied", "attention", "vision")
    return has_twin and importlib.util.find_spec("jax") is not None


def training_step(contestant: str, name: str, dynamic: bool = False) -> Callable[[], tuple]:
    """It gives the output and the gradients. Nothing is compiled until it is called."""
    xp = importlib.import_module("torch" if LIBRARY[contestant] == "torch" else "tcompile")
    fn, args = WORKLOADS[name].make(xp, "cpu")
    with xp.no_grad():
        cotangent = make_cotangent(xp, fn(*args))
    if contestant == "jax":
        return _jax_step(name, args, cotangent)
    if contestant == "whole":
        return partial(xp.compile(partial(step, xp, fn), dynamic=dynamic), args, cotangent)
    compiled = fn if contestant == "eager" else xp.compile(fn, fullgraph=True, dynamic=dynamic)
    return partial(step, xp, compiled, args, cotangent)


def _jax_step(name, args, cotangent):
    import jax

    from .jax_twins import TWINS, jit_step

    jitted = jit_step(TWINS[name], [i for i, arg in enumerate(args) if arg.requires_grad])
    given = jax.block_until_ready(
        jax.device_put(([arg.detach().numpy() for arg in args], cotangent.numpy()))
    )
    return lambda: jax.block_until_ready(jitted(*given))


def add_choice_of_workloads(parser) -> None:
    def listed(known):
        def parse(text):
            if unknown := set(text.split(",")) - set(known):
                parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(known)}")
            return text.split(",")

        return parse

    groups = list(dict.fromkeys(workload.group for workload in WORKLOADS.values()))
    parser.add_argument("--group", type=listed(groups), default=groups, help=", ".join(groups))
    parser.add_argument(
        "--only", type=listed(WORKLOADS), default=list(WORKLOADS), help="workloads' names"
    )


def chosen_workloads(options) -> list[str]:
    return [name for name in options.only if WORKLOADS[name].group in options.group]
