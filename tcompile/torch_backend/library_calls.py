"""The library routines as PyTorch's own operators. `tcompile export` copies these functions into its
files, so they use nothing but `torch`. Each takes its operands, then its results, which it fills."""

from __future__ import annotations

from typing import Any

import torch


def library_matmul(a: Any, b: Any, *rest: Any, alpha: float = 1, beta: float = 1) -> None:
    """cuBLAS. Before the result there may come a bias or a matrix to add."""
    *added, result = rest
    if a.is_cuda and a.dtype != result.dtype:  # float32 operands would get no tensor cores
        product = (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=result.dtype)
        if added:
            torch.add(added[0] if beta == 1 else beta * added[0], product, alpha=alpha, out=result)
        else:
            result.copy_(product)
        return
    a, b = a.to(result.dtype), b.to(result.dtype)
    if added:
        add = torch.addmm if a.ndim == 2 else torch.baddbmm
        add(added[0], a, b, alpha=alpha, beta=beta, out=result)
    else:
        torch.matmul(a, b, out=result)


def _log_weights(q: Any, k: Any, scale: float, causal: bool) -> Any:
    """For CPU tensors, which have no cuDNN: the masked scores."""
    scores = q.float() @ k.float().repeat_interleave(q.size(1) // k.size(1), 1).mT * scale
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden & causal, -torch.inf)


def _for_cudnn(x: Any) -> Any:
    """cuDNN wants its address and all its strides aligned, those of dimensions of size 1 too."""
    x = x.clone() if x.data_ptr() % 16 else x
    steps = list(zip(x.shape, x.stride()))
    whole = max(size * stride for size, stride in steps if size > 1)
    return x.as_strided(x.shape, [stride if size > 1 else whole for size, stride in steps])


def _laid_out_like(q: Any, x: Any) -> Any:
    """`x`, with strides that follow from its shape and from those of `q`."""
    order = [*sorted(range(3), key=lambda dim: -q.stride(dim)), 3]
    return _for_cudnn(x.permute(order).contiguous().permute([order.index(d) for d in range(4)]))


def library_attention(q: Any, k: Any, v: Any, *results: Any, scale: float, causal: bool) -> None:
    """cuDNN's attention: the output, and each row's log-sum-exp."""
    with torch._C._DisableAutocast():
        if q.device.type == "cpu":
            scores = _log_weights(q, k, scale, causal)
            values = v.float().repeat_interleave(q.size(1) // k.size(1), 1)
            found = scores.softmax(-1) @ values, scores.logsumexp(-1)
        else:
            forward = torch.ops.aten._scaled_dot_product_cudnn_attention
            found = forward(*map(_for_cudnn, (q, k, v)), None, True, 0.0, causal, scale=scale)
    for result, value in zip(results, found):
        result.copy_(value.view(result.shape))


def library_attention_backward(*tensors: Any, scale: float, causal: bool) -> None:
    """The gradients of q, k and v."""
    q, k, v, output, grad, log_sum_exp, *results = tensors
    with torch._C._DisableAutocast():
        if q.device.type == "cpu":
            group, grad = q.size(1) // k.size(1), grad.float()
            keys, values = (x.float().repeat_interleave(group, 1) for x in (k, v))
            weights = (_log_weights(q, k, scale, causal) - log_sum_exp).exp()
            slopes = weights * (grad @ values.mT - (grad * output).sum(-1, keepdim=True)) * scale
            shared = slopes.mT @ q.float(), weights.mT @ grad
            found = slopes @ keys, *(x.unflatten(1, (-1, group)).sum(2) for x in shared)
        else:
            backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
            unused = q.new_empty((), dtype=torch.int64)  # dropout's seed and offset
            # PyTorch keeps a plan by the layouts of q, k and v alone, and would read another call's
            # output and gradient with the first one's strides. So ours follow from q's. It compares
            # the dropout rate bit by bit, so -0.0 keeps our plans apart from those of its own calls.
            q, k, v = map(_for_cudnn, (q, k, v))
            output, grad = _laid_out_like(q, output), _laid_out_like(q, grad)
            rows = log_sum_exp.view(-1).view(log_sum_exp.shape)
            given = grad, q, k, v, output, rows, unused, unused, None, None, None
            found = backward(*given, q.size(2), k.size(2), -0.0, causal, scale=scale)
    for result, value in zip(results, found):
        result.copy_(value)


def library_convolution(
    image: Any, weight: Any, output: Any, *, gives: str, groups: int, **sizes: Any
) -> None:
    """cuDNN's convolution. It fills the one of the three that it `gives`, from the other two."""
    stride, before, dilation = sizes["stride"], sizes["before"], sizes["dilation"]
    # PyTorch pads both ends alike. Whatever else the far end needs is added to the image.
    more = [n for a, b in zip(before[::-1], sizes["after"][::-1]) for n in (0, b - a)]
    padded = torch.nn.functional.pad(image, more) if any(more) else image
    geometry = stride, before, dilation, False, [0] * len(stride), groups
    with torch._C._DisableAutocast():
        if gives == "output":
            output.copy_(torch.ops.aten.convolution(padded, weight, None, *geometry))
            return
        wanted = [gives == "image", gives == "weight", False]
        found = torch.ops.aten.convolution_backward(output, padded, weight, None, *geometry, wanted)
    if gives == "weight":
        weight.copy_(found[1])
    else:
        image.copy_(
            torch.nn.functional.pad(found[0], [-n for n in more]) if any(more) else found[0]
        )
