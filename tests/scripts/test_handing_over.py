"""What tcompile leaves to PyTorch, and how it says so."""

import operator

import pytest
import torch
from support import LOOPBACK, assert_same

import tcompile

MODULES = """
    accelerator amp autograd autograd.functional autograd.graph autograd.profiler backends compiler
    cuda cuda.amp distributed distributions func linalg multiprocessing nn nn.functional nn.init nn.modules
    nn.parallel nn.utils optim profiler random serialization special testing utils utils.checkpoint
    utils.data
"""


@pytest.mark.parametrize("path", ["", *MODULES.split()])
def test_a_missing_name_points_to_the_back_end(path):
    module = operator.attrgetter(path)(tcompile) if path else tcompile
    assert not hasattr(module, "absent")
    with pytest.raises(AttributeError, match='backend="tcompile"'):
        _ = module.absent


def test_so_does_each_missing_method_of_a_tensor():
    x = tcompile.ones(1, 1)
    for name in dir(torch.Tensor):
        if name[0] != "_" and not hasattr(x, name):
            with pytest.raises(AttributeError, match='backend="tcompile"'):
                getattr(x, name)


def test_collectives_work_on_our_memory(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist = tcompile.distributed
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        x, parts = tcompile.arange(3.0).requires_grad_(), [tcompile.zeros(3)]
        assert dist.is_initialized() and dist.all_gather(parts, x * 2) is None
        assert parts[0].tolist() == [0, 2, 4]

        @tcompile.compile(backend="numpy")
        def gathered(x):
            into = tcompile.zeros(3)
            dist.all_to_all_single(into, x + 1, async_op=True).wait()
            return into * 2

        assert [gathered(x + n).tolist() for n in range(2)] == [[2, 4, 6], [4, 6, 8]]
    finally:
        dist.destroy_process_group()


def test_pytorchs_profiler_sees_our_ranges():
    profiler = tcompile.profiler

    @profiler.record_function("inner")
    def double(x):
        return x * 2

    compiled = tcompile.compile(double, fullgraph=True, backend="numpy")
    with profiler.profile(activities=[profiler.ProfilerActivity.CPU]) as recorded:
        for _ in range(2):
            with profiler.record_function("outer"):
                assert double(compiled(tcompile.ones(1))).item() == 4
    counts = {each.key: each.count for each in recorded.key_averages()}
    assert counts == {"outer": 2, "inner": 2}


def test_a_loader_takes_a_dataset_of_pytorchs_tensors():
    samples = torch.utils.data.TensorDataset(torch.randn(4, 3), torch.arange(4))
    for size in (2, None):
        got, expected = (list(xp.utils.data.DataLoader(samples, size)) for xp in (tcompile, torch))
        assert all(isinstance(x, tcompile.Tensor) for batch in got for x in batch)
        assert_same(got, expected)
