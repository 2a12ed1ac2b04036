"""Parameters that are computed from others, spelled as in `torch.nn.utils.parametrize`.

Such an attribute is an entry in its module's `_derived`, computed whenever it is read. Nothing is
stored on the module during a call, so `compile` can skip that call's Python.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...autograd import no_grad
from ...core.tensor import Tensor
from .._containers import ModuleDict, ModuleList
from .._module import Module
from ..parameter import Parameter

__all__ = [
    "ParametrizationList",
    "is_parametrized",
    "register_parametrization",
    "remove_parametrizations",
]


def _derive(module: Module, name: str, rule: Any) -> None:
    """`rule` has `compute(module)` and `assign(module, value)`. None ends the derivation."""
    others = {key: value for key, value in module._derived.items() if key != name}
    module._derived = others if rule is None else {**others, name: rule}


@no_grad()
def _inverted(parametrization: Module, value: Any) -> Any:
    try:
        return (
            parametrization.right_inverse(value)
            if hasattr(parametrization, "right_inverse")
            else value
        )
    except NotImplementedError:
        return value


class ParametrizationList(ModuleList):
    """The steps from the original tensors, which it holds, to the attribute."""

    def __init__(self, modules: Sequence[Module], original: Tensor) -> None:
        super().__init__(modules)
        new = self._originals_for(original)
        self.is_tensor = isinstance(new, Tensor)
        if self.is_tensor:  # it stays the same object, which an optimizer may hold
            original.data = new.detach()
        pieces = (
            {"original": original}
            if self.is_tensor
            else {f"original{n}": x for n, x in enumerate(new)}
        )
        for name, piece in pieces.items():
            if not isinstance(original, Parameter):
                self.register_buffer(name, piece)
            else:
                self.register_parameter(
                    name, original if self.is_tensor else Parameter(piece, original.requires_grad)
                )

    def _originals_for(self, value: Any) -> Any:
        for module in list(self)[::-1]:
            value = _inverted(module, value)
        return value

    def _originals(self) -> list[Any]:
        return [*self._parameters.values(), *self._buffers.values()]

    def right_inverse(self, value: Tensor) -> None:
        if not all(hasattr(module, "right_inverse") for module in self):
            raise RuntimeError("assigning needs a right_inverse in each parametrization")
        new = self._originals_for(value)
        for original, piece in zip(
            self._originals(), [new] if self.is_tensor else new, strict=True
        ):
            original.data = piece.detach()

    def forward(self) -> Tensor:
        values = self._originals()
        for module in self:
            values = [module(*values)]
        return values[0]


class _Parametrized:
    def __init__(self, name: str) -> None:
        self.name = name

    def compute(self, module: Module) -> Tensor:
        return module.parametrizations[self.name]()

    def assign(self, module: Module, value: Tensor) -> None:
        module.parametrizations[self.name].right_inverse(value)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    names = module._modules.get("parametrizations") or ()
    return bool(names) if tensor_name is None else tensor_name in names


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Any:
    """Unless `unsafe`, the attribute must keep its shape and dtype."""
    parametrization.train(module.training)
    again = is_parametrized(module, tensor_name)
    before = getattr(module, tensor_name, None)
    if not again and (before is None or tensor_name not in module._parameters | module._buffers):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    assert before is not None
    kind = before.shape, before.dtype
    steps = (
        module.parametrizations[tensor_name]
        if again
        else ParametrizationList([parametrization], before)
    )
    if not unsafe:
        after = parametrization(before) if again else steps()
        if (after.shape, after.dtype) != kind:
            raise ValueError(
                f"this parametrization turns {kind} into {after.shape, after.dtype}; pass unsafe=True if it is meant to"
            )
    if again:
        steps.append(parametrization)
        return module
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    delattr(module, tensor_name)
    module.parametrizations[tensor_name] = steps
    _derive(module, tensor_name, _Parametrized(tensor_name))
    return module


def remove_parametrizations(
    module: Module, tensor_name: str, leave_parametrized: bool = True
) -> Any:
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{tensor_name!r} is not parametrized")
    steps = module.parametrizations[tensor_name]
    if not leave_parametrized and not steps.is_tensor:
        raise ValueError("it is made of several tensors, so it has no one original to go back to")
    kept = steps._originals()[0]
    if leave_parametrized and steps.is_tensor:
        kept.data = steps().detach()
    elif leave_parametrized:
        kept = Parameter(steps(), kept.requires_grad) if isinstance(kept, Parameter) else steps()
    _derive(module, tensor_name, None)
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    register: Any = (
        module.register_parameter if isinstance(kept, Parameter) else module.register_buffer
    )
    register(tensor_name, kept)
    return module
