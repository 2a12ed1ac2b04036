"""Multi-head attention, and the transformer's layers and stacks."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from ..autograd._internal import is_grad_enabled
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ops.arguments import DeviceLike
from ..ops.autocast_mode import is_autocast_enabled
from ..ops.creation import empty, full
from . import functional as F
from . import init
from ._activations import GELU, ReLU
from ._containers import ModuleList
from ._dropout import Dropout
from ._layers import Linear
from ._module import Module
from ._norms import LayerNorm
from .parameter import Parameter

__all__ = [
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

Mask = Tensor | None
Activation = str | Callable[[Tensor], Tensor]


class MultiheadAttention(Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if embed_dim < 1 or num_heads < 1:
            raise ValueError(
                f"embed_dim and num_heads must be positive, not {embed_dim} and {num_heads}"
            )
        if embed_dim % num_heads:
            raise AssertionError(f"{embed_dim} features cannot be split among {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = packed = self.kdim == self.vdim == embed_dim
        for name, shape, present in (
            ("q_proj_weight", (embed_dim, embed_dim), not packed),
            ("k_proj_weight", (embed_dim, self.kdim), not packed),
            ("v_proj_weight", (embed_dim, self.vdim), not packed),
            ("in_proj_weight", (3 * embed_dim, embed_dim), packed),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            made = Parameter(empty(shape, device=device, dtype=dtype)) if present else None
            self.register_parameter(name, made)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        ways: dict[int, Any] = {1: init.zeros_, 2: init.xavier_uniform_, 3: init.xavier_normal_}
        for parameter in (*self.parameters(recurse=False), self.out_proj.bias):
            if parameter is not None:
                ways[parameter.ndim](parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Mask = None,
        need_weights: bool = True,
        attn_mask: Mask = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        turned = self.batch_first and query.ndim == 3
        if turned and query is key and key is value:  # still one tensor, for one projection
            query = key = value = query.transpose(0, 1)
        elif turned:
            query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        result, weights = F.multi_head_attention_forward(
            *(query, key, value, self.embed_dim, self.num_heads),
            *(self.in_proj_weight, self.in_proj_bias, self.bias_k, self.bias_v),
            *(self.add_zero_attn, self.dropout, self.out_proj.weight, self.out_proj.bias),
            *(self.training, key_padding_mask, need_weights, attn_mask),
            use_separate_proj_weight=not self._qkv_same_embed_dim,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return result.transpose(0, 1) if turned else result, weights


class _Layer(Module):
    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(
                name,
                MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **options),
            )
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **options))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise RuntimeError(
                f'activation must be "relu", "gelu" or a function, not {activation!r}'
            )
        self.activation = vars(F)[activation] if isinstance(activation, str) else activation
        self.norm_first = norm_first

    def _residual(
        self, x: Tensor, norm: Module, block: Callable[..., Tensor], *args: object
    ) -> Tensor:
        return x + block(norm(x), *args) if self.norm_first else norm(x + block(x, *args))

    def _sa_block(
        self, x: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> Tensor:
        masks = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        return self.dropout1(
            self.self_attn(x, x, x, need_weights=False, is_causal=is_causal, **masks)[0]
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    _attentions = ("self_attn",)

    def _ff_block(self, x: Tensor) -> Tensor:
        return self.dropout2(self._feed_forward(x))

    def forward(
        self,
        src: Tensor,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(
            src, self.norm1, self._sa_block, src_mask, src_key_padding_mask, is_causal
        )
        return self._residual(x, self.norm2, self._ff_block)


class TransformerDecoderLayer(_Layer):
    _attentions = ("self_attn", "multihead_attn")

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Mask,
        key_padding_mask: Mask,
        is_causal: bool = False,
    ) -> Tensor:
        masks = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        return self.dropout2(
            self.multihead_attn(x, mem, mem, need_weights=False, is_causal=is_causal, **masks)[0]
        )

    def _ff_block(self, x: Tensor) -> Tensor:
        return self.dropout3(self._feed_forward(x))

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(
            tgt, self.norm1, self._sa_block, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(x, self.norm2, self._mha_block, memory, *masks)
        return self._residual(x, self.norm3, self._ff_block)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x

    def _normed(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)


def _suits_nested_tensors(layer: Module) -> bool:
    """Whether PyTorch's encoder can leave out the padded positions with such a layer."""
    return (
        isinstance(layer, TransformerEncoderLayer)
        and not layer.norm_first
        and layer.self_attn.batch_first
        and layer.self_attn._qkv_same_embed_dim
        and layer.self_attn.in_proj_bias is not None
        and layer.self_attn.num_heads % 2 == 0
        and (layer.activation in (F.relu, F.gelu) or isinstance(layer.activation, ReLU | GELU))
        and layer.norm1.eps == layer.norm2.eps
    )


class TransformerEncoder(_Stack):
    use_nested_tensor = False

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """With `enable_nested_tensor`, inference gives zeros for trailing padding, as in PyTorch."""
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _suits_nested_tensors(encoder_layer)

    def _leaves_out_padding(self, src: Tensor) -> bool:
        if not self.use_nested_tensor or src.ndim != 3 or is_autocast_enabled("cuda"):
            return False
        first = self.layers[0]
        return not first.training and not (
            is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters()))
        )

    def forward(
        self,
        src: Tensor,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x = self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )
        if mask is None and src_key_padding_mask is not None and self._leaves_out_padding(src):
            padding = src_key_padding_mask != 0
            if self.mask_check:  # only if no sequence goes on after its padding
                padding = padding & ~(padding[:, :-1] & ~padding[:, 1:]).any()
            x = x.masked_fill(padding.unsqueeze(2), 0)
        return self._normed(x)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
        return self._normed(x)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps

        def build(stack: Any, layer: Any, count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return stack(layer(*sizes, batch_first, norm_first, bias, device, dtype), count, norm)

        self.encoder = custom_encoder or build(
            TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = custom_decoder or build(
            TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: DeviceLike = None, dtype: DType | None = None
    ) -> Tensor:
        return full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        batch = 0 if self.batch_first else 1
        if not src.shape[-1] == tgt.shape[-1] == self.d_model or (
            src.ndim == 3 and src.shape[batch] != tgt.shape[batch]
        ):
            raise RuntimeError(
                f"{list(src.shape)} and {list(tgt.shape)} need one batch size, and {self.d_model} features"
            )
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
