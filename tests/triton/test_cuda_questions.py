"""Asking about GPUs costs nothing on them, and memory shared with others keeps its order."""

import ctypes
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from gpus import simulating
from simulated_gpu.library import Library

import tcompile as tc
from tcompile.nn.parallel import DistributedDataParallel, _reducer
from tcompile.ops import exchange, nvtx
from tcompile.runtime.cuda import driver, inventory


class Nvml:
    """Stands in for libnvidia-ml. A result goes where a `byref` points."""

    def __init__(self, *capabilities):
        self.capabilities, self.users = capabilities, 0

    def nvmlInit_v2(self):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.capabilities)

    def nvmlSystemGetCudaDriverVersion(self, version):
        version._obj.value = 12080

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        handle._obj.value = index + 1

    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value, minor._obj.value = self.capabilities[handle.value - 1]


def with_nvml(monkeypatch, *capabilities):
    nvml = Nvml(*capabilities)
    monkeypatch.setattr(inventory, "machine", lambda: inventory.ask_nvml(nvml))
    monkeypatch.setattr(driver, "system_driver", lambda: pytest.fail("the driver was started"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return nvml


def test_counting_seeding_and_autocast_do_not_start_the_driver(library):
    with pytest.MonkeyPatch.context() as patch:
        nvml = with_nvml(patch, (9, 0), (7, 5), (8, 0))
        assert (tc.cuda.device_count(), tc.version.cuda, tc.cuda.memory_allocated()) == (
            3,
            "12.8",
            0,
        )
        assert tc.accelerator.current_accelerator() is tc.device("cuda")
        tc.cuda.manual_seed_all(4)
        with tc.autocast("cuda"), tc.autocast("cuda", enabled=False):
            assert tc.amp.GradScaler().is_enabled() and tc.initial_seed() == 4
        for visible, count in {"": 0, "-1": 0, "2,0": 2, "1,3,0": 1}.items():
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
            assert tc.cuda.device_count() == count
        patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937")
        assert inventory.count_without_driver() is None and nvml.users == 0
        with_nvml(patch, (7, 0))
        assert tc.cuda.device_count() == 0


def test_listing_gpus_takes_no_memory_on_them(library):
    tc.cuda.set_device(0)
    with tc.cuda.device(1):
        tc.cuda.init()
    for index in range(tc.cuda.device_count()):
        assert tc.cuda.get_device_name(index) == tc.cuda.get_device_properties(index).name
        assert tc.cuda.memory_allocated(index) == tc.cuda.current_device() == 0
    assert tc.cuda.get_arch_list() == ["sm_80"] and tc.version.cuda == "12.4"
    assert library.calls["cuDevicePrimaryCtxRetain"] == 1


def test_a_gpu_that_is_too_old_is_described_and_not_available():
    with simulating(Library(capability=(7, 5)), {}):
        assert not (tc.cuda.is_available() or tc.cuda.is_bf16_supported() or tc.cuda.device_count())
        assert tc.cuda.get_device_capability() == (7, 5)
        with pytest.raises(RuntimeError, match=r"8\.0 is needed"):
            tc.cuda.init()


def test_autocast_to_float32_raises_half_operands(cuda):
    x = tc.tensor([[1.0, 2.0]], device="cuda")
    with tc.autocast("cuda", tc.float32):
        y = x.bfloat16() @ x.T
    assert (y.dtype, y.item()) == (tc.float32, 5)


def test_a_share_of_the_memory_is_a_limit(library):
    tc.cuda.set_per_process_memory_fraction(2.0**-12)  # one page of large blocks
    tc.ones(64).cuda()
    kept = tc.ones(2**15).cuda()  # once the cache has given way
    with pytest.raises(tc.OutOfMemoryError, match="allows 262,144"):
        tc.ones(2**16).cuda()
    tc.cuda.reset_max_memory_allocated()
    assert tc.cuda.max_memory_allocated() == kept.nbytes and "131,072" in tc.cuda.memory_summary()


def test_typed_tensors_and_handles(library):
    x = tc.cuda.LongTensor([1, 2])
    assert (x.device, x.tolist()) == (tc.device("cuda", 0), [1, 2])
    assert isinstance(x, tc.cuda.LongTensor) and not isinstance(x, tc.LongTensor)
    assert tc.ones(1).type(tc.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
    with tc.cuda.Stream(1) as stream:
        assert (stream.device_index, stream.__cuda_stream__()) == (1, (0, stream.cuda_stream))
        assert tc.cuda.Event().cuda_event == 0 != stream.record_event().cuda_event
        assert not tc.cuda.is_current_stream_capturing()
        library._objects[stream.cuda_stream].is_capturing = True
        assert tc.cuda.is_current_stream_capturing()


def test_ranges_break_a_graph_only_for_a_profiler(monkeypatch):
    def function(x):
        with tc.cuda.nvtx.range("step {}", 3):
            return x + 1

    compiled = tc.compile(function, backend="numpy", fullgraph=True)
    assert compiled(tc.ones(())) == compiled(tc.ones(())) == 2
    profiler = Mock()
    monkeypatch.setattr(nvtx, "_is_profiled", True)
    monkeypatch.setattr(nvtx, "_library", lambda: profiler)
    tc.compile(function, backend="numpy")(tc.ones(()))
    assert profiler.mock_calls == [("nvtxRangePushA", (b"step 3",), {}), ("nvtxRangePop", (), {})]


def test_managed_memory_is_a_gpus_and_its_producer_gets_our_stream(library):
    x, streams = tc.tensor([1.0, 2.0]).cuda(), []

    def managed(stream=None, **options):
        streams.append(stream)
        capsule = x.__dlpack__(stream=stream, **options)
        exchange._header(capsule).device_type = 13
        return capsule

    source = SimpleNamespace(__dlpack__=managed, __dlpack_device__=lambda: (13, 0))
    with tc.cuda.Stream() as side:
        y = tc.from_dlpack(source)
    assert (streams, y.is_cuda, y.tolist()) == ([side.cuda_stream], True, [1, 2])


def test_dlpack_copies_to_another_device_and_says_so(library):
    def is_copy(x, **options):
        capsule = x.__dlpack__(max_version=(1, 0), **options)
        start = exchange._capsule_pointer(capsule, b"dltensor_versioned")
        return ctypes.c_uint64.from_address(start + 24).value == 2

    x = tc.tensor([1.0, 2.0]).cuda()
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    assert is_copy(x, dl_device=(1, 0)) and is_copy(x.cpu(), copy=True) and not is_copy(x)
    with pytest.raises(BufferError):
        x.__dlpack__(dl_device=(1, 0), copy=False)


class FakePytorch:
    """One rank under NCCL. Like PyTorch, it lends and gathers only on its own current GPU."""

    def __init__(self):
        self.current, self.log = 0, []
        self.cuda = self.distributed = owner = self

        class Tensor:
            def __init__(self, source):
                self.x = tc.from_dlpack(source.__dlpack__())
                self.__dlpack_device__ = self.x.__dlpack_device__

            def __dlpack__(self, **options):
                if owner.current != self.x.get_device():
                    raise BufferError("not the current GPU")
                owner.log.append("our stream waits")
                return self.x.__dlpack__(**options)

            def __getitem__(self, part):
                return 1

            def __setitem__(self, part, mean):
                assert mean == 1

        self.Tensor = self.from_dlpack = Tensor

    @contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def get_world_size(self, group):
        return 1

    def all_gather_object(self, everyone, own, group):
        self.log.append(f"gather on {self.current}")

    def broadcast(self, tensor, **options):
        self.log.append("broadcast")

    def all_reduce(self, tensor, **options):
        self.log.append("reduce")
        return SimpleNamespace(wait=lambda: None)


def test_data_parallelism_on_the_second_gpu(library, monkeypatch):
    pytorch = FakePytorch()
    for name in ("torch", "torch.distributed"):
        monkeypatch.setitem(sys.modules, name, pytorch)
    with tc.cuda.device(1):
        layer = tc.nn.Linear(1, 1, bias=False).cuda()
        DistributedDataParallel(layer, device_ids=[tc.device("cuda")])
    bucket = _reducer._Bucket([layer.weight])
    bucket.send(None)
    bucket.send(None)
    sending = ["reduce", "our stream waits", "reduce"]
    assert pytorch.log == ["gather on 1", "broadcast", "our stream waits", *sending]
    assert pytorch.current == 0
