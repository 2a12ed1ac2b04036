"""A call of a custom operator as a step of a plan. It is the user's Python, on tensors over the
plan's memory, and its results are copied into that."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..aot.recording import Opaque, Template, tensors_in
from ..core.state import Autocast, changed_modes
from ..core.storage import Storage
from ..core.tensor import Tensor, make_tensor
from ..ir.layout import CPU, Device, Meta, make_meta, memory_order, strides_in_order
from ..runtime import devices
from ..runtime.memory import bytes_at
from ._arguments import Constant, put_together
from ._steps import trace_call


class UnlikeItsFake(RuntimeError):
    """An operator's results have other shapes or dtypes than the plan has room for."""


@dataclass(frozen=True)
class OperatorCall(Opaque):
    """A call of a custom operator, without its tensors and its numbers."""

    is_kernel: ClassVar[bool] = False

    name: str
    function: Constant
    arguments: Template  # of (args, kwargs)
    written: tuple[int, ...]  # places among the tensors
    autocast: Autocast | None

    def trace(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], examples: Sequence[Meta]
    ) -> list[Tensor]:
        """Add the call to the graph. Its fake results are like the examples, but have no gaps."""
        results = [
            make_meta(
                x.shape, strides_in_order(x.shape, memory_order(x.shape, [x])), x.dtype, x.device
            )
            for x in examples
        ]
        metas = [*(x._meta for x in tensors), *results]
        layouts = tuple((x.shape, x.strides, x.dtype, x.device) for x in metas)
        return trace_call(self, tensors, (len(tensors), layouts, *numbers), self.written, results)

    def run(self, device: Device, pointers: Sequence[int], numbers: Any) -> None:
        count, layouts, *rest = numbers
        metas = [make_meta(*layout) for layout in layouts]
        # A plan keeps all its values on one device, wherever eager has them.
        copies = {
            n: devices.copied(meta.device, device, pointers[n], meta.span_bytes())
            for n, meta in enumerate(metas)
            if meta.device is not device
        }
        places = [
            (copies[n].address if n in copies else pointers[n], x) for n, x in enumerate(metas)
        ]
        self._run_at(places[:count], places[count:], rest)
        for n, copy in copies.items():
            if n in self.written or n >= count:
                devices.copy(
                    device, pointers[n], metas[n].device, copy.address, metas[n].span_bytes()
                )

    def _run_at(
        self,
        given: Sequence[tuple[int, Meta]],
        wanted: Sequence[tuple[int, Meta]],
        numbers: Sequence[object],
    ) -> None:
        """Call the operator on tensors at the `given` addresses, and copy its results to the `wanted`."""
        loan = _Loan()
        tensors, still_lent = [_tensor_at(*place, loan) for place in given], weakref.ref(loan)
        with changed_modes(
            tape=None, operator=None, grad_enabled=False, inference=False, transforms=None
        ):
            self._fill(tensors, [_tensor_at(*place, _Loan()) for place in wanted], numbers)
        del tensors, loan
        if still_lent() is not None:
            gc.collect()
        if still_lent() is not None:
            raise RuntimeError(
                f"{self.name} keeps an argument after it returns. Under compile that memory is used "
                "again, so keep a clone()."
            )

    def _fill(self, tensors: list[Tensor], outputs: list[Tensor], numbers: Any) -> None:
        args, kwargs = put_together(self.arguments, tensors, iter(numbers))
        with changed_modes(autocast=self.autocast):
            results = tensors_in(self.function.value(*args, **kwargs))
        self._check(outputs, results, [n for n, x in enumerate(tensors) if x._storage.version])
        for output, result in zip(outputs, results):
            output.copy_(result)

    def _check(
        self, outputs: Sequence[Any], results: Sequence[Any], changed: Collection[int]
    ) -> None:
        """Raise if the results are unlike the fake's, or it has changed an argument unannounced.

        The tensors may be PyTorch's. `changed` are places among the arguments.
        """
        promised, found = ([(x.dtype, list(x.shape)) for x in each] for each in (outputs, results))
        if promised != found:
            raise UnlikeItsFake(f"{self.name} returned {found}, and its fake returned {promised}")
        if not set(changed).issubset(self.written):
            raise RuntimeError(f"{self.name} changes an argument that is not in its mutates_args")


class _Loan:
    """A token that lives as long as any tensor or array over the memory that was lent."""


def _tensor_at(address: int, meta: Meta, loan: _Loan) -> Tensor:
    if meta.device is CPU:
        return make_tensor(meta, Storage(bytes_at(address, meta.span_bytes(), loan), address))
    from ..runtime.cuda.memory import ForeignBlock  # only GPUs need it

    block = ForeignBlock(devices.gpu_of(meta.device), address, meta.span_bytes(), loan)
    return make_tensor(meta, Storage(block, address))
