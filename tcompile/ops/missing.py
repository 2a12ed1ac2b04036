"""The error for a name that tcompile lacks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ..runtime.alias import ADVICE, pytorch


class MissingAttributeError(AttributeError):
    """A user has asked for a name that tcompile lacks. It is no fault in tcompile's own code."""


def lacking(owner: str, name: str) -> AttributeError:
    message = f"{owner} has no attribute {name!r}"
    if name.startswith("__"):  # Python and its tools look for many of these
        return AttributeError(message)
    return MissingAttributeError(f"{message}. {ADVICE}")


def advise_on_missing_names(package: str, *submodules: str) -> None:
    """Gives that `__getattr__` to modules of a package that have been imported."""
    for name in submodules:
        vars(sys.modules[f"{package}.{name}"])["__getattr__"] = missing_names(f"{package}.{name}")


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Assign it under `if not TYPE_CHECKING`, or checkers accept any name."""

    def __getattr__(name: str) -> NoReturn:
        raise lacking(f"module {module!r}", name)

    return __getattr__


def from_pytorch(module: str, name: str) -> Any:
    """An attribute of PyTorch's module of the same name, for the `__getattr__` of ours."""
    try:
        theirs = None if name[:1] == "_" else pytorch(module.replace("tcompile", "torch", 1))
    except ModuleNotFoundError as error:  # so that `hasattr` works without PyTorch
        raise AttributeError(f"{error}, for {name!r}") from None
    if theirs is None or not hasattr(theirs, name):
        raise lacking(f"module {module!r}", name)
    return getattr(theirs, name)


class Missing:
    """Stands in Tensor's class for a method that PyTorch has. A `__getattr__` would slow all others."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise lacking("Tensor", self.name)


MISSING_METHODS = """
    align_as align_to angle apply_ as_strided_ as_strided_scatter as_subclass ccol_indices cdouble
    cfloat chalf cholesky cholesky_inverse cholesky_solve coalesce col_indices conj_physical
    conj_physical_ const_data_ptr crow_indices dense_dim dequantize dim_order eig frexp gcd gcd_
    geqrf grad_dtype hardshrink hash_tensor histogram i0 i0_ igamma igamma_ igammac igammac_ imag
    index indices int_repr ipu is_coalesced is_conj is_distributed is_ipu is_maia is_mkldnn is_mtia
    is_neg is_nonzero is_same_size is_set_to is_shared is_sparse_csr is_vulkan is_xla isreal istft
    lcm lcm_ lstsq lu lu_solve map2_ map_ matrix_exp module_load mtia mvlgamma mvlgamma_ name names
    narrow_copy new_empty_strided nextafter nextafter_ nonzero_static orgqr ormqr pinverse
    polygamma_ prelu q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
    q_zero_point qr qscheme refine_names reinforce rename resize resize_as resize_as_sparse_
    resolve_neg row_indices set_ share_memory_ slice_inverse smm solve sparse_dim sparse_mask
    sparse_resize_ sparse_resize_and_clear_ sspaddmm stft storage storage_type svd symeig to_dense
    to_mkldnn to_padded_tensor to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc
    to_sparse_csr triangular_solve unsafe_chunk unsafe_split unsafe_split_with_sizes values volatile
    xpu
""".split()  # noqa: SIM905
