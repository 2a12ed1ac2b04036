"""The two levels of dispatch: an operator may go on a tape, and a primitive may go into a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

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
from ..runtime.ownership import other_holders
from .state import changed_modes, state
from .storage import Promise, Storage
from .tensor import INFERENCE, Tensor, View, ViewStep, counter_of, make_tensor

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


def _forget_unreachable_base(tensor: Any) -> None:
    """An operator that ends by viewing a temporary returns a plain tensor, as most of PyTorch's do.
    For the others, see `ops/temporaries.py`."""
    base = tensor._view.base
    if other_holders(base) == 1:  # the view
        tensor._view = None


class seams:
    """Autograd installs its hooks here, and so do `vmap`, autocast and eager operators on a GPU."""

    record: Callable[[Any, Tensor, Sequence[Any], tuple[Any, ...]], None]
    # In place of `record` while there are transforms. It is told whether to record, too.
    push: Callable[[Any, Tensor, Sequence[Any], tuple[Any, ...], bool], None]
    push_composite: Callable[[Callable[..., Tensor], Sequence[Any], tuple[Any, ...]], Tensor]
    push_write: Callable[[Tensor, Tensor], None]
    batched: Callable[[Primitive, Sequence[Any], tuple[Any, ...], Device | None], Tensor]
    batched_write: Callable[[Tensor, Tensor], None]
    autocast: Callable[[str, Any, Any], tuple[Any, Any]]
    gpu: Callable[[], Any]  # gives the module with `compute` and `write`, which is imported late
    # Told before a tensor is made on the CPU from no other. The command line may refuse its size.
    creating: Callable[[Meta], None] | None = None


@dataclass(slots=True)
class ResultLayout:
    meta: Meta
    offset: int  # added by a view
    order: Shape | None  # of the dimensions in memory, unless that is their own
    direct: bool  # NumPy's function needs no help with half types


class _Number(NamedTuple):
    shape: Shape
    dtype: DType


def number_dtype(metas: Sequence[Meta | None]) -> DType:
    """What a Python number among these operands counts as."""
    return [meta for meta in metas if meta is not None][-1].dtype.wide


def _mixed(devices: set[Device]) -> RuntimeError:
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
    tensors = [meta for meta in metas if meta is not None]
    # As in PyTorch, a CPU tensor with no dimensions may meet tensors from anywhere.
    devices = {meta.device for meta in tensors if meta.shape or meta.device is not CPU}
    if len(devices) > 1:
        raise _mixed(devices)
    device = device or next(iter(devices), CPU)
    shape, dtype = primitive.infer([m or _Number((), number_dtype(metas)) for m in metas], *params)
    strides, offset, order = None, 0, None
    if primitive.strides is not None:
        strides, offset = primitive.strides(tensors[0].shape, tensors[0].strides, *params)
    elif primitive is P.Copy:
        order = params[0]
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
_outcomes: dict[tuple[Any, ...], ResultLayout] = {}
_plain: set[Meta] = set()


def _is_plain(meta: Meta) -> bool:
    native = meta.dtype.is_floating_point and not meta.dtype.is_half and meta.device is CPU
    return native and meta.shape != () and meta.strides == contiguous_strides(meta.shape)


def _is_static(metas: Sequence[Any], params: tuple[Any, ...]) -> bool:
    """Whether there is surely no symbol among them."""
    values = [n for meta in metas if meta is not None for n in meta.shape + meta.strides]
    for param in params:
        values += param if type(param) is tuple else [param]
    return {int, float, bool, DType, type(None)}.issuperset(map(type, values))


def apply(
    primitive: Primitive, operands: Sequence[Any], *params: Any, device: Device | None = None
) -> Tensor:
    """Run a primitive, and let autograd record it. `device` is for those that have no operands."""
    key: list[Any] = [primitive, params, device]
    arrays, tracked, modes = [], False, state.__dict__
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
    outcome = _outcomes.get(tuple(key)) if is_static else None
    if outcome is None:
        if primitive.kind is Kind.BATCH or any([m and m.batch for m in key[3:]]):
            result = seams.batched(primitive, operands, params, device)
            differentiate(primitive, result, operands, params, tracked)
            return result
        outcome = infer(primitive, key[3:], params, device)
        if is_static:
            if primitive.strides is None and outcome.meta.numel * outcome.meta.dtype.itemsize >> 63:
                raise RuntimeError(f"a {outcome.meta} tensor would take 2^63 bytes or more")
            if len(_outcomes) > REMEMBERED:
                _outcomes.clear()
                _plain.clear()
            _outcomes[tuple(key)] = outcome
            if _is_plain(outcome.meta):
                _plain.add(outcome.meta)
    if primitive.strides is not None:
        result = _view(primitive, operands[0], params, outcome)
        tracked = tracked and not result._flags & INFERENCE
    else:
        if tracer:
            result = tracer.compute(primitive, operands, params, outcome)
        elif outcome.meta.device is CPU:
            if not operands and seams.creating is not None:
                seams.creating(outcome.meta)
            result = _compute(primitive, operands, arrays, params, outcome)
        elif outcome.meta.device is META:
            result = make_tensor(outcome.meta, Storage(None))
        else:
            result = seams.gpu().compute(primitive, operands, params, outcome)
        if modes["inference"]:
            result._flags = INFERENCE
    if modes["transforms"] is not None:
        differentiate(primitive, result, operands, params, tracked)
    elif tracked and modes["grad_enabled"] and outcome.meta.dtype.is_floating_point:
        seams.record(primitive, result, operands, params)
    return result


def differentiate(
    key: Any, result: Tensor, operands: Sequence[Any], params: tuple[Any, ...], tracked: bool
) -> None:
    """Give a new result its history and its tangents. `tracked` is whether an operand requires grad."""
    tracked = tracked and state.grad_enabled and result._meta.dtype.is_floating_point
    tracked = tracked and not result._flags & INFERENCE
    if state.transforms is not None:
        seams.push(key, result, operands, params, tracked)
    elif tracked:
        seams.record(key, result, operands, params)


def apply_alike(primitive: Primitive, a: Tensor, b: Any) -> Tensor | None:
    """A short cut for arithmetic that is NumPy's ufunc and no more, or None where it is not.

    That takes eager floats in one plain layout, which the result shares. `b` may be a float.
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
    operands: Sequence[Any],
    arrays: list[Any],
    params: tuple[Any, ...],
    outcome: ResultLayout,
) -> Tensor:
    meta, order = outcome.meta, outcome.order
    for array in arrays:
        if array is None:
            arrays = [x._numpy() if isinstance(x, Tensor) else x for x in operands]
            break
    if outcome.direct:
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
    primitive: Primitive, x: Tensor, params: tuple[Any, ...], outcome: ResultLayout
) -> Tensor:
    tracked = state.grad_enabled and not x._flags & INFERENCE
    result = make_view(x, outcome.meta, outcome.offset, ((primitive, params),), tracked)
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
    """Call this before the memory changes."""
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
    check_writable(destination)
    device = source._meta.device
    if device is not destination._meta.device and (source._meta.shape or device is not CPU):
        raise _mixed({destination._meta.device, device})
    count_write(destination)
    if state.tracer:
        state.tracer.write(destination, source)
    elif destination._meta.device is CPU:
        destination._numpy()[...] = source._numpy()
    elif destination._meta.device is not META:
        seams.gpu().write(destination, source)
