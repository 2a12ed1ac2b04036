"""Operators from `torch.library.custom_op`. Each call is a step of the plan, and its derivative is traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.triton import set_wrap_triton_enabled, triton_ops_to_kernels
from torch._subclasses import FakeTensorMode

from ..autograd import function as our_functions
from ..core.dispatch import count_write, op
from ..core.nested import leaves_of, mapped
from ..core.state import Autocast, changed_modes, state
from ..core.tensor import Tensor
from ..ir.layout import Device, Meta, make_meta
from ..library._internal import (
    Constant,
    OperatorCall,
    filled,
    gradients_of,
    outline_of,
    put_together,
    take_apart,
    tensors_of,
    with_tensors,
)
from .fake_trace import FakeTrace
from .functions import apply_function
from .names import their_constant
from .tensors import THEIR_DTYPES, meta_of

Interpret = Callable[[torch.fx.GraphModule, Sequence[Any]], Any]


def definition_of(target: object) -> CustomOpDef | None:
    """PyTorch's `CustomOpDef`, if the target is such an operator."""
    if not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return None
    return OPDEFS.get(getattr(target, "overloadpacket", target)._qualified_op_name)


def call_custom_op(
    interpret: Interpret, definition: CustomOpDef, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Record a custom operator's call on our tensors. It raises for what must run in PyTorch."""
    schema = definition._opoverload._schema
    _check_is_plain(definition, schema)
    args, kwargs = mapped(_all_arguments(schema, args, kwargs), their_constant)
    tensors = tensors_of((args, kwargs))
    with _faking():
        fakes = [_fake(x._meta, x._is_tracked) for x in tensors]
        fake_args, fake_kwargs = with_tensors((args, kwargs), fakes)
        if (body := _triton_body(definition)) is None:
            example, inside = definition(*fake_args, **fake_kwargs), None
        else:
            with FakeTrace(fakes) as trace:
                example = body(*fake_args, **fake_kwargs)
            inside = trace.module(_tensors_in(example))
    examples = _tensors_in(example)
    if len(examples) != sum(x is not None for x in leaves_of(example)):
        raise NotImplementedError("it returns something that is no tensor")

    def run(*given: Tensor) -> list[Tensor]:
        if inside is not None:
            return list(interpret(inside, given))
        return _record(definition, with_tensors((args, kwargs), given), examples)

    def shaped(results: Sequence[Tensor]) -> Any:
        remaining = iter(results)
        return mapped(example, lambda x: None if x is None else next(remaining))

    if not (state.grad_enabled and examples and any(x._is_tracked for x in tensors)):
        with changed_modes(grad_enabled=False):
            return shaped(run(*tensors))
    setup, backward, constant = _derivative(definition, args, fake_args, fake_kwargs, example)

    def forward(*given: Tensor) -> Any:
        results = run(*given)
        return results, interpret(setup, [*given, *results])

    marks = {"non_differentiable_idx": constant}
    return shaped(
        apply_function(
            our_functions, forward, lambda *x: tuple(interpret(backward, x)), tensors, marks
        )
    )


def _check_is_plain(definition: CustomOpDef, schema: torch.FunctionSchema) -> None:
    if any(result.alias_info for result in schema.returns):
        raise NotImplementedError("it returns one of its arguments")
    if state.autocast and any(definition._autocast_dtype.values()):
        raise NotImplementedError("it has a rule for autocast")
    if torch._higher_order_ops.effects.has_effects(definition._opoverload):
        raise NotImplementedError("it has effects")


def _all_arguments(
    schema: torch.FunctionSchema, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with the defaults filled in, as `setup_context` gets them."""
    given = dict(zip([x.name for x in schema.arguments], args)) | kwargs
    values = [(x, given.get(x.name, x.default_value)) for x in schema.arguments]
    positional = tuple([value for x, value in values if not x.kwarg_only])
    return positional, {x.name: value for x, value in values if x.kwarg_only}


def _triton_body(definition: CustomOpDef) -> Callable[..., Any] | None:
    """The function of a `triton_op`, unless some device has another."""
    if definition._qualname not in triton_ops_to_kernels or list(definition._backend_fns) != [None]:
        return None
    return inspect.getclosurevars(definition._init_fn).nonlocals.get("fn")


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [x for x in leaves_of(value) if isinstance(x, torch.Tensor)]


@contextmanager
def _autocast(wanted: Autocast | None) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in zip(Autocast._fields, wanted or (None, None)):
            if dtype or torch.is_autocast_enabled(kind):
                stack.enter_context(
                    torch.autocast(kind, dtype and THEIR_DTYPES[dtype], dtype is not None)
                )
        yield


@contextmanager
def _faking() -> Iterator[None]:
    with (
        FakeTensorMode(),
        torch.no_grad(),
        _autocast(state.autocast),
        set_wrap_triton_enabled(True),
    ):
        yield


def _their_device(device: Device) -> torch.device:
    return torch.device(str(device))


def _fake(meta: Meta, requires_grad: bool = False) -> torch.Tensor:
    dtype, device = THEIR_DTYPES[meta.dtype], _their_device(meta.device)
    fake = torch.empty_strided(meta.shape, meta.strides, dtype=dtype, device=device)
    return fake.requires_grad_(requires_grad)


def _derivative(
    definition: CustomOpDef,
    args: Sequence[Any],
    fake_args: Sequence[Any],
    fake_kwargs: dict[str, Any],
    example: Any,
) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule, list[int]]:
    """Trace a custom operator's `setup_context` and backward.

    It gives a graph from the arguments and results to what is saved, a graph from the gradients and
    the saved values to the arguments' gradients, and the places of the results that have no
    gradient.
    """
    if definition._backward_fn is None:
        raise NotImplementedError("it has no derivative, and an argument requires grad")
    fakes, examples = _tensors_in(fake_args), _tensors_in(example)
    ctx, outline = torch.autograd.function.FunctionCtx(), outline_of(args)
    ctx.needs_input_grad = filled(outline, [x.requires_grad for x in fakes], False)
    keywords = {"keyword_only_inputs": fake_kwargs} if fake_kwargs else {}
    with fakes[0].fake_mode, torch.no_grad(), set_wrap_triton_enabled(True):
        with _autocast(state.autocast), FakeTrace([*fakes, *examples]) as setup:
            if definition._setup_context_fn is not None:
                definition._setup_context_fn(ctx=ctx, inputs=fake_args, output=example, **keywords)
        ctx.saved_tensors = getattr(ctx, "to_save", ())
        grads = mapped(example, lambda x: None if x is None else x.new_empty(x.shape))
        with _autocast(None), FakeTrace(_tensors_in(grads), setup) as backward:
            result = definition._backward_fn(ctx, *grads if isinstance(grads, tuple) else [grads])
    backward_module = backward.module(gradients_of(definition._qualname, outline, result))
    constant = {id(x) for x in getattr(ctx, "non_differentiable", ())}
    places = [place for place, x in enumerate(examples) if id(x) in constant]
    return setup.module(backward.borrowed), backward_module, places


def _record(
    definition: CustomOpDef, arguments: Any, examples: Sequence[torch.Tensor]
) -> list[Tensor]:
    operator, (args, kwargs) = definition._opoverload, arguments
    parameters = sorted(operator._schema.arguments, key=lambda x: x.kwarg_only)
    owners = [
        x for x, value in zip(parameters, (*args, *kwargs.values())) for _ in tensors_of(value)
    ]
    written = tuple([n for n, x in enumerate(owners) if x.alias_info and x.alias_info.is_write])
    template, tensors, numbers = take_apart(arguments)
    call = _PytorchCall(definition._qualname, Constant(operator), template, written, state.autocast)
    layouts = [(x.shape, x.strides, x.dtype, x.device) for x in map(meta_of, examples)]
    return custom_operator(call, tensors, numbers, layouts)


@op
def custom_operator(
    call: OperatorCall, tensors: list[Tensor], numbers: list[Any], results: list[Any]
) -> list[Tensor]:
    """The operator that stands for a custom one on a tape. It is only ever traced."""
    for place in call.written:
        count_write(tensors[place])
    return call.trace(tensors, numbers, [make_meta(*layout) for layout in results])


custom_operator.runs_users_code = True  # type: ignore[attr-defined]


class _PytorchCall(OperatorCall):
    """A call of one of PyTorch's custom operators, on tensors made over a plan's memory."""

    def _run_at(
        self, given: Sequence[tuple[int, Meta]], wanted: Sequence[tuple[int, Meta]], numbers: Any
    ) -> None:
        lent = [_storage_at(*place) for place in given]
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._fill(
                    [_tensor_over(storage, meta) for storage, (_, meta) in zip(lent, given)],
                    [_tensor_over(_storage_at(*place), place[1]) for place in wanted],
                    numbers,
                )
        finally:
            for storage in lent:
                if torch._C._storage_Use_Count(storage._cdata) > 1:  # the operator has kept it
                    storage._swap_data_ptr_(storage.clone())

    def _fill(self, tensors: list[torch.Tensor], outputs: list[torch.Tensor], numbers: Any) -> None:
        args, kwargs = put_together(self.arguments, tensors, iter(numbers))
        versions = [x._version for x in tensors]
        with _autocast(self.autocast):
            results = _tensors_in(self.function.value(*args, **kwargs))
        self._check(
            outputs, results, [n for n, x in enumerate(tensors) if x._version > versions[n]]
        )
        for output, result in zip(outputs, results):
            output.copy_(result)


def _storage_at(address: int, meta: Meta) -> torch.UntypedStorage:
    nbytes = meta.span_bytes()
    return torch._C._construct_storage_from_data_pointer(
        address, _their_device(meta.device), nbytes
    )


def _tensor_over(storage: torch.UntypedStorage, meta: Meta) -> torch.Tensor:
    blank = torch.empty(0, dtype=THEIR_DTYPES[meta.dtype], device=storage.device)
    return blank.set_(storage, 0, meta.shape, meta.strides)
