"""Ways to write attention. Each takes the library, then q, k and v as [batch, head, length, size]."""

import math

import torch

import tcompile

SPELLINGS = {}


def spelling(extra=None):
    """`extra` gives the shapes of further trained inputs, from the batch, heads, rows and columns."""

    def register(function):
        SPELLINGS[function.__name__] = function, extra or (lambda *sizes: [])
        return function

    return register


def distance(xp, q, k):
    rows, columns = (xp.arange(x.shape[-2], device=q.device) for x in (q, k))
    return rows[:, None] - columns


def scaled(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


@spelling()
def plain(xp, q, k, v):
    return scaled(q, k).softmax(-1) @ v


@spelling()
def causal(xp, q, k, v):
    return scaled(q, k).masked_fill(distance(xp, q, k) < 0, -math.inf).softmax(-1) @ v


@spelling()
def triangle_of_ones(xp, q, k, v):
    mask = xp.ones(q.shape[-2], k.shape[-2], device=q.device).tril()
    scores = (q * 0.25) @ k.mT
    return xp.nn.functional.softmax(scores.masked_fill(mask == 0, -1e4), dim=-1) @ v


@spelling()
def additive_padding(xp, q, k, v):
    lengths = k.shape[-2] - 40 * xp.arange(q.shape[0], device=q.device)
    hidden = xp.arange(k.shape[-2], device=q.device) >= lengths[:, None]
    mask = hidden[:, None, None].to(q.dtype) * xp.finfo(xp.float16).min
    return (scaled(q, k) + mask).float().softmax(-1).to(q.dtype) @ v


@spelling()
def window_and_soft_cap(xp, q, k, v):
    scores, near = xp.tanh(scaled(q, k) / 3) * 3, distance(xp, q, k).abs() <= 40
    return xp.where(near, scores, -math.inf).softmax(-1) @ v


@spelling(lambda b, h, m, n: [(h, m, n)])
def trained_bias(xp, q, k, v, bias):
    scores = (scaled(q, k) + bias).masked_fill(distance(xp, q, k) < 0, -math.inf)
    return scores.softmax(-1) @ v


@spelling(lambda b, h, m, n: [(b, h, m, n)])
def bias_for_every_score(xp, q, k, v, bias):
    return (scaled(q, k) + bias).softmax(-1) @ v


@spelling(lambda b, h, m, n: [(h, 1, n), (h, 1, 1), ()])
def trained_keys_slopes_and_temperature(xp, q, k, v, of_keys, slopes, temperature):
    scores = scaled(q, k) * temperature + of_keys - 0.1 * slopes * distance(xp, q, k).abs()
    return scores.softmax(-1) @ v


@spelling(lambda b, h, m, n: [(17, h)])
def relative_positions(xp, q, k, v, table):
    bias = table[distance(xp, q, k).clamp(-8, 8) + 8].permute(2, 0, 1)
    return (scaled(q, k) + bias).softmax(-1) @ v


@spelling()
def einsum_with_heads_last(xp, q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (xp.einsum("bihd,bjhd->bijh", q, k) * 0.25).softmax(2)
    return xp.einsum("bijh,bjhd->bhid", weights, v)


@spelling()
def transposed(xp, q, k, v):
    return (v.mT @ (k @ q.mT * 0.25).softmax(-2)).mT


@spelling()
def heads_folded_into_the_batch(xp, q, k, v):
    scores = xp.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], -1) * 0.25
    scores = scores.masked_fill(distance(xp, q, k) < 0, -math.inf).flatten(0, 1)
    return xp.bmm(scores.softmax(-1), v.flatten(0, 1))


@spelling()
def repeated_keys(xp, q, k, v):
    k, v = (x[:, ::2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
    return causal(xp, q, k, v)


@spelling()
def groups_folded_into_the_rows(xp, q, k, v):
    batch, heads, rows, size = q.shape
    scores = (q.reshape(batch, heads // 2, 2 * rows, size) @ k[:, ::2].mT).view(*q.shape[:3], -1)
    weights = (scores * 0.25).masked_fill(distance(xp, q, k) < 0, -math.inf).softmax(-1)
    return weights.view(batch, heads // 2, 2 * rows, -1) @ v[:, ::2]


@spelling()
def written_out(xp, q, k, v):
    scores = scaled(q, k).masked_fill(distance(xp, q, k) < 0, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@spelling()
def times_a_reciprocal(xp, q, k, v):
    scores = scaled(q, k).masked_fill(distance(xp, q, k) < 0, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights.sum(-1, keepdim=True).reciprocal() * weights @ v


@spelling()
def divided_afterwards(xp, q, k, v):
    weights = scaled(q, k).exp()
    return weights @ v / weights.sum(-1)[..., None]


@spelling()
def by_logsumexp(xp, q, k, v):
    scores = scaled(q, k)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


@spelling()
def custom_function(xp, q, k, v):
    if xp is tcompile:
        return OurSoftmax.apply(scaled(q, k), distance(xp, q, k) < 0) @ v
    return TorchSoftmax.apply(scaled(q, k), distance(xp, q, k) < 0) @ v


@spelling()
def builtin(xp, q, k, v):
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@spelling()
def builtin_with_blind_rows(xp, q, k, v):
    seen = distance(xp, q, k) > 5
    attend = xp.nn.functional.scaled_dot_product_attention
    return attend(q, k[:, :2], v[:, :2], seen, enable_gqa=True)


@spelling()
def shifted_by_the_values_of_max(xp, q, k, v):
    scores = scaled(q, k)
    scores[..., distance(xp, q, k) < 0] = -math.inf
    weights = (scores - scores.max(-1)[0][..., None]).exp()
    return weights @ v / (weights.sum(-1, keepdim=True) + 1)


@spelling(lambda b, h, m, n: [(h, 1, 1)])
def sinks(xp, q, k, v, logits):
    scores = scaled(q, k).masked_fill(distance(xp, q, k) < 3, -math.inf)
    scores = xp.cat([scores, logits.expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


@spelling()
def one_softmax_for_two_sets_of_keys(xp, q, k, v):
    weights = xp.cat([scaled(q, k), scaled(q.sin(), k.cos())], -1).softmax(-1)
    first, second = weights.chunk(2, -1)
    return first @ v + second @ v.cos()


@spelling()
def masked_after_the_exp(xp, q, k, v):
    weights = scaled(q, k).exp() * (distance(xp, q, k) >= 0)
    return weights / (weights.sum(-1, keepdim=True) + 1e-3) @ v


@spelling()
def heads_folded_into_each_row(xp, q, k, v):
    batch, heads, rows, _ = q.shape
    scores = scaled(q.transpose(1, 2).flatten(1, 2), k[:, 0]).view(batch, rows, heads, -1)
    weights = scores.masked_fill(distance(xp, q, k)[:, None] < 0, -math.inf).softmax(-1)
    return weights.flatten(1, 2) @ v[:, 0]


@spelling()
def packed_documents(xp, q, k, v):
    rows, columns = (xp.arange(x.shape[-2], device=q.device) // 37 % 3 for x in (q, k))
    return xp.nn.functional.scaled_dot_product_attention(q, k, v, rows[:, None] == columns)


@spelling(lambda b, h, m, n: [(h, 16, 12), (h, 16, 12)])
def gathered_relative_scores(xp, q, k, v, query_places, key_places):
    """As in DeBERTa."""
    batch, heads, rows, _ = q.shape
    places = (distance(xp, q, k) + 8).clamp(0, 15).expand(batch * heads, -1, -1)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    query_places, key_places = (x.repeat(batch, 1, 1) for x in (query_places, key_places))
    relative = xp.bmm(q, key_places.mT).gather(-1, places) / 6
    relative = relative + xp.bmm(k, query_places.mT).gather(-1, places.mT).mT / 6
    scores = (xp.bmm(q, k.mT / 6) + relative).view(batch, heads, rows, -1)
    return xp.bmm(scores.softmax(-1).flatten(0, 1), v)


def masked_softmax(xp):
    class MaskedSoftmax(xp.autograd.Function):
        @staticmethod
        def forward(ctx, scores, hidden):
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
            ctx.save_for_backward(weights)
            return weights

        @staticmethod
        def backward(ctx, grad):
            (weights,) = ctx.saved_tensors
            return weights * (grad - (grad * weights).sum(-1, keepdim=True)), None

    return MaskedSoftmax


OurSoftmax, TorchSoftmax = map(masked_softmax, (tcompile, torch))
