"""The two levels of dispatch.

`op` wraps an operator: under `compile` its call goes on the tape, and otherwise its body runs. That
body calls `apply` for each primitive, which adds a node to the graph that is being traced, or else
computes the result with NumPy or on a GPU. Either way, autograd then records it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, Protocol, TypeVar

import numpy as np

from ..ir import primitives as P
from ..ir.dtypes import DType
from ..ir.layout import (
    CPU,
    META,
    Device,
    Meta,
    Shape,
    contiguous_strides,
    inverse,
    make_meta,
    pointwise_order,
    result_order,
    strides_in_order,
)
from ..ir.primitives import Kind, Primitive
from ..ir.sym import same
from ..runtime.ownership import OWN, references
from .state import changed_modes, state
from .storage import Promise, Storage
from .tensor import INFERENCE, Number, Operand, Tensor, View, ViewStep, counter_of, make_tensor

if TYPE_CHECKING:
    from ..autograd._internal import Node

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def op(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes an operator: one entry on a tape. Only operators may call `apply` and `write`.

    An operator depends on nothing but its arguments and the modes in `state`. It must accept
    symbolic sizes and numbers, which act as ints and floats but are instances of neither.
    """

    @functools.wraps(function)
    def operator(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        modes = state.__dict__  # each `state.x` would look up the thread
        if modes["lifter"] is not None:
            return modes["lifter"](operator, args, kwargs)
        if modes["tape"] is not None:
            return modes["tape"].record(operator, args, kwargs)
        outer = modes["operator"]
        modes["operator"] = outer or function.__name__
        try:
            if modes["autocast"] is not None and outer is None:
                args, kwargs = seams.autocast(function.__name__, args, kwargs)
            result: Any = function(*args, **kwargs)
        finally:
            modes["operator"] = outer
            if modes["gpu_work"] is not None and outer is None:
                modes["gpu_work"].run()
        if type(result) is Tensor and result._view and not (args and result is args[0]):
            _forget_unreachable_base(result)
        elif isinstance(result, tuple):
            for each in result:
                if type(each) is Tensor and each._view and not any(each is x for x in args):
                    _forget_unreachable_base(each)
        return result

    return operator


def _forget_unreachable_base(tensor: Tensor) -> None:
    """Make a view a plain tensor, if nothing else refers to its base.

    An operator that ends by viewing a temporary then returns no view, as most of PyTorch's do. For
    the others, see `ops/temporaries.py`.
    """
    assert tensor._view is not None
    base = tensor._view.base
    if references(base) - OWN == 1:  # the view
        tensor._view = None


# What a derivative is declared for: a primitive, or a function under `with_derivative`.
Differentiable = Primitive | Callable[..., Tensor]


class GpuDispatch(Protocol):
    """Eager primitives on a GPU. It is the module `capture/eager_gpu.py`."""

    def compute(
        self,
        primitive: Primitive,
        operands: Sequence[Operand],
        params: tuple[object, ...],
        layout: ResultLayout,
    ) -> Tensor: ...

    def write(self, destination: Tensor, source: Tensor) -> None: ...


class seams:
    """The functions that dispatch calls in packages that it may not import. They install them."""

    # Autograd: gives a result its history. It takes what ran, the result, operands and parameters.
    record: Callable[[Differentiable, Tensor, Sequence[Operand], tuple[object, ...]], None]
    # Forward mode: `push` takes the place of `record` under a transform, and is told whether to
    # record too. The others carry tangents through a function under `with_derivative`, and a write.
    push: Callable[[Differentiable, Tensor, Sequence[Operand], tuple[object, ...], bool], None]
    push_composite: Callable[[Callable[..., Tensor], Sequence[Operand], tuple[object, ...]], Tensor]
    push_write: Callable[[Tensor, Tensor], None]
    # `vmap`: a primitive, and a write, on batched tensors.
    batched: Callable[[Primitive, Sequence[Operand], tuple[object, ...], Device | None], Tensor]
    batched_write: Callable[[Tensor, Tensor], None]
    # Autocast: casts the arguments of the operator with this name.
    autocast: Callable[[str, tuple[object, ...], dict[str, Any]], tuple[Any, Any]]
    gpu: Callable[[], GpuDispatch]  # imported on first use
    # Told before a tensor is made on the CPU from no other. The command line may refuse its size.
    creating: Callable[[Meta], None] | None = None


@dataclass(slots=True)
class ResultLayout:
    """What follows for a primitive's result from its operands' metadata."""

    meta: Meta
    offset: int  # added by a view
    order: Shape | None  # of the dimensions in memory, unless that is their own
    direct: bool  # no half type is involved, so NumPy's function can be called as it is


class _Number(NamedTuple):
    """Stands for a Python number among the operands that a shape rule is given."""

    shape: Shape
    dtype: DType


def number_dtype(metas: Sequence[Meta | None]) -> DType:
    """The dtype of a Python number among operands with this metadata. Its own entry is None."""
    return [meta for meta in metas if meta is not None][-1].dtype.wide


def _mixed_devices(devices: set[Device]) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{' and '.join(sorted(map(str, devices), reverse=True))}! Move them with to()."
    )


def _with_ones_in_place(shape: Shape, order: Shape) -> Shape:
    """The same order of the elements, in which no dimension of size 1 has moved."""
    others = iter([dim for dim in order if not same(shape[dim], 1)])
    return tuple([dim if same(size, 1) else next(others) for dim, size in enumerate(shape)])


def infer(
    primitive: Primitive,
    metas: Sequence[Meta | None],
    params: tuple[Any, ...],
    device: Device | None,
) -> ResultLayout:
    """Work out the result's shape, dtype, device and strides, by PyTorch's rules."""
    tensors = [meta for meta in metas if meta is not None]
    # As in PyTorch, a CPU tensor with no dimensions may meet tensors from anywhere.
    devices = {meta.device for meta in tensors if meta.shape or meta.device is not CPU}
    if len(devices) > 1:
        raise _mixed_devices(devices)
    device = device or next(iter(devices), CPU)
    shape, dtype = primitive.infer([m or _Number((), number_dtype(metas)) for m in metas], *params)
    strides, offset, order = None, 0, None
    if primitive.strides is not None:
        strides, offset = primitive.strides(tensors[0].shape, tensors[0].strides, *params)
    elif primitive is P.Copy:
        (order,) = params
    elif primitive is P.Cast:
        order = result_order(shape, tensors)
    elif primitive.kind is Kind.POINTWISE:
        # In PyTorch a number is an operand, but not as the bound of `relu` or `clamp`.
        order = pointwise_order(shape, tensors if primitive in (P.Maximum, P.Minimum) else metas)
    if order is not None and order != tuple(range(len(shape))):
        strides = strides_in_order(shape, order)
        order = _with_ones_in_place(shape, order)
    order = None if order == tuple(range(len(shape))) else order
    direct = not dtype.is_half and not any(meta.dtype.is_half for meta in tensors)
    return ResultLayout(make_meta(shape, strides, dtype, device), offset, order, direct)


REMEMBERED = 20_000
_layouts: dict[tuple[object, ...], ResultLayout] = {}
_plain: set[Meta] = set()  # layouts that `apply_alike` may take


def _is_plain(meta: Meta) -> bool:
    native = meta.dtype.is_floating_point and not meta.dtype.is_half and meta.device is CPU
    return native and meta.shape != () and meta.strides == contiguous_strides(meta.shape)


def _is_static(metas: Sequence[Meta | None], params: tuple[Any, ...]) -> bool:
    """Whether there is surely no symbol among them."""
    values = [n for meta in metas if meta is not None for n in meta.shape + meta.strides]
    for param in params:
        values += param if type(param) is tuple else [param]
    return {int, float, bool, DType, type(None)}.issuperset(map(type, values))


def apply(
    primitive: Primitive, operands: Sequence[Operand], *params: object, device: Device | None = None
) -> Tensor:
    """Run a primitive, and let autograd record it. `device` is for those that have no operands."""
    key: list[Any] = [primitive, params, device]
    arrays: list[np.ndarray | Number | None] = []
    tracked, modes = False, state.__dict__
    tracer = modes["tracer"]
    for x in operands:
        if isinstance(x, Tensor):
            if x._view is not None:
                x._follow_base()
            key.append(x._meta)
            arrays.append(x._array)
            tracked = tracked or x._requires_grad
        else:
            key.append(None)
            arrays.append(x)
    is_static = not tracer or _is_static(key[3:], params)  # else inferring may add guards
    layout = _layouts.get(tuple(key)) if is_static else None
    if layout is None:
        if primitive.kind is Kind.BATCH or any([m and m.batch for m in key[3:]]):
            result = seams.batched(primitive, operands, params, device)
            differentiate(primitive, result, operands, params, tracked)
            return result
        layout = infer(primitive, key[3:], params, device)
        if is_static:
            if primitive.strides is None and layout.meta.numel * layout.meta.dtype.itemsize >> 63:
                raise RuntimeError(f"a {layout.meta} tensor would take 2^63 bytes or more")
            if len(_layouts) > REMEMBERED:  # no `BoundedDict`, since the two go together
                _layouts.clear()
                _plain.clear()
            _layouts[tuple(key)] = layout
            if _is_plain(layout.meta):
                _plain.add(layout.meta)
    if primitive.strides is not None:
        result = _view(primitive, operands[0], params, layout)  # type: ignore[arg-type]
        tracked = tracked and not result._flags & INFERENCE
    else:
        if tracer:
            result = tracer.compute(primitive, operands, params, layout)
        elif layout.meta.device is CPU:
            if not operands and seams.creating is not None:
                seams.creating(layout.meta)
            result = _compute(primitive, operands, arrays, params, layout)
        elif layout.meta.device is META:
            result = make_tensor(layout.meta, Storage(None))
        else:
            result = seams.gpu().compute(primitive, operands, params, layout)
        if modes["inference"]:
            result._flags = INFERENCE
    if modes["transforms"] is not None:
        differentiate(primitive, result, operands, params, tracked)
    elif tracked and modes["grad_enabled"] and layout.meta.dtype.is_floating_point:
        seams.record(primitive, result, operands, params)
    return result


def differentiate(
    key: Differentiable,
    result: Tensor,
    operands: Sequence[Operand],
    params: tuple[object, ...],
    tracked: bool,
) -> None:
    """Give a new result its history and its tangents. `tracked` is whether an operand requires grad."""
    tracked = tracked and state.grad_enabled and result._meta.dtype.is_floating_point
    tracked = tracked and not result._flags & INFERENCE
    if state.transforms is not None:
        seams.push(key, result, operands, params, tracked)
    elif tracked:
        seams.record(key, result, operands, params)


def apply_alike(primitive: Primitive, a: Tensor, b: object) -> Tensor | None:
    """A fast path of `apply` for eager arithmetic. Returns None where it does not serve.

    It takes contiguous float32 or float64 CPU tensors with the same metadata. `b` may be a float.
    """
    meta, array, modes = a._meta, a._array, state.__dict__
    other: float | np.ndarray | None
    if type(b) is float:
        other, tracked = b, a._requires_grad
    elif isinstance(b, Tensor) and b._meta is meta and b._view is None:
        other, tracked = b._array, a._requires_grad or b._requires_grad
    else:
        return None
    if (
        meta not in _plain
        or array is None
        or other is None
        or a._view is not None
        or modes["lifter"]
        or modes["transforms"]
    ):
        return None
    if modes["tape"] is not None or modes["tracer"] is not None or modes["inference"]:
        return None
    array = modes["quiet_numpy"].run(primitive.numpy, array, other)
    result = make_tensor(meta, Storage(array), 0, array)
    if tracked and modes["grad_enabled"]:
        seams.record(primitive, result, (a, b), ())
    return result


def _compute(
    primitive: Primitive,
    operands: Sequence[Operand],
    arrays: list[np.ndarray | Number | None],
    params: tuple[object, ...],
    layout: ResultLayout,
) -> Tensor:
    """Run a primitive with NumPy. `arrays` has None for a tensor whose array is not made yet."""
    meta, order = layout.meta, layout.order
    for array in arrays:
        if array is None:
            arrays = [x._numpy() if isinstance(x, Tensor) else x for x in operands]
            break
    if layout.direct:
        array = state.quiet_numpy.run(primitive.numpy, *arrays, *params)
        if type(array) is not np.ndarray or array.dtype is not meta.dtype.numpy:
            array = np.asarray(array, meta.dtype.numpy)
    else:
        array = state.quiet_numpy.run(primitive.evaluate, arrays, params, meta.dtype)
    if order is not None:
        array = np.ascontiguousarray(array.transpose(order)).transpose(inverse(order))
    elif not array.flags.c_contiguous:
        array = array.copy()
    return make_tensor(meta, Storage(array), 0, array)


def _view(
    primitive: Primitive, x: Tensor, params: tuple[object, ...], layout: ResultLayout
) -> Tensor:
    tracked = state.grad_enabled and not x._flags & INFERENCE
    result = make_view(x, layout.meta, layout.offset, ((primitive, params),), tracked)
    if state.tracer:
        steps = primitive.in_graph(x._meta.shape) if primitive.in_graph else ((primitive, params),)
        result._fake_steps = (*x._fake_steps, *steps)
    elif x._array is not None and primitive not in (P.Expand, P.Window):  # those are read-only
        result._array = primitive.numpy(x._array, *params)
    elif type(x._storage.owner) is Promise:
        x._storage.owner.work.note_view(primitive, x, params, result)
    return result


def make_view(
    x: Tensor, meta: Meta, offset: int, steps: tuple[ViewStep, ...], tracked: bool
) -> Tensor:
    """A view of `x` without history. `offset` counts from that of `x`."""
    result = make_tensor(meta, x._storage, x._offset + offset)
    result._flags, result._counter = x._flags, x._counter
    version = (x._counter or x._storage).version
    if x._view is None:
        result._view = View(x, (None, steps), x._grad_fn, version, tracked)
    else:
        base, earlier, history, _, was_tracked, locked = x._view
        result._view = View(
            base, (earlier, steps), history, version, tracked and was_tracked, locked
        )
    return result


def replay_view(x: Tensor, steps: Sequence[ViewStep]) -> Tensor:
    for primitive, params in steps:
        x = apply(primitive, (x,), *params)
    return x


def view_again(view: View) -> Tensor:
    """The same view, with a history that leads straight to the base's present one."""
    with changed_modes(grad_enabled=True, tape=None, operator=None):
        return replay_view(view.base, view.steps)


def _follow_base(tensor: Tensor) -> None:
    """Bring a view's history up to date, if its memory was changed in place since."""
    view = tensor._view
    if view is None or not view.tracked:
        return
    if view.history is view.base._grad_fn:
        # After a write that autograd did not record, too, the old edge means the old value.
        if (
            not tensor._requires_grad
            or view.version == (tensor._counter or tensor._storage).version
        ):
            return
        if view.locked or (state.tape is not None and tensor._pending is not None):
            return
    elif view.base._grad_fn is None:  # it was detached in place, which leaves its views as they are
        return
    if view.locked:
        raise RuntimeError(
            f"this view came from {view.locked.name}, and its base has since been changed in place, so "
            "its gradient would be wrong. clone() the view, or change the base out of place."
        )
    if state.tape is not None and (tensor._pending is not None or view.base._pending is not None):
        tensor._requires_grad, tensor._grad_fn = view.base._requires_grad, view.base._grad_fn
    else:
        fresh = view_again(view)
        set_history(tensor, fresh._grad_fn, fresh._output_nr)
    mark_up_to_date(tensor)


def mark_up_to_date(tensor: Tensor) -> None:
    """Note that a view's history fits the present state of its base."""
    view = tensor._view
    if view is not None:
        tensor._view = view._replace(history=view.base._grad_fn, version=counter_of(tensor).version)


Tensor._follow_base = _follow_base  # type: ignore[method-assign, assignment]


def set_history(tensor: Tensor, node: Node | None, output_nr: int) -> None:
    """Make `node` the tensor's grad_fn. A retained gradient follows the tensor; hooks stay behind."""
    if tensor._hooks is not None and tensor._grad_fn is not None and node is not None:
        tensor._grad_fn.hand_over_retained(tensor._output_nr, node, output_nr)
    tensor._grad_fn, tensor._output_nr, tensor._requires_grad = node, output_nr, node is not None


def check_writable(tensor: Tensor) -> None:
    meta = tensor._meta
    if tensor._flags & INFERENCE and not state.inference:
        raise RuntimeError(
            "a tensor made in inference mode cannot be changed in place outside it; clone() it"
        )
    repeats = 0 in meta.strides and any(s == 0 and n > 1 for n, s in zip(meta.shape, meta.strides))
    if repeats and 0 not in meta.shape:  # a symbolic size of 0 makes strides of 0 too
        raise RuntimeError(
            "this tensor's elements share memory, as after expand(), so it cannot be written to; clone() it"
        )


def count_write(tensor: Tensor, times: int = 1) -> None:
    """Raise the tensor's version, and warn its storage's readers. Call it before the write."""
    tensor._storage.before_write()
    (tensor._counter or tensor._storage).version += times


def write(destination: Tensor, source: Tensor) -> None:
    """Copy values of the same dtype in, broadcasting them. Autograd's side is in `autograd/_inplace.py`."""
    if destination._meta.batch or source._meta.batch:
        seams.batched_write(destination, source)
    else:
        write_values(destination, source)
    if state.transforms is not None:
        seams.push_write(destination, source)


def write_values(destination: Tensor, source: Tensor) -> None:
    """The part of `write` below `vmap` and forward mode."""
    check_writable(destination)
    device = source._meta.device
    if device is not destination._meta.device and (source._meta.shape or device is not CPU):
        raise _mixed_devices({destination._meta.device, device})
    count_write(destination)
    if state.tracer:
        state.tracer.write(destination, source)
    elif destination._meta.device is CPU:
        destination._numpy()[...] = source._numpy()
    elif destination._meta.device is not META:
        seams.gpu().write(destination, source)
