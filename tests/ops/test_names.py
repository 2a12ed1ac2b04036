"""The names that tcompile has, and what it says of those that it lacks."""

import pickle

import pytest
import torch
from operators_page import PAGE, page
from support import dtype_name

import tcompile


def test_the_page_of_operators_is_current():
    assert PAGE.read_text() == page(), "run: python tests/ops/operators_page.py"


@pytest.mark.parametrize(
    "owner, name",
    [
        (tcompile, "fft"),
        (tcompile.linalg, "svd"),
        (tcompile.special, "zeta"),
        (tcompile.ones(1), "to_sparse"),
    ],
    ids=["top", "linalg", "special", "Tensor"],
)
def test_a_missing_name_points_to_the_page(owner, name):
    assert not hasattr(owner, name)
    with pytest.raises(AttributeError, match=rf"'{name}'.*docs/operators\.md"):
        getattr(owner, name)


def test_a_tensor_can_still_be_given_an_attribute_of_a_missing_name():
    x = tcompile.ones(1)
    x.names = ["a"]
    assert x.names == ["a"]


def test_functions_pickle_by_their_public_names():
    layers = [value for value in vars(tcompile.nn.functional).values() if callable(value)]
    layers.remove(tcompile.nn.functional.__getattr__)
    for function in (tcompile.arcsin, tcompile.linalg.norm, tcompile.FloatTensor, *layers):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_script_may_set_pytorchs_switches(monkeypatch):
    monkeypatch.setattr(tcompile.backends.cudnn, "benchmark", True)
    tcompile.set_float32_matmul_precision("high")
    assert tcompile.backends.cuda.matmul.allow_tf32 and not tcompile.backends.mps.is_available()
    tcompile.set_float32_matmul_precision("highest")
    with pytest.raises(ValueError, match="low"):
        tcompile.set_float32_matmul_precision("low")
    assert tcompile.get_float32_matmul_precision() == "highest"


def test_a_list_where_a_tensor_belongs_is_named():
    with pytest.raises(TypeError, match=r"flatten\(\) expected a tensor, not list"):
        tcompile.flatten([1.0])


@pytest.mark.parametrize(
    "code",
    [
        "torch.einsum('ij,jk', x, x)",
        "torch.einsum('ij,ij->ij', x, x)",
        "x.addmm(x, h)",
        "x.baddbmm(x[None], x[None])",
        "h.prod()",
        "h.trace()",
        "h.quantile(0.5)",
        "torch.cdist(h, h)",
        "h.sum()",
        "x.mv(x[0])",
        "h[0].dot(h[0])",
        "torch.tensordot(x, x)",
        "torch.inner(x, x)",
        "h.index_copy(0, torch.arange(3), x)",
        "torch.cat([h, x])",
    ],
)
def test_dtypes_under_autocast(code):
    def dtype(library):
        x = library.ones(3, 3)
        with library.autocast("cpu"):
            return dtype_name(eval(code, {"torch": library, "x": x, "h": x.bfloat16()}))

    assert dtype(tcompile) == dtype(torch)


def test_data_may_move_along_its_own_memory_under_compile():
    ring = tcompile.arange(4.0)
    window = ring[:2]

    @tcompile.compile(backend="numpy")
    def advance():
        window.data = ring[2:]
        return window * 1

    assert advance().tolist() == window.tolist() == [2, 3]


@pytest.mark.parametrize(
    "statement",
    [
        "import {}.backends.cudnn as cudnn; cudnn.benchmark",
        "from {}.distributions.categorical import Categorical",
        "from {}.nn.utils.clip_grad import clip_grad_norm_",
        "from {}.nn.utils.weight_norm import weight_norm",
        "from {}.optim.adamw import AdamW",
        "from {}.utils.hooks import RemovableHandle",
    ],
)
def test_imports_by_pytorchs_paths(statement):
    for library in ("torch", "tcompile"):
        exec(statement.format(library), {})
    assert callable(tcompile.nn.utils.weight_norm)


def test_a_subclass_that_would_intercept_operators_is_refused():
    with pytest.raises(NotImplementedError, match="__torch_function__"):
        type("Logged", (tcompile.Tensor,), {"__torch_function__": print})


def test_more_bytes_than_an_address_can_count_are_refused():
    with pytest.raises(RuntimeError, match="bytes"):
        tcompile.empty(2**62)
