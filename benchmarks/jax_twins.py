"""JAX versions of the functions in `workloads.py`: the same arguments, in the same order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

MODEL_HEADS = {18: 3, 256: 4, 768: 12, 1024: 16}  # by width; arguments do not carry the count


def _layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * gain + bias


def _attend(q: Array, k: Array, v: Array, mask: Array) -> Array:
    scores = q @ k.swapaxes(-2, -1) / math.sqrt(q.shape[-1])
    return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)) @ v


def _split_heads(x: Array) -> Array:
    return x.reshape(*x.shape[:2], MODEL_HEADS[x.shape[2]], -1).swapaxes(1, 2)


def _merge_heads(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def bias_gelu(x: Array, bias: Array) -> Array:
    h = x + bias
    return 0.5 * h * (1.0 + jnp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def layernorm_residual(x: Array, residual: Array, gain: Array, bias: Array) -> Array:
    return _layer_norm(x + residual, gain, bias)


def rmsnorm(x: Array, gain: Array) -> Array:
    return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * gain


def rotary(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin


def masked_softmax(scores: Array, mask: Array) -> Array:
    return jax.nn.softmax(jnp.where(mask[:, None, None, :], scores * 0.125, -jnp.inf))


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1).mean()


def lstm_cell(from_input: Array, from_hidden: Array, bias: Array, cell: Array) -> Array:
    i, f, g, o = jnp.split(from_input + from_hidden + bias, 4, axis=1)
    cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jnp.stack([jax.nn.sigmoid(o) * jnp.tanh(cell), cell])


@jax.custom_vjp
def _zeroing_softmax(scores: Array, mask: Array) -> Array:
    probs = jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(scores.dtype).min))
    return jnp.where(mask, probs, 0.0)


def _zeroing_softmax_forward(scores: Array, mask: Array) -> tuple[Array, Array]:
    probs = _zeroing_softmax(scores, mask)
    return probs, probs


def _zeroing_softmax_backward(probs: Array, grad: Array) -> tuple[Array, None]:
    return probs * (grad - (grad * probs).sum(-1, keepdims=True)), None


_zeroing_softmax.defvjp(_zeroing_softmax_forward, _zeroing_softmax_backward)


def deberta_softmax(scores: Array, mask: Array) -> Array:
    return _zeroing_softmax(scores, mask[:, None, :, None] & mask[:, None, None, :])


def mlp_block(x: Array, gain: Array, shift: Array, *linear: Array) -> Array:
    w1, b1, w2, b2 = linear
    return x + (jax.nn.gelu(_layer_norm(x, gain, shift) @ w1.T + b1) @ w2.T + b2)


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    position = jnp.arange(q.shape[-2])
    return _attend(q, k, v, position[:, None] >= position[None, :])


def lm_head(hidden: Array, weight: Array, labels: Array) -> Array:
    return cross_entropy(hidden @ weight.T, labels)


def gpt2(tokens: Array, labels: Array, mask: Array, *params: Array) -> Array:
    embedding, positions, gain, shift = params[:4]
    x = embedding[tokens] + positions
    for start in range(4, len(params), 12):
        g1, s1, w_qkv, b_qkv, w_out, b_out, *mlp = params[start : start + 12]
        q, k, v = map(_split_heads, jnp.split(_layer_norm(x, g1, s1) @ w_qkv.T + b_qkv, 3, -1))
        x = mlp_block(x + (_merge_heads(_attend(q, k, v, mask)) @ w_out.T + b_out), *mlp)
    return lm_head(_layer_norm(x, gain, shift), embedding, labels)


def llama(tokens: Array, labels: Array, *rest: Array) -> Array:
    mask, cos, sin, embedding, gain, w_head, *params = rest
    x = embedding[tokens]
    for start in range(0, len(params), 9):
        g1, w_q, w_k, w_v, w_out, g2, w_gate, w_up, w_down = params[start : start + 9]
        h = rmsnorm(x, g1)
        q, k, v = (_split_heads(h @ w.T) for w in (w_q, w_k, w_v))
        x = x + _merge_heads(_attend(rotary(q, cos, sin), rotary(k, cos, sin), v, mask)) @ w_out.T
        h = rmsnorm(x, g2)
        x = x + swiglu(h @ w_gate.T, h @ w_up.T) @ w_down.T
    return lm_head(rmsnorm(x, gain), w_head, labels)


def min_gru(gate: Array, candidate: Array) -> Array:
    kept = jax.nn.log_sigmoid(-gate).cumsum(1)
    return jnp.exp(kept + jax.lax.cumlogsumexp(jax.nn.log_sigmoid(gate) + candidate - kept, 1))


def experts(x: Array, shares: Array, order: Array, offs: Array, *weights: Array) -> Array:
    def product(rows: Array, weight: Array) -> Array:
        return jax.lax.ragged_dot(rows, weight.swapaxes(1, 2), jnp.diff(offs, prepend=0))

    gate, up, down = weights
    h = swiglu(product(x[order], gate), product(x[order], up))
    return x.at[order].add(product(h, down) * shares)


def tiny_mlp(x: Array, target: Array, *params: Array) -> Array:
    w1, b1, w2, b2, w3, b3 = params
    h = jax.nn.relu(jnp.tanh(x @ w1.T + b1) @ w2.T + b2)
    return ((h @ w3.T + b3 - target) ** 2).mean()


TWINS: dict[str, Callable[..., Array]] = {
    fn.__name__: fn
    for fn in (
        *(bias_gelu, swiglu, layernorm_residual, rmsnorm, rotary, masked_softmax),
        *(cross_entropy, lstm_cell, deberta_softmax, min_gru),
        *(mlp_block, causal_attention, lm_head, experts, gpt2, llama, tiny_mlp),
    )
}


def jit_step(fn: Callable[..., Array], trained: Sequence[int]) -> Callable[..., Any]:
    """`step(args, cotangent) -> (out, grads)`, forward and backward in one XLA program."""

    def step(args: Sequence[Array], cotangent: Array) -> tuple[Array, tuple[Array, ...]]:
        def of_trained(*values: Array) -> Array:
            given = dict(zip(trained, values, strict=True))
            return fn(*(given.get(i, arg) for i, arg in enumerate(args)))

        out, pull_back = jax.vjp(of_trained, *(args[i] for i in trained))
        return out, pull_back(cotangent)

    return jax.jit(step)
