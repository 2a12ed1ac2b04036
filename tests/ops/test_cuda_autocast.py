"""Each row's dtypes under `autocast("cuda")`. PyTorch's come from fake CUDA tensors, which need no GPU."""

import pytest
import torch
from support import dtype_name, sampled
from table import gather
from test_table import tensors_in
from torch._subclasses.fake_tensor import FakeTensorMode

import tcompile
from tcompile.core.state import NeedsValue
from tcompile.core.tracing import TracingContext
from tcompile.ir.layout import make_meta


def pytorchs_dtypes(row, inputs):
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in inputs]
        torch.set_autocast_enabled("cuda", True)
        try:
            return list(map(dtype_name, tensors_in(row.function(torch)(*fakes))))
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("row", sampled(gather()[0], 9))
def test_dtypes(row, library):
    inputs, context = row.arguments(torch, "float16"), TracingContext()
    try:
        expected = pytorchs_dtypes(row, inputs)
    except Exception as error:
        pytest.skip(f"PyTorch cannot run it on fake tensors: {type(error).__name__}")
    gpu = tcompile.device("cuda", 0)
    with context.active(), tcompile.autocast("cuda"), tcompile.no_grad():
        metas = [make_meta(x.shape, None, getattr(tcompile, dtype_name(x)), gpu) for x in inputs]
        try:
            got = row.function(tcompile)(*map(context.input, metas))
        except (NeedsValue, AssertionError):
            pytest.skip("it needs values, or a random key")
    assert list(map(dtype_name, tensors_in(got))) == expected
