"""Written for PyTorch, which runs it as the oracle. The commands read it as tcompile's."""

import torch.nn.functional as F


def mixer(image, kernel, weight, bias):
    """A convolution, a matmul, and attention whose heads share their keys."""
    patches = F.conv2d(image, kernel, stride=(1, 2), padding=1).flatten(2).mT
    heads = F.linear(patches, weight, bias).unflatten(2, (4, 16)).transpose(1, 2)
    q, k, v = heads.split([2, 1, 1], 1)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.002, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)
