"""Complex tensors are pairs of reals. What they do is PyTorch's, and all else raises."""

import copy
import inspect
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from support import assert_same, counted, is_tensor, normal, sampled

import tcompile
from tcompile.ir.dtypes import NotForComplex


def described(value):
    """With each complex tensor as its dtype, strides and pairs, which `assert_same` can compare."""
    if isinstance(value, tuple | list):
        return list(map(described, value))
    if is_tensor(value) and value.is_complex():
        xp = torch if isinstance(value, torch.Tensor) else tcompile
        strides = [stride for stride, size in zip(value.stride(), value.shape) if size > 1]
        return [str(value.dtype).split(".")[1], strides, xp.view_as_real(value.resolve_conj())]
    return value


def operands(xp):
    leaves = [normal(xp, 2, 3, 4, 2, grad=True), normal(xp, 3, 4, 2, seed=1, grad=True)]
    return [*leaves, normal(xp, 3, 4, seed=2, grad=True)]


EXPRESSIONS = """
    z * w; z * x; x * z; 2 * z; z * (1 - 2j); 1j * x; x + 1j; 1j - x; z + w; z - w; x - z; 1 - z
    -z; z / x; z / 3; z * x.double(); z * x.bfloat16(); z * x.long(); z.conj() * w
    z.transpose(0, 2) * 2; xp.mul(z, w); xp.add(x, z); xp.conj(z) + 0; z.mH + 0
    xp.polar(x.abs(), x); xp.polar(x.abs().double(), z.real.double()); xp.complex(x, z.imag)
    xp.exp(1j * x); z.abs(); abs(z * 0); z.angle(); (z * 0).angle(); xp.real(z); xp.imag(z)
    z[1]; z[:, 1:]; z[..., ::2]; z[None, ..., None]; z[1, 2, 3]; w[xp.tensor([[2, 0], [1, 1]])]
    w[[0, 2]]; z[..., [3, 1]]; z.view(size=(6, -1)); z.transpose(0, -1).reshape(-1); w.view_as(x)
    z.permute(2, 0, -2); z.unsqueeze(-1); xp.unsqueeze(z, 1); z[:1, :, :1].squeeze(); w.T
    z[..., :1].squeeze(-1); z.flatten(1); z.flatten(); z.unflatten(-1, (2, 2)); z.narrow(-1, 1, 2)
    w.expand(2, -1, -1); w.repeat(2, 1, 2); w.repeat_interleave(2, dim=-1); z.select(-1, 2)
    z.chunk(2, -1); z.split([1, 2], dim=1); z.unbind(-2); tuple(w); z.sum(-1); z.mean(); z.clone()
    w.index_select(-1, xp.tensor([3, 3])); w.gather(-1, xp.tensor([[1, 0]])); z.mT.contiguous()
    xp.cat([w, w * 2], -1); xp.stack((w, -w), dim=-1); xp.cat([z, z]); z.to(xp.complex128)
    x.to(xp.cfloat); x.type_as(z); z.to("cpu"); z.to(x.device, xp.cdouble); xp.ones_like(z) * z
    xp.zeros(4, dtype=xp.complex64) + x; z.clone().mul_(w); (z * 2).copy_(w); written(z * 2, w, x)
"""


def written(z, w, x):
    z[0, 1:] = w[:2]
    z[1, :, 0] = 1j
    z[1, 2] = x[0]
    z *= w
    return z


@pytest.mark.parametrize(
    "expression",
    sampled(list(map(str.strip, EXPRESSIONS.strip().replace("\n", ";").split(";"))), 2),
)
def test_values_and_gradients_are_pytorchs(expression):
    def outcome(xp, wrap):
        source = f"lambda z, w, x: {expression}"
        function = wrap(eval(source, {"xp": xp, "written": written}))
        for _ in range(2):  # the second compiled call skips the Python
            a, b, x = leaves = operands(xp)
            result = function(xp.view_as_complex(a), xp.view_as_complex(b), x)
        for y in result if isinstance(result, tuple) else [result]:
            y = xp.view_as_real(y) if y.is_complex() else y
            (y * normal(xp, *y.shape, seed=5)).sum().backward(retain_graph=True)
        return described(result), [leaf.grad for leaf in leaves]

    expected = outcome(torch, lambda f: f)
    assert_same(outcome(tcompile, lambda f: f), expected)
    compiled = tcompile.compile(fullgraph=True, backend="numpy")
    assert_same(outcome(tcompile, compiled), expected)


@pytest.mark.parametrize("form", sampled(["z, w", "z,", "x, z", "z, x", "z, 1"], 5))
def test_no_operator_takes_the_pairs_for_real_numbers(form):
    """Each function and method, on complex operands, gives PyTorch's result or raises."""
    unlike = ("empty", "new", "seed", "set_", "save", "Tensor", "data_ptr", "stride", "type")
    calls = [
        (name, owner)
        for owner in (lambda xp: xp, lambda xp: xp.nn.functional, lambda xp: xp.Tensor)
        for name, value in vars(owner(tcompile)).items()
        if inspect.isfunction(value) and hasattr(owner(torch), name)
        if name[0] != "_" and not any(word in name for word in unlike)
    ]

    def call(xp, name, owner, form):
        z, w = (xp.view_as_complex(normal(xp, 2, 2, 2, seed=seed)) for seed in (0, 1))
        first, *rest = eval(form, {"z": z, "w": w, "x": normal(xp, 2, 2)})
        if owner(xp) is xp.Tensor:
            return getattr(first, name)(*rest)
        return getattr(owner(xp), name)(first, *rest)

    compared = 0
    for name, owner in calls:
        with warnings.catch_warnings(action="ignore"):
            try:
                got, expected = (call(xp, name, owner, form) for xp in (tcompile, torch))
            except Exception:
                continue
        if is_tensor(expected) or isinstance(expected, bool):
            assert_same(described(got), described(expected), path=f"{name}({form})")
            compared += 1
    assert compared >= 8


@pytest.mark.parametrize(
    "expression",
    [
        *(
            "z @ z",
            "z.sin()",
            "xp.sqrt(z)",
            "x / z",
            "z ** 2",
            "x ** 1j",
            "1j ** x",
            "x == z",
            "z == z",
            "z.softmax(0)",
        ),
        *("xp.nn.Parameter(z)", "xp.nn.functional.linear(z, z)", "z.sum().backward()"),
        *("xp.randn(2, dtype=xp.complex64)", "x.view(xp.complex64)", "xp.cat([z, x])"),
        *("xp.view_as_complex(x.half())", "xp.from_numpy(z.numpy())", "x.sum(dtype=z.dtype)"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_rest_raises_and_names_the_way_out(expression, compiled):
    function = eval(f"lambda z, x: {expression}", {"xp": tcompile})
    z, x = tcompile.view_as_complex(tcompile.ones(2, 2, 2)), tcompile.ones(2, 2)
    with pytest.raises(NotForComplex, match=r'view_as_real.*backend="tcompile"'):
        tcompile.compile(function, backend="numpy", disable=not compiled)(z, x)


def test_bad_views_are_refused_as_in_pytorch():
    for xp in (torch, tcompile):
        for x in (xp.ones(3), xp.ones(2, 2).T, xp.ones(2, 3)[:, :2], xp.ones(())):
            with pytest.raises(RuntimeError):
                xp.view_as_complex(x)
        with pytest.raises(RuntimeError):
            xp.view_as_real(xp.ones(2))


def rotary_layer(xp):
    class Rotary(xp.nn.Module):
        def __init__(self):
            super().__init__()
            angles = xp.outer(xp.arange(16.0), 100 ** -(xp.arange(8) / 8))
            self.register_buffer("turns", xp.polar(xp.ones_like(angles), angles))
            self.scale = xp.nn.Parameter(normal(xp, 16))

        def rotate(self, x, turns):
            pairs = xp.view_as_complex((x * self.scale).float().unflatten(-1, (-1, 2)))
            return xp.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)

        def forward(self, x, reentrant=None):
            turns = self.turns[: x.shape[1]]
            if reentrant is None:
                return self.rotate(x, turns)
            return xp.utils.checkpoint.checkpoint(self.rotate, x, turns, use_reentrant=reentrant)

    return Rotary()


def trained(xp, layer, length, **options):
    x = normal(xp, 2, length, 3, 16, grad=True)
    layer.zero_grad()
    y = layer(x, **options)
    y.backward(normal(xp, *y.shape, seed=1))
    return y, x.grad, layer.scale.grad


@pytest.mark.parametrize("backend", sampled(["c", "triton"], 2))
def test_a_rotary_embedding_compiles_for_all_lengths(backend):
    layer = tcompile.compile(rotary_layer(tcompile), fullgraph=True, backend=backend)
    with counted() as rise:
        for length in (5, 7, 9, 12):
            assert_same(
                trained(tcompile, layer, length), trained(torch, rotary_layer(torch), length)
            )
    assert rise["graphs_compiled"] == 4 and rise["fallbacks"] == 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("target", "dtype"), [("cpu", "float32"), ("sm_90", "bfloat16")])
def test_a_rotary_embedding_is_one_kernel_each_way(target, dtype):
    def rotate(x, turns):
        pairs = tcompile.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return tcompile.view_as_real(pairs * turns[:, None]).flatten(-2).to(x, copy=True)

    x = tcompile.zeros(64, 16, 8, 16, dtype=getattr(tcompile, dtype), requires_grad=True)
    report = tcompile.explain(rotate, x, rotary_layer(tcompile).turns, target=target)
    (graph,) = report.to_dict()["graphs"]
    assert (len(graph["forward"]), len(graph["backward"]), graph["saved_bytes"]) == (1, 1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_checkpoint_takes_a_complex_argument(reentrant, compiled):
    layer = tcompile.compile(
        rotary_layer(tcompile), fullgraph=True, backend="numpy", disable=not compiled
    )
    expected = trained(torch, rotary_layer(torch), 6)
    assert_same(trained(tcompile, layer, 6, reentrant=reentrant), expected)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_may_be_assigned(persistent):
    def names(xp):
        layer = xp.nn.Module()
        layer.turns = xp.nn.Buffer(rotary_layer(xp).turns, persistent=persistent)
        return list(layer.state_dict()), [name for name, _ in layer.named_buffers()]

    assert names(tcompile) == names(torch)


def test_a_compiled_call_sees_a_buffer_change():
    def steps(xp, wrap):
        layer = rotary_layer(xp)
        call = wrap(layer)
        results = [trained(xp, call, 4) for _ in range(2)]
        layer.turns *= 1j
        results.append(trained(xp, call, 4))
        layer.turns = layer.turns[3:] * 2
        return [*results, trained(xp, call, 4)]

    assert_same(steps(tcompile, tcompile.compile(backend="numpy")), steps(torch, lambda f: f))


@pytest.mark.filterwarnings("ignore:(?i).*complex")
@pytest.mark.parametrize("change", ["half()", "double()", "to('cpu')", "to(xp.bfloat16)"])
def test_a_module_converts_its_complex_buffer_as_in_pytorch(change):
    ours, theirs = (
        eval(f"m.{change}", {"m": rotary_layer(xp), "xp": xp}) for xp in (tcompile, torch)
    )
    assert_same(described(ours.turns), described(theirs.turns))


@pytest.mark.parametrize(
    ("writer", "reader"), [(torch, tcompile), (tcompile, torch), (tcompile, tcompile)]
)
def test_checkpoints_travel_both_ways(writer, reader):
    def contents(xp):
        z = rotary_layer(xp).turns * 3
        return [z[2:5].T, z.conj(), z[1, 1].to(xp.cdouble), z[:0], z.clone().requires_grad_()]

    source, file = rotary_layer(writer), io.BytesIO()
    source.turns *= 3
    writer.save([source.state_dict(), contents(writer), writer.complex64], file)
    file.seek(0)
    state, loaded, dtype = reader.load(file)
    assert_same(described(loaded), described(contents(torch)))
    assert dtype is reader.complex64 and loaded[-1].requires_grad
    layer = rotary_layer(reader)
    layer.load_state_dict(state)
    assert_same(described(layer.turns), described(source.turns))


def test_python_sees_a_tensor_of_complex_numbers():
    z, expected = rotary_layer(tcompile).turns, rotary_layer(torch).turns
    assert isinstance(z, tcompile.Tensor) and z.dtype is tcompile.cfloat and z.nbytes == 16 * 8 * 8
    for same in (z, copy.deepcopy(z), pickle.loads(pickle.dumps(z))):
        tcompile.testing.assert_close(same.data, z)
        assert tcompile.equal(same, z) and tcompile.allclose(same, z)
        np.testing.assert_allclose(np.asarray(same), expected.numpy(), atol=1e-6)
    assert not tcompile.equal(z, z.conj()) and not tcompile.allclose(z, z.conj())
    assert z[1, 1].item() == z.tolist()[1][1] == pytest.approx(expected[1, 1].item())


def test_a_rotary_embedding_on_a_gpu(library):
    layer, x = rotary_layer(tcompile).cuda(), normal(tcompile, 2, 4, 3, 16).cuda()
    expected = rotary_layer(torch)(normal(torch, 2, 4, 3, 16))
    assert layer.turns.is_cuda
    assert_same(tcompile.compile(layer, fullgraph=True)(x), expected)
    file = io.BytesIO()
    tcompile.save(layer.turns, file)
    file.seek(0)
    assert_same(described(torch.load(file, "cpu")), described(rotary_layer(torch).turns))
