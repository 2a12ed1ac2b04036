"""The ways of running a workload's training step that `python -m benchmarks` compares."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import tcompile

from .attention_peers import CUDNN, FLEX, with_cudnn, with_flex
from .contestants import has_jax_twin
from .workloads import WORKLOADS, make_cotangent, step

OURS = ("tcompile", "graphs", "whole")
# For each peer, which of ours it is held against. "graphs" is mode="reduce-overhead", and "whole"
# has the backward inside the compiled call, which is what JAX is given.
PEERS = {
    "eager": "tcompile",
    "inductor": "tcompile",
    "inductor_graphs": "graphs",
    "chunker": "tcompile",
    "liger": "tcompile",
    "flex": "tcompile",
    "cudnn": "tcompile",
    "jax": "whole",
}
_LIGER = {
    "swiglu": lambda L, gate, up: L.liger_swiglu(gate, up),
    "rmsnorm": lambda L, x, gain: L.liger_rms_norm(x, gain, 1e-6),
    "layernorm_residual": lambda L, x, other, *affine: L.liger_layer_norm(x + other, *affine, 1e-5),
    "cross_entropy": lambda L, *args: L.liger_cross_entropy(*args),
    "lm_head": lambda L, *args: L.liger_fused_linear_cross_entropy(*args),
}


@dataclass(frozen=True)
class Setting:
    device: str
    size: str
    dtype: str | None = None  # of all floating inputs; None leaves them as they are made
    dynamic: bool = False
    torch_device: str | None = None  # where PyTorch runs, if that is elsewhere


@dataclass
class Entrant:
    """`backward` is given what `forward` gave, and gives the output and the gradients."""

    library: str
    forward: Callable[[], Any]
    backward: Callable[[Any], tuple] | None  # None where `forward` is the whole step

    def step(self) -> tuple:
        return self.backward(self.forward()) if self.backward else self.forward()


class Contest:
    """One workload, with its inputs in each library."""

    def __init__(self, name: str, setting: Setting) -> None:
        self.name, self.setting = name, setting
        self.torch_device = setting.torch_device or setting.device
        self.theirs, args = WORKLOADS[name].make(torch, setting.size)
        self.their_args = [_placed(torch, x, self.torch_device, setting.dtype) for x in args]
        self.ours, args = WORKLOADS[name].make(tcompile, setting.size)
        self.our_args = [_placed(tcompile, x, setting.device, setting.dtype) for x in args]
        rng_state = (torch.cuda if self.torch_device == "cuda" else torch).get_rng_state
        with torch.no_grad():
            before = rng_state()
            self.their_seed = make_cotangent(torch, self.theirs(*self.their_args))
        self.is_random = not torch.equal(before, rng_state())
        dtype = getattr(tcompile, _dtype_name(self.their_seed))
        seed = tcompile.from_numpy(self.their_seed.float().numpy())
        self.our_seed = seed.to(setting.device).to(dtype)
        self.their_seed = self.their_seed.to(self.torch_device)

    def reference(self) -> tuple:
        """Eager PyTorch's result, from the same inputs in float32.

        Libraries draw different random numbers, so where those count it is our own eager result.
        """
        if self.is_random:
            args = [_placed(tcompile, x, self.setting.device, "float32") for x in self.our_args]
            tcompile.manual_seed(0)
            out, grads = step(tcompile, self.ours, args, self.our_seed.float())
            out, *grads = (
                torch.from_dlpack(x.detach().to(self.torch_device)) for x in (out, *grads)
            )
            return out, grads
        args = [_placed(torch, x, self.torch_device, "float32") for x in self.their_args]
        out, grads = step(torch, self.theirs, args, self.their_seed.float())
        return out.detach(), grads

    def has(self, peer: str) -> bool:
        on_gpu = self.setting.device == "cuda"
        if peer == "liger":
            return on_gpu and self.name in _LIGER and bool(importlib.util.find_spec("liger_kernel"))
        if peer in ("flex", "cudnn"):
            return self.torch_device == "cuda" and self.name in (FLEX if peer == "flex" else CUDNN)
        if peer == "chunker":  # it works on losses only
            config = importlib.import_module("torch._inductor.config")
            return self.their_seed.ndim == 0 and hasattr(config, "auto_chunker")
        return {"inductor_graphs": on_gpu, "jax": has_jax_twin(self.name)}.get(peer, True)

    def entrant(self, who: str) -> Entrant:
        """Nothing is compiled until it is called."""
        if who == "jax":
            return Entrant("jax", self._jax_step(), None)
        xp, fn, args, seed = (
            (tcompile, self.ours, self.our_args, self.our_seed)
            if who in OURS
            else (torch, self.theirs, self.their_args, self.their_seed)
        )
        compile = partial(xp.compile, dynamic=self.setting.dynamic)
        if who == "whole":
            return Entrant("tcompile", partial(compile(partial(step, xp, fn)), args, seed), None)
        if who == "liger":  # its kernels overwrite their inputs
            args, seed = (
                [x.detach().clone().requires_grad_(x.requires_grad) for x in args],
                seed + 0,
            )
            fn = partial(
                _LIGER[self.name], importlib.import_module("liger_kernel.transformers.functional")
            )
        elif who == "flex":
            fn = compile(with_flex(self.name, args), fullgraph=True)
        elif who == "cudnn":
            fn = with_cudnn(self.name, args)
        elif who == "chunker":
            fn = compile(fn, fullgraph=True, options={"auto_chunker.enable": True})
        elif who != "eager":
            fn = compile(fn, fullgraph=True, mode="reduce-overhead" if "graphs" in who else None)
        trained = [x for x in args if x.requires_grad]

        def forward() -> Any:
            if who == "inductor_graphs":  # lets it overwrite the last step's results
                torch.compiler.cudagraph_mark_step_begin()
            return fn(*args)

        return Entrant(
            xp.__name__, forward, lambda out: (out, xp.autograd.grad(out, trained, seed))
        )

    def _jax_step(self) -> Callable[[], tuple]:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        from .jax_twins import TWINS, jit_step

        device = jax.devices("gpu" if self.torch_device == "cuda" else "cpu")[0]

        def put(x: torch.Tensor) -> Any:
            if not x.is_floating_point():
                return jax.device_put(x.cpu().numpy(), device)
            return jax.device_put(x.detach().float().cpu().numpy(), device).astype(_dtype_name(x))

        trained = [n for n, x in enumerate(self.their_args) if x.requires_grad]
        jitted = jit_step(TWINS[self.name], trained)
        given = jax.block_until_ready((list(map(put, self.their_args)), put(self.their_seed)))

        def run() -> tuple:
            with jax.default_matmul_precision("highest"):  # as PyTorch's; JAX's default is TF32
                return jax.block_until_ready(jitted(*given))

        return run if self.torch_device == "cuda" else lambda: jax.block_until_ready(jitted(*given))


def _dtype_name(x: Any) -> str:
    return str(x.dtype).rpartition(".")[2]


def _placed(xp: Any, x: Any, device: str, dtype: str | None) -> Any:
    moved = x.detach().to(device)
    if dtype and x.is_floating_point():
        moved = moved.to(getattr(xp, dtype))
    return moved.requires_grad_(x.requires_grad)
