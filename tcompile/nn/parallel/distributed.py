"""Data parallelism for modules of tcompile's own tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...core.state import graph_break, state
from ...core.tensor import Tensor
from ...ir.layout import Device
from ...ops.arguments import DeviceLike, device_of
from ...ops.complex import view_as_real
from ...ops.exchange import current_in_pytorch, from_dlpack
from ...ops.shape import cat
from .._module import CompiledModule, Module
from ._reducer import Reducer, in_buckets, parts_of, signature

__all__ = ["DistributedDataParallel"]


def _pytorch() -> Any:
    try:
        import torch.distributed
    except ImportError as error:
        raise ImportError(
            "DistributedDataParallel communicates through torch.distributed: "
            "pip install 'tcompile[torch]'"
        ) from error
    return torch


class DistributedDataParallel(Module):
    """Each process runs the module on its own data, and `backward` leaves all the mean gradient.

    Unused parameters are always found, at no cost, and `static_graph` only promises what is not
    needed. Compiling this module compiles the one inside.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Device | str | int] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        *,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(
                f"expected a tcompile.nn.Module, not {type(module).__name__}; for one of PyTorch's, "
                "use torch.nn.parallel.DistributedDataParallel"
            )
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError(
                "the module has no parameter that requires grad, so nothing to reduce"
            )
        if gradient_as_bucket_view:
            raise NotImplementedError("gradient_as_bucket_view is not supported")
        self._device = _device_among(device_ids or [], output_device, module)
        self.module, self.device_ids, self.dim = module, device_ids, dim
        self.process_group, self.broadcast_buffers = process_group, broadcast_buffers
        self.bucket_bytes_cap = (25 if bucket_cap_mb is None else bucket_cap_mb) * 2**20
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._reducer: Reducer | None = None
        _pytorch().distributed.get_world_size(process_group)  # raises if there is no group yet
        if init_sync:
            tensors = self._shared(module.named_parameters())
            tensors += self._shared(module.named_buffers()) if broadcast_buffers else []
            self._check_alike(tensors)
            self._broadcast(tensors)

    def _shared(self, named: Iterable[tuple[str, Tensor]]) -> list[Tensor]:
        """The tensors to keep alike between processes. A complex one comes as its pairs."""
        ignored = getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())
        return [view_as_real(x) if x.is_complex() else x for n, x in named if n not in ignored]

    def _check_alike(self, tensors: list[Tensor]) -> None:
        distributed = _pytorch().distributed
        own = [(repr(x._meta), x.requires_grad) for x in tensors]
        everyone = [None] * distributed.get_world_size(self.process_group)
        with current_in_pytorch(tensors[0].device):  # where NCCL puts the pickles
            distributed.all_gather_object(everyone, own, self.process_group)
        for rank, other in enumerate(everyone):
            if other != everyone[0]:
                raise RuntimeError(f"ranks 0 and {rank} have different parameters or buffers")

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        torch, group = _pytorch(), self.process_group
        for bucket in in_buckets(tensors, self.bucket_bytes_cap):
            with current_in_pytorch(bucket[0].device):
                flat = torch.from_dlpack(cat([x.detach().reshape(-1) for x in bucket]))
                torch.distributed.broadcast(flat, group=group, group_src=0)
            for x, part in zip(bucket, parts_of(from_dlpack(flat), bucket)):
                x.data.copy_(part)  # an earlier forward may have saved it

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The backward of a forward in this block only adds to the process's own gradients."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.module, args, kwargs)

    def _run(self, module: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        graph_break("DistributedDataParallel communicates; compile it, or the module inside it")
        if self.broadcast_buffers and self.require_forward_param_sync:
            self._broadcast(self._shared(self.module.named_buffers()))
        self.require_forward_param_sync = state.grad_enabled and self.require_backward_grad_sync
        if state.grad_enabled:
            reducer = self._current_reducer()
            reducer.expected = reducer.expected + 1 if self.require_backward_grad_sync else 0
        if self._device is not None:
            args, kwargs = _moved((args, kwargs), self._device)
        return module(*args, **kwargs)

    def _current_reducer(self) -> Reducer:
        """Parameters may have been frozen, thawed or converted since the last step."""
        parameters = [x for x in self._shared(self.module.named_parameters()) if x.requires_grad]
        if self._reducer is None or self._reducer.signature != signature(parameters):
            if self._reducer is not None:
                self._reducer.remove()
            self._reducer = Reducer(parameters, self.process_group, self.bucket_bytes_cap)
        return self._reducer

    def _with_compiled_call(self, call: Callable[..., Any], again: Callable[..., Any]) -> Module:
        inside = again(self.module)

        def run(*args: object, **kwargs: object) -> Any:
            has_hooks = vars(self).get("_intercepted")
            return call(*args, **kwargs) if has_hooks else self._run(inside, args, kwargs)

        return CompiledModule(self, run, again)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other parameters, and so makes its own reducer."""
        return super().__getstate__() | {"_reducer": None}


def _device_among(
    device_ids: Sequence[Device | str | int], output_device: DeviceLike, module: Module
) -> Device | None:
    """The device that the inputs are moved to, if any."""
    if len(device_ids) > 1:
        raise ValueError("device_ids holds at most one device: start a process for each")
    named = [*device_ids, *([] if output_device is None else [output_device])]
    devices = {Device("cuda", each) if isinstance(each, int) else Device(each) for each in named}
    devices = {device_of(each) if each is Device("cuda") else each for each in devices}
    if devices and len(devices | {x.device for x in module.parameters()}) > 1:
        raise ValueError("device_ids and output_device must name the device that the module is on")
    return devices.pop() if device_ids else None


def _moved(value: object, device: Device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_moved(item, device) for item in value])
    if type(value) is dict:
        return {name: _moved(item, device) for name, item in value.items()}
    return value
