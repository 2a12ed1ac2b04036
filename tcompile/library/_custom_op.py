"""`custom_op`: a function that the compiler calls and does not look into."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from ..autograd._internal import tangents_of_arguments
from ..autograd.function import Function, FunctionCtx
from ..core.dispatch import count_write, op
from ..core.nested import leaves_of
from ..core.state import NeedsValue, changed_modes, state
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ir.layout import META, Device
from ._arguments import Constant, put_together, take_apart
from ._lists import filled, gradients_of, outline_of, tensors_of, with_tensors
from ._operator_call import OperatorCall

DeviceTypes = str | Sequence[str] | None  # None is for all
Kernel = TypeVar("Kernel")
_PLAIN = (Real, str, DType, Device, type(None))
_defined: dict[str, CustomOpDef] = {}


class CustomOpDef:
    """What `custom_op` and `triton_op` return. Calling it calls the operator."""

    # The user's functions that a compiled call runs or depends on, which its guards must reach.
    _holds_code_in = ("_traced_body", "_fake", "_setup_context", "_function")

    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        mutates_args: str | Iterable[str],
        schema: str | None,
    ) -> None:
        if not re.fullmatch(r"\w+::\w+", name):
            raise ValueError(f'an operator is named as in "namespace::name", and not {name!r}')
        self._name, self._signature, self.__doc__ = name, inspect.signature(body), body.__doc__
        parameters = self._signature.parameters
        if isinstance(mutates_args, str) and mutates_args != "unknown":
            raise ValueError(f'mutates_args is a list of names, or "unknown", not {mutates_args!r}')
        self._mutated = frozenset(parameters if mutates_args == "unknown" else mutates_args)
        if unknown := self._mutated.difference(parameters):
            raise ValueError(f"mutates_args has {min(unknown)!r}, which is no parameter of {name}")
        if any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values()):
            raise ValueError(f"{name} has *args or **kwargs, which an operator cannot have")
        if schema is None:
            self._returns_nothing = self._signature.return_annotation in (None, "None")
        else:
            self._returns_nothing = schema.replace(" ", "").endswith("->()")
        self._kernels: dict[str | None, Callable[..., Any]] = {}
        self._traced_body: Callable[..., Any] | None = None
        self._fake: Callable[..., Any] | None = None
        self._setup_context: Callable[..., Any] | None = None
        self._function = _function_of(name, None, None)
        self._call_kernel = self._run_kernel  # one object, since recordings compare it by identity
        _defined[name] = self

    def __repr__(self) -> str:
        return f"<CustomOpDef({self._name})>"

    def register_kernel(
        self, device_types: DeviceTypes, fn: Callable[..., Any] | None = None, /
    ) -> Any:
        """Use `fn` for tensors on these kinds of device. Without `fn`, it is a decorator."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        kinds = [device_types] if isinstance(device_types, str | None) else device_types
        self._kernels.update({kind and Device(kind).type: fn for kind in kinds})
        return fn

    def register_fake(self, fn: Callable[..., Any], /) -> Callable[..., Any]:
        """`fn` takes the same arguments, without values, and returns tensors like the results."""
        self._fake = fn
        return fn

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """As for a `Function`: `setup_context(ctx, inputs, output)`, and `backward(ctx, *grads)`."""
        if self._mutated:
            raise RuntimeError(f"{self._name} changes its arguments, so it can have no derivative")
        self._setup_context = setup_context
        self._function = _function_of(self._name, setup_context, backward)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
        self._check_arguments(args, kwargs)
        with changed_modes(grad_enabled=False):
            body = self._traced_body
            result = self._record(bound) if body is None else body(*args, **kwargs)
        tensors, results = tensors_of(args), tensors_of(result)
        if not (state.grad_enabled and results and any(x._is_tracked for x in tensors)):
            return result
        return with_tensors(result, self._function.apply((args, kwargs, result), *tensors))

    def _check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        for value in leaves_of((args, kwargs)):
            if value.is_complex() if isinstance(value, Tensor) else not isinstance(value, _PLAIN):
                raise TypeError(
                    f"{self._name} is given a {type(value).__name__}. An operator takes real tensors, "
                    "numbers, strings, dtypes, devices, None, and lists of those."
                )
        if tensors_of(kwargs):
            raise NotImplementedError(f"{self._name} takes a tensor only by keyword")
        if state.transforms is not None and tangents_of_arguments(tensors_of(args)):
            raise NotImplementedError(f"{self._name} has no derivative in forward mode")

    def _record(self, bound: inspect.BoundArguments) -> Any:
        template, tensors, numbers = take_apart((bound.args, bound.kwargs))
        names = [name for name, x in bound.arguments.items() for _ in tensors_of(x)]
        written = tuple([place for place, name in enumerate(names) if name in self._mutated])
        kernel = Constant(self._call_kernel)
        call = OperatorCall(self._name, kernel, template, written, state.autocast)
        fake = self._fake or (_return_nothing if self._returns_nothing else None)
        return custom_operator(call, Constant(fake), tensors, numbers)

    def _run_kernel(self, *args: object, **kwargs: object) -> Any:
        given = leaves_of((args, kwargs))
        homes = [x.device for x in given if isinstance(x, Tensor)]
        homes = homes or [x for x in given if isinstance(x, Device)] or [state.device]
        kind = "cuda" if any(home.type == "cuda" for home in homes) else homes[0].type
        kernel = self._kernels.get(kind) or self._kernels.get(None)
        if kernel is None:
            raise NotImplementedError(
                f"{self._name} has no kernel for {kind} tensors; give it one with register_kernel"
            )
        result = kernel(*args, **kwargs)
        seen = {x._storage for x in given if isinstance(x, Tensor)}
        for x in tensors_of(result):
            if x._storage in seen:
                raise RuntimeError(
                    f"a result of {self._name} shares memory with an argument or another result; "
                    "return a clone()"
                )
            seen.add(x._storage)
        return result


def _return_nothing(*args: object, **kwargs: object) -> None:
    return None


@op
def custom_operator(
    call: OperatorCall, fake: Constant, tensors: list[Tensor], numbers: list[Any]
) -> Any:
    if any(x._meta.batch for x in tensors):
        raise NotImplementedError(f"{call.name} has no rule for vmap")
    args, kwargs = put_together(call.arguments, tensors, iter(numbers))
    has_values = state.tracer is None and not any(x.device is META for x in tensors)
    if not has_values and fake.value is None:
        error = RuntimeError if state.tracer is None else NeedsValue
        raise error(
            f"{call.name} has no fake to say what it returns; give it one with register_fake"
        )
    for place in call.written:
        count_write(tensors[place])
    with changed_modes(operator=None):  # its body is the user's code, with operators of its own
        result = (call.function if has_values else fake).value(*args, **kwargs)
    if state.tracer is None:
        return result
    if not all(x is None or isinstance(x, Tensor) for x in leaves_of(result)):
        raise NeedsValue(f"{call.name} returns something that is no tensor")
    return with_tensors(result, call.trace(tensors, numbers, [x._meta for x in tensors_of(result)]))


custom_operator.runs_users_code = True  # type: ignore[attr-defined]


def _function_of(
    name: str, setup_context: Callable[..., Any] | None, derivative: Callable[..., Any] | None
) -> type[Function]:
    """A Function that gives a history to an operator's results, once they are computed.

    It takes and returns tensors one by one, never in lists.
    """

    def forward(ctx: FunctionCtx, call: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs, result = call
        flags, outputs = ctx.needs_input_grad, result if isinstance(result, tuple) else (result,)
        vars(ctx).update(_argument_outline=outline_of(args), _output_outline=outline_of(outputs))
        if setup_context is not None:
            ctx.needs_input_grad = filled(vars(ctx)["_argument_outline"], flags[1:], False)
            keywords = {"keyword_only_inputs": kwargs} if kwargs else {}
            setup_context(ctx=ctx, inputs=args, output=result, **keywords)
            ctx.needs_input_grad = flags
        return tuple(tensors_of(result))

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if derivative is None:
            raise RuntimeError(f"{name} has no derivative; give it one with register_autograd")
        flags = ctx.needs_input_grad
        ctx.needs_input_grad = filled(ctx._argument_outline, flags[1:], False)
        try:
            result = derivative(ctx, *filled(ctx._output_outline, grads, None))
        finally:
            ctx.needs_input_grad = flags
        return None, *gradients_of(name, ctx._argument_outline, result)

    if derivative is not None:
        backward.__wrapped__ = derivative  # type: ignore[attr-defined]
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (Function,), methods)


def custom_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    device_types: DeviceTypes = None,
    schema: str | None = None,
) -> Any:
    """Makes `fn` an operator, which is one step of a compiled plan. Without `fn`, it is a decorator.

    `mutates_args` names the parameters whose tensors it changes in place.
    """

    def define(body: Callable[..., Any]) -> CustomOpDef:
        operator = CustomOpDef(name, body, mutates_args, schema)
        operator.register_kernel(device_types, body)
        return operator

    return define if fn is None else define(fn)


def triton_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    schema: str | None = None,
) -> Any:
    """As `custom_op`, but `compile` looks into `fn`: its kernels are steps, and it needs no fake."""

    def define(body: Callable[..., Any]) -> CustomOpDef:
        operator = CustomOpDef(name, body, mutates_args, schema)
        operator._traced_body = body
        return operator

    return define if fn is None else define(fn)


def wrap_triton(triton_kernel: Kernel, /) -> Kernel:
    """The kernel itself: `compile` sees every launch."""
    return triton_kernel


def _named(operator: str | CustomOpDef) -> CustomOpDef:
    if isinstance(operator, CustomOpDef):
        return operator
    if operator not in _defined:
        raise ValueError(f"no operator {operator!r} has been made with tcompile.library.custom_op")
    return _defined[operator]


def register_kernel(
    op: str | CustomOpDef, device_types: DeviceTypes, func: Callable[..., Any] | None = None, /
) -> Any:
    return _named(op).register_kernel(device_types, func)


def register_fake(op: str | CustomOpDef, func: Callable[..., Any] | None = None, /) -> Any:
    register = _named(op).register_fake
    return register if func is None else register(func)


def register_autograd(
    op: str | CustomOpDef,
    backward: Callable[..., Any],
    /,
    *,
    setup_context: Callable[..., Any] | None = None,
) -> None:
    _named(op).register_autograd(backward, setup_context=setup_context)
