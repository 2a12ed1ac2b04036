"""The attention workloads in PyTorch's FlexAttention and in cuDNN. Neither has been run on a GPU.

Each is given the workload's arguments, and returns a function of them. Masks are made here, once,
as a model makes them once for all its layers. tcompile's are computed in each step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

from .workloads import SOFT_CAP, window_of

FLEX = ("causal_attention", "capped_attention", "window_attention", "packed_attention")
CUDNN = ("causal_attention", "window_attention", "packed_attention")  # PyTorch passes it no cap


def _mask_mod(name: str, args: list[Any]) -> Callable[..., Any]:
    if name == "window_attention":
        window = window_of(args[0].shape[2])
        return lambda b, h, i, j: (i >= j) & (i - j < window)
    if name == "packed_attention":
        documents = args[3]
        return lambda b, h, i, j: (i >= j) & (documents[b, i] == documents[b, j])
    return lambda b, h, i, j: i >= j


def _mask_sizes(name: str, query: Any) -> tuple[Any, ...]:
    batch, _, length, _ = query.shape
    return batch if name == "packed_attention" else None, None, length, length, query.device


def _capped(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return SOFT_CAP * torch.tanh(score / SOFT_CAP)


def with_flex(name: str, args: list[Any]) -> Callable[..., Any]:
    mask = flex_attention.create_block_mask(_mask_mod(name, args), *_mask_sizes(name, args[0]))
    score_mod = _capped if name == "capped_attention" else None
    return lambda q, k, v, *rest: flex_attention.flex_attention(q, k, v, score_mod, mask)


def with_cudnn(name: str, args: list[Any], backend: Any = SDPBackend.CUDNN_ATTENTION) -> Any:
    """PyTorch gives cuDNN any mask but the causal one as a dense tensor."""
    mask = None
    if name != "causal_attention":
        mask = flex_attention.create_mask(_mask_mod(name, args), *_mask_sizes(name, args[0]))

    def attend(q: Any, k: Any, v: Any, *rest: Any) -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None
            )

    return attend
