"""A stand-in for cuDNN's front end. It holds callers to the documented rules, and computes in float64.

That the real one accepts the same graphs is for `tests/libraries/test_real_libraries.py` to show.
"""

import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from .arrays import array_at, as_tf32, use_workspace

WORKSPACE = 1024
STAGES = [
    "validate",
    "build_operation_graph",
    "create_execution_plans",
    "check_support",
    "build_plans",
]


class NotSupported(Exception):
    pass


class Cudnn:
    """`built` has each graph that got a plan, and `calls` each that ran. `spoil` changes results."""

    __version__ = "double"
    cudnnGraphNotSupportedError = NotSupported
    data_type = SimpleNamespace(
        HALF=np.float16, BFLOAT16=ml_dtypes.bfloat16, FLOAT=np.float32, DOUBLE=np.float64
    )
    heur_mode = SimpleNamespace(A="A", FALLBACK="FALLBACK")
    numerical_note = SimpleNamespace(
        **{name: name for name in ("DOWN_CONVERT_INPUTS", "TENSOR_CORE", "NONDETERMINISTIC")}
    )

    def __init__(self, driver):
        self.driver, self.version, self.built, self.calls = driver, 92400, [], []
        self.spoil, self.refuses = lambda x: x, lambda graph: False

    def backend_version(self):
        return self.version

    def create_handle(self):
        return SimpleNamespace(context=self.driver.contexts[-1], stream=0)

    def set_stream(self, handle, stream):
        handle.stream = stream

    def pygraph(self, *, handle, io_data_type, intermediate_data_type, compute_data_type):
        assert compute_data_type is (np.float64 if io_data_type is np.float64 else np.float32)
        return Graph(self, handle)


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.data_type, self.is_output = dim, stride, data_type, False

    def _setter(name):
        def set_and_return(self, value):
            setattr(self, name, value)
            return self

        return set_and_return

    set_dim, set_stride = _setter("dim"), _setter("stride")
    set_data_type, set_output = _setter("data_type"), _setter("is_output")

    def is_packed(self, order):
        sizes = [self.dim[d] for d in order]
        return [self.stride[d] for d in order] == [
            int(np.prod(sizes[n + 1 :])) for n in range(len(order))
        ]


class Graph:
    selected_engine = None

    def __init__(self, cudnn, handle):
        self._cudnn, self._handle, self._stages, self.notes = cudnn, handle, [], []

    def __getattr__(self, name):
        if name not in STAGES:
            raise AttributeError(name)
        return lambda *arguments: self._stages.append(name)

    def tensor(self, *, dim, stride, data_type):
        assert (
            min(dim) > 0 and len(dim) == len(stride) and all(type(n) is int for n in dim + stride)
        )
        return Tensor(dim, stride, data_type)

    def _node(self, name, inputs, count, compute):
        self.name, self.inputs, self._compute = name, inputs, compute
        self.outputs = [Tensor() for _ in range(count)]
        return self.outputs

    # Attention

    def sdpa(self, *, q, k, v, attn_scale, generate_stats, **band):
        def compute(q, k, v):
            scores = _scores(q, k, attn_scale, **band)
            peak = scores.max(-1, keepdims=True)
            stats = peak + np.log(np.exp(scores - peak).sum(-1, keepdims=True))
            return np.exp(scores - stats) @ _repeated(v, q), stats

        assert generate_stats
        return self._node("sdpa", [q, k, v], 2, compute)

    def sdpa_backward(self, *, q, k, v, o, dO, stats, attn_scale, **band):
        def compute(q, k, v, o, grad, stats):
            weights = np.exp(_scores(q, k, attn_scale, **band) - stats)
            slopes = grad @ _repeated(v, q).mT - (grad * o).sum(-1, keepdims=True)
            slopes *= weights * attn_scale
            shared = slopes.mT @ q, weights.mT @ grad
            grouped = (x.reshape(*k.shape[:2], -1, *x.shape[2:]) for x in shared)
            return slopes @ _repeated(k, q), *(x.sum(2) for x in grouped)

        return self._node("sdpa_backward", [q, k, v, o, dO, stats], 3, compute)

    def _check_attention(self):
        q, k, v = self.inputs[:3]
        stats = self.outputs[1] if self.name == "sdpa" else self.inputs[5]
        assert stats.dim == [*q.dim[:3], 1] and stats.data_type is np.float32
        assert stats.is_packed(range(4))
        assert q.dim[1] % k.dim[1] == 0 and k.dim[:3] == v.dim[:3] and q.dim[3] == k.dim[3]
        for x in {*self.inputs, *self.outputs} - {stats}:
            assert len(x.dim) == 4 and x.data_type is q.data_type and x.dim[3] % 8 == 0
            assert np.dtype(x.data_type).itemsize == 2
            assert x.stride[3] == 1 and all(s > 0 and s % 8 == 0 for s in x.stride[:3])

    # Convolutions

    def conv_fprop(self, *, image, weight, **geometry):
        return self._convolution("conv_fprop", [image, weight], "xw", geometry)

    def conv_dgrad(self, *, loss, filter, **geometry):
        return self._convolution("conv_dgrad", [loss, filter], "yw", geometry)

    def conv_wgrad(self, *, image, loss, **geometry):
        return self._convolution("conv_wgrad", [image, loss], "xy", geometry)

    def _convolution(self, name, inputs, roles, geometry):
        def compute(*arrays):
            if inputs[0].data_type is np.float32 and "TENSOR_CORE" not in self.notes:
                arrays = [as_tf32(x).astype(np.float64) for x in arrays]
            (missing,) = set("xwy") - set(roles)
            given = dict(zip(roles, arrays)) | {missing: np.zeros(self.outputs[0].dim)}
            return [_convolve(missing, **given, **geometry)]

        assert min(*geometry["pre_padding"], *geometry["post_padding"]) >= 0
        return self._node(name, inputs, 1, compute)[0]

    def _check_convolution(self):
        tensors, rank = self.inputs + self.outputs, len(self.inputs[0].dim)
        orders = range(rank), (0, *range(2, rank), 1)
        assert any(all(x.is_packed(order) for x in tensors) for order in orders)
        assert rank in (4, 5) and "DOWN_CONVERT_INPUTS" in self.notes

    # Planning and running

    def deselect_numeric_notes(self, notes):
        self.notes += notes

    def deselect_engines(self, names):
        assert "check_support" not in self._stages

    def build_plans(self):
        assert self._stages == STAGES[:-1] and all(x.is_output for x in self.outputs)
        (self._check_attention if self.name.startswith("sdpa") else self._check_convolution)()
        if self._cudnn.refuses(self):
            raise NotSupported("no engine takes it")
        self._cudnn.built.append(self)

    def get_workspace_size(self):
        return WORKSPACE

    def execute(self, addresses, workspace, *, handle):
        cudnn, tensors = self._cudnn, self.inputs + self.outputs
        assert handle is self._handle and handle.context == cudnn.driver.contexts[-1]
        assert self in cudnn.built and addresses.keys() == set(tensors)
        cudnn.calls.append(self)

        def run(memory):
            arrays = [
                array_at(memory, addresses[x], x.dim, x.stride, x.data_type, 16) for x in tensors
            ]
            use_workspace(memory, workspace, WORKSPACE, arrays)
            given, results = arrays[: len(self.inputs)], arrays[len(self.inputs) :]
            assert not any(np.may_share_memory(x, y) for x in given for y in results)
            with np.errstate(all="ignore"):
                values = self._compute(*[x.astype(np.float64) for x in given])
                for result, value in zip(results, values, strict=True):
                    assert result.shape == value.shape
                    result[...] = cudnn.spoil(value)

        cudnn.driver.submit_for_library(handle.stream, run)


def _repeated(x, q):
    return x.repeat(q.shape[1] // x.shape[1], 1)


def _scores(q, k, scale, diagonal_band_right_bound=None, diagonal_band_left_bound=None):
    scores = q @ _repeated(k, q).mT * scale
    distance = np.arange(k.shape[2]) - np.arange(q.shape[2])[:, None]
    if diagonal_band_right_bound is not None:
        scores[..., distance > diagonal_band_right_bound] = -np.inf
    if diagonal_band_left_bound is not None:
        scores[..., distance <= -diagonal_band_left_bound] = -np.inf
    return scores


def _convolve(missing, x, w, y, pre_padding, post_padding, stride, dilation):
    """Tap by tap. The one that is `missing` comes as zeros."""
    inside = [slice(before, before + n) for before, n in zip(pre_padding, x.shape[2:])]
    x = np.pad(x, [(0, 0), (0, 0), *zip(pre_padding, post_padding)])
    spans = [(n - 1) * d + 1 for n, d in zip(w.shape[2:], dilation)]
    assert list(y.shape[2:]) == [(n - s) // t + 1 for n, s, t in zip(x.shape[2:], spans, stride)]
    groups = x.shape[1] // w.shape[1]
    xs, ys = (a.reshape(len(a), groups, -1, *a.shape[2:]) for a in (x, y))
    ws = w.reshape(groups, -1, *w.shape[1:])
    for tap in itertools.product(*map(range, w.shape[2:])):
        sizes = zip(tap, dilation, stride, y.shape[2:])
        window = xs[(..., *[slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in sizes])]
        if missing == "y":
            ys += np.einsum("ngc...,gkc->ngk...", window, ws[(..., *tap)])
        elif missing == "x":
            window += np.einsum("ngk...,gkc->ngc...", ys, ws[(..., *tap)])
        else:
            flat = (a.reshape(*a.shape[:3], -1) for a in (ys, window))
            ws[(..., *tap)] = np.einsum("ngkp,ngcp->gkc", *flat)
    return {"x": x[(..., *inside)], "w": w, "y": y}[missing]
