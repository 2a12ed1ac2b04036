"""The switches that PyTorch has for its libraries. They mean here what they mean there."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from .core.state import change_settings, shared
from .ops.deferred import importable
from .ops.switches import changed_settings, sdp_kernel

__all__ = ["cuda", "cudnn", "get_float32_matmul_precision", "mps", "set_float32_matmul_precision"]


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU multiplies float32 matrices in TF32, on its tensor cores."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f'the precision must be "highest", "high" or "medium", not {precision!r}')
    change_settings(matmul_precision=precision)


def get_float32_matmul_precision() -> str:
    return shared.settings.matmul_precision


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Makes a GPU's results repeat bit for bit, as the CPU's do. No operator has to warn."""
    change_settings(deterministic=bool(mode))


def are_deterministic_algorithms_enabled() -> bool:
    return shared.settings.deterministic


def _switch(name: str) -> property:
    def write(self: object, value: bool) -> None:
        change_settings(**{name: bool(value)})

    return property(lambda self: getattr(shared.settings, name), write)


def _sdp_switch(kernel: str, name: str) -> dict[str, Any]:
    return {
        f"enable_{kernel}_sdp": lambda enabled: change_settings(**{name: bool(enabled)}),
        f"{kernel}_sdp_enabled": lambda: getattr(shared.settings, name),
    }


class _Precision:
    """Gives a class that has `allow_tf32` its newer spelling, `fp32_precision`."""

    __slots__ = ()

    @property
    def fp32_precision(self: Any) -> str:
        return "tf32" if self.allow_tf32 else "ieee"

    @fp32_precision.setter
    def fp32_precision(self: Any, name: str) -> None:
        if name not in ("ieee", "tf32", "none"):
            raise RuntimeError(f'fp32_precision is "ieee", "tf32" or "none", not {name!r}')
        self.allow_tf32 = name == "tf32"


class _Matmul(_Precision):
    __slots__ = ()
    allow_fp16_reduced_precision_reduction = _switch("float16_partial_sums")
    allow_bf16_reduced_precision_reduction = _switch("bfloat16_partial_sums")

    @property
    def allow_tf32(self) -> bool:
        return shared.settings.matmul_tf32

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")


class _Convolution(_Precision):
    __slots__ = ()
    allow_tf32 = _switch("convolution_tf32")


class _Cudnn(ModuleType, _Precision):
    allow_tf32 = _switch("convolution_tf32")
    deterministic = _switch("deterministic_convolution")
    enabled = _switch("cudnn_convolution")
    benchmark = False  # plans come from cuDNN's heuristics either way
    conv = _Convolution()

    @staticmethod
    def flags(
        enabled: bool = False,
        benchmark: bool = False,
        benchmark_limit: int = 10,
        deterministic: bool = False,
        allow_tf32: bool = True,
    ) -> AbstractContextManager[None]:
        """The switches, for a block. The two for benchmarks change nothing, as `benchmark` does not."""
        return changed_settings(
            cudnn_convolution=enabled,
            deterministic_convolution=deterministic,
            convolution_tf32=allow_tf32,
        )

    @staticmethod
    def version() -> int | None:
        from .runtime.cuda import cudnn, provider  # loading it takes most of a second

        try:
            return cudnn.load().backend_version()
        except provider.LibraryMissing:
            return None

    def is_available(self) -> bool:
        return self.version() is not None


cuda = importable(
    f"{__name__}.cuda",
    matmul=_Matmul(),
    is_built=lambda: True,
    is_flash_attention_available=lambda: True,
    sdp_kernel=sdp_kernel,
    **_sdp_switch("cudnn", "cudnn_attention"),
    **_sdp_switch("flash", "flash_attention"),
    **_sdp_switch("mem_efficient", "efficient_attention"),
    **_sdp_switch("math", "math_attention"),
)
cudnn = importable(f"{__name__}.cudnn")
cudnn.__class__ = _Cudnn
mps = importable(f"{__name__}.mps", is_available=lambda: False, is_built=lambda: False)
