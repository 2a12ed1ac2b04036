"""Where tcompile differs from PyTorch. The op_db test allows just these, and the docs list them."""

import re
from typing import NamedTuple


class Difference(NamedTuple):
    text: str
    entries: str = ""  # the titles in op_db whose samples show it
    symptom: str = ""  # a pattern in the description of a sample that differs


STRIDED = ("float", "ldexp", "linalg.solve", "nn.functional.gaussian_nll_loss", "unravel_index")

DIFFERENCES = [
    Difference(
        "Pointwise operators accept a number in places where PyTorch insists on a tensor.",
        """
        atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor clamp_max
        clamp_min copysign eq float_power fmax fmin fmod ge gt hypot ldexp le logaddexp lt
        max/binary maximum min/binary minimum ne pow remainder rsub special.xlog1py xlogy
        """,
        r"error AssertionError: accepted, and PyTorch raises TypeError: in .*(input=2,|args=\(2\))",
    ),
    Difference(
        "`out=` computes the result and copies it in. It takes any dtype of the result's kind or a "
        "higher one, and memory that overlaps an input.",
        "aminmax gather index_select multinomial",
        r"error AssertionError: accepted.*'out': ",
    ),
    Difference(
        "Among equal values, `sort`, `topk`, `kthvalue`, `median` and `mode` give the places of a "
        "stable sort. PyTorch leaves their order open.",
        "argsort kthvalue mode sort topk",
        r"(bfloat16|int64|bool) AssertionError: Arrays are not equal result\['values'\](\[1\])? ",
    ),
    Difference(
        "There is no singular value decomposition, so no spectral or nuclear norm.",
        "linalg.matrix_norm linalg.norm linalg.norm/subgradients_at_zero norm/nuc",
        "NotImplementedError.* which tcompile lacks",
    ),
    Difference(
        "`as_strided` shows only its input's own elements, which must lie without gaps.",
        "as_strided/partial_views",
        "NotImplementedError",
    ),
    Difference("`histc` finds the bins of half types in float32.", "histc", "bfloat16 Assert"),
    Difference(
        "`special.ndtr` keeps its precision in the lower tail, where PyTorch's rounds to 0.",
        "special.ndtr",
        "AssertionError: Not equal",
    ),
    Difference(
        "`addbmm_` does not resize its tensor.", "addbmm", "addbmm_ .* does not fit in place"
    ),
    Difference(
        "Losses, average pooling and `local_response_norm` refuse integer inputs.",
        """
        nn.functional.avg_pool1d nn.functional.avg_pool2d nn.functional.avg_pool3d
        nn.functional.cosine_embedding_loss nn.functional.local_response_norm
        nn.functional.margin_ranking_loss nn.functional.poisson_nll_loss
        nn.functional.triplet_margin_loss
        """,
        "(int64|bool) RuntimeError: .* needs a floating-point",
    ),
    Difference(
        "There are no sparse gradients.",
        "nn.functional.embedding nn.functional.embedding_bag",
        "NotImplementedError: sparse",
    ),
    Difference(
        "`backends.cudnn.benchmark` changes nothing, and `set_float32_matmul_precision` applies to "
        "GPUs only. The switches for attention kernels only decide whether cuDNN's is used. "
        "Within a compiled function, `sdpa_kernel` changes nothing: put it around the call."
    ),
    Difference(
        "Some bad arguments raise `RuntimeError` where PyTorch raises `ValueError`.",
        """
        nn.functional.adaptive_avg_pool2d nn.functional.adaptive_avg_pool3d
        nn.functional.adaptive_max_pool2d nn.functional.adaptive_max_pool3d
        nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss
        """,
        "error AssertionError: raised RuntimeError.*, not ValueError",
    ),
    Difference(
        "`batch_norm` refuses an empty vector, and `multilabel_margin_loss` a lone score.",
        "nn.functional.batch_norm nn.functional.multilabel_margin_loss",
        r"(Index|Runtime)Error.*input=Tensor\[size=\((0,)?\)",
    ),
    Difference(
        "In bfloat16, a few results of `grid_sample` and of attention differ from PyTorch's by more "
        "than the test's 6%. In float32 and float64 they agree.",
        "nn.functional.grid_sample nn.functional.multi_head_attention_forward",
        "bfloat16 AssertionError: Not equal",
    ),
    Difference("A seed gives other random numbers than in PyTorch, from the same distributions."),
    Difference(
        "An operator on a subclass of `Tensor` gives a plain tensor, and `__torch_function__` is refused."
    ),
    Difference("The gradient of an exactly singular matrix's determinant is a `LinAlgError`."),
    Difference("`empty` and its kin give zeros."),
    Difference(
        "There are no sparse or quantized tensors, "
        "[few operators on complex ones](manual/limits.md#complex-numbers), and at most 32 dimensions."
    ),
    Difference("A `uint8` index is refused. PyTorch reads it as a mask, with a warning."),
    Difference(
        "Results have PyTorch's strides, but for some dimensions of size 1, for some operands whose "
        "layouts disagree, and for `unravel_index` and a batch of vectors from `linalg.solve`. A "
        "conversion with a `memory_format` always gives that format."
    ),
]


def explained(title, fault):
    return any(title in d.entries.split() and re.search(d.symptom, fault) for d in DIFFERENCES)
