"""`kernel[grid](...)` on tcompile's tensors: one operator, whatever decorators the kernel has.

Heuristics, pruning and the grid are the user's Python, and run at the call. What is left for the
operator is a list of variants, among which a GPU chooses by timing them.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from ..aot.recording import Opaque, Template
from ..core.dispatch import count_write, op
from ..core.nested import leaves_of, mapped
from ..core.state import NeedsValue, changed_modes, state
from ..core.tensor import Tensor
from ..ir.dtypes import DType
from ..ir.layout import CPU, META, Device
from ..runtime import devices
from ..runtime.counters import launches
from ._arguments import Constant, put_together, take_apart
from ._steps import trace_call

if TYPE_CHECKING:
    from ..runtime.triton.user_kernel import LaunchVariant

Keywords = dict[str, Any]
_ALSO_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # even if they are parameters
_UNSUPPORTED = {"num_ctas": 1, "launch_cooperative_grid": False, "launch_pdl": False, "clc": False}


@dataclass(frozen=True)
class KernelCall(Opaque):
    """A launch, but for its tensors and its numbers: those of its arguments, and then its grids."""

    is_kernel: ClassVar[bool] = True

    jitted: Constant  # what `triton.jit` made
    arguments: Template  # by name
    dtypes: tuple[DType, ...]
    owners: tuple[str, ...] = field(compare=False)  # the parameter that each tensor is given to
    configurations: Constant  # of each variant, its further arguments and its options, as items

    @property
    def name(self) -> str:
        return self.jitted.value.fn.__name__

    @property
    def function(self) -> Any:
        return _jit_function(self.jitted)

    @property
    def is_interpreted(self) -> bool:
        """Whether `TRITON_INTERPRET=1` has made it, so that it cannot be built."""
        from triton import knobs

        return knobs.runtime.interpret or self.function is not self.jitted.value

    def variants(self, pointers: Sequence[int], numbers: Any) -> list[Callable[[], LaunchVariant]]:
        from ..runtime.triton.user_kernel import LaunchVariant, Pointer

        remaining, places = iter(numbers), range(len(self.dtypes))
        given = put_together(self.arguments, map(_Place, places), remaining)
        known = list(map(Pointer, places, pointers, self.dtypes))
        given = mapped(given, lambda x: known[x] if type(x) is _Place else x)

        def variant(configuration: Any, grid: Any) -> LaunchVariant:
            arguments, options = configuration
            return LaunchVariant(given | dict(arguments), dict(options), grid)

        grids = zip(remaining, remaining, remaining)
        return [partial(variant, x, grid) for x, grid in zip(self.configurations.value, grids)]

    def run(self, device: Device, pointers: Sequence[int], numbers: Any) -> None:
        """A GPU's plans pack the launch, and so never come here. The CPU takes the first variant."""
        from ..runtime.triton.user_interpreter import interpret

        assert device is CPU
        interpret(self.function, self.variants(pointers, numbers)[0]())


class _Place(int):
    """A tensor's number."""


@cache
def _jit_function(jitted: Constant) -> Any:
    """The kernel as a `JITFunction`, even where `TRITON_INTERPRET=1` has made it something else."""
    from triton import JITFunction
    from triton.runtime.jit import mangle_type

    # `None` there blocks the import, but Triton's first look at a type takes it for PyTorch.
    if sys.modules.get("torch", sys) is None:
        del sys.modules["torch"]
        try:
            mangle_type(0)
        finally:
            sys.modules["torch"] = None  # type: ignore[assignment]
    kernel = jitted.value
    return kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)


def launch(
    kernel: Any,
    grids: Iterator[Any],
    args: Sequence[Any],
    kwargs: Keywords,
    unset: Collection[Tensor] = (),
) -> list[Tensor]:
    """Gives the tensors that it may write to. There is a grid for each configuration, and the values
    of the `unset` tensors do not matter."""
    jitted = Constant(_innermost(kernel))
    function = _jit_function(jitted)
    names = function.arg_names
    given = function.signature.bind_partial(*args, **{k: kwargs[k] for k in kwargs if k in names})
    given.apply_defaults()
    arguments = dict(given.arguments)

    ways = list(zip(_configured(kernel, dict(zip(names, args)), dict(kwargs), ()), grids))
    supported = [way for way in ways if not _unsupported(way[0][0])]
    if not supported:
        raise NotImplementedError(f"tcompile launches no kernel with {_unsupported(ways[0][0][0])}")
    # A hook is the user's Python, and so runs now, when no configuration has been timed.
    ways = supported[:1] if any(hooks for (_, hooks), _ in supported) else supported
    configurations, sizes = [], list[int]()
    for (keywords, hooks), grid in ways:
        everything = arguments | keywords
        _check_names(function, everything)
        for hook in hooks:
            hook(everything)
        for hook in jitted.value.pre_run_hooks:
            hook(*args, **keywords)
        sizes += _sizes_of(grid(everything) if callable(grid) else grid)
        further = [
            (k, x) for k, x in keywords.items() if k in names and x is not kwargs.get(k, ...)
        ]
        options = [(k, x) for k, x in keywords.items() if k not in names or k in _ALSO_OPTIONS]
        configurations.append((tuple(further), tuple(options)))

    constant = {x.name for x in function.params if x.is_constexpr}
    for name, value in arguments.items():
        _check_argument(function, name, value, name in constant)
    held = {name: Constant(x) if name in constant else x for name, x in arguments.items()}
    template, tensors, numbers = take_apart(held)
    owners = [name for name, x in held.items() for y in leaves_of(x) if isinstance(y, Tensor)]
    dtypes = tuple([x.dtype for x in tensors])
    call = KernelCall(jitted, template, dtypes, tuple(owners), Constant(configurations))
    blank = Constant([place for place, x in enumerate(tensors) if any(x is y for y in unset)])
    with changed_modes(grad_enabled=False):  # autograd knows nothing of a kernel
        triton_kernel(call, tensors, (*numbers, *sizes), blank)
    return [tensors[place] for place in _writes(call)[0]]


def _innermost(kernel: object) -> Any:
    from triton.runtime import Autotuner, Heuristics

    while isinstance(kernel, Autotuner | Heuristics):
        kernel = kernel.fn
    if type(kernel).__name__ not in ("JITFunction", "InterpretedFunction"):
        raise NotImplementedError(
            f"tcompile launches what triton.jit, autotune and heuristics make, not a {type(kernel).__name__}"
        )
    return kernel


def _configured(
    kernel: object, positional: Keywords, keywords: Keywords, hooks: tuple[object, ...]
) -> Iterator[tuple[Keywords, tuple[Any, ...]]]:
    """The keywords that may reach the innermost function, each with the hooks to call first."""
    from triton.runtime import Autotuner, Heuristics

    if isinstance(kernel, Heuristics):
        for name, rule in kernel.values.items():
            keywords = keywords | {name: rule(positional | keywords)}
        yield from _configured(kernel.fn, positional, keywords, hooks)
    elif isinstance(kernel, Autotuner):
        for config in _pruned(kernel, positional, keywords):
            if twice := config.kwargs.keys() & {*keywords, *positional}:
                raise ValueError(f"{min(twice)} is autotuned, so a launch cannot give it too")
            more = (*hooks, config.pre_hook) if config.pre_hook else hooks
            yield from _configured(kernel.fn, positional, config.all_kwargs() | keywords, more)
    else:
        yield keywords, hooks


def _pruned(tuner: Any, positional: Keywords, keywords: Keywords) -> list[Any]:
    if len(tuner.configs) == 1 or not (tuner.early_config_prune or tuner.perf_model):
        return tuner.configs
    own = object.__new__(type(tuner))  # pruning reads the arguments from the tuner
    vars(own).update(vars(tuner), nargs=positional)
    return own.prune_configs(keywords)


def _unsupported(keywords: Keywords) -> str | None:
    found = (k for k, usual in _UNSUPPORTED.items() if keywords.get(k) not in (usual, None))
    return next((f"{name}={keywords[name]}" for name in found), None)


def _check_names(function: Any, given: Keywords) -> None:
    from triton.backends.nvidia.compiler import CUDAOptions

    for name in function.arg_names:
        if name not in given:
            raise TypeError(f"the kernel {function.__name__} needs the argument {name}")
    if unknown := given.keys() - {*function.arg_names, *CUDAOptions.__dataclass_fields__}:
        raise TypeError(f"the kernel {function.__name__} has no parameter or option {min(unknown)}")


def _check_argument(function: Any, name: str, value: object, is_constant: bool) -> None:
    if type(value) in (int, float, bool):
        return
    for leaf in leaves_of(value):
        if isinstance(leaf, Tensor):
            if is_constant:
                raise TypeError(
                    f"{name} of {function.__name__} is a tl.constexpr, and is given a tensor"
                )
            if leaf.is_complex():
                raise TypeError(f"{name} of {function.__name__} is complex; give it view_as_real()")
        elif hasattr(leaf, "data_ptr") or hasattr(leaf, "block_shape"):
            kind = f"{type(leaf).__module__}.{type(leaf).__name__}"
            raise NotImplementedError(
                f"{name} of {function.__name__} is a {kind}. A launch on tcompile's tensors takes "
                "no other kind, and no descriptor: make one with tl.make_tensor_descriptor."
            )


def _sizes_of(grid: object) -> list[int]:
    if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
        raise TypeError(f"a grid is a tuple of one to three sizes, not {grid!r}")
    sizes = [*map(operator.index, grid), 1, 1][:3]
    if min(sizes) < 0:
        raise ValueError(f"a grid has no negative size, and this one is {tuple(grid)}")
    return sizes


@lru_cache(4096)
def _writes(call: KernelCall) -> tuple[list[int], bool]:
    """The places of the tensors that it may write to, and whether it uses other memory too."""
    from ..runtime.triton.writes import writes_of

    unknown = itertools.repeat(object())
    given = put_together(call.arguments, unknown, unknown)
    constant = {x.name for x in call.function.params if x.is_constexpr}
    found = []
    for further, _ in call.configurations.value:
        values = given | dict(further)
        known = {name: x for name, x in values.items() if name in constant or x is None}
        found.append(writes_of(call.function, call.owners, known))
    written = [n for n, name in enumerate(call.owners) if any(name in x.parameters for x in found)]
    return written, any(x.reaches_further for x in found)


@op
def triton_kernel(
    call: KernelCall, tensors: list[Tensor], numbers: tuple[Any, ...], unset: Constant
) -> None:
    """The operator that launches a user's kernel.

    As in PyTorch, what it writes gets no new version.
    """
    if any(x._meta.batch for x in tensors):
        raise NotImplementedError(f"the kernel {call.name} cannot be given vmap's batched tensors")
    homes = sorted({x.device for x in tensors}, key=str)
    if len(homes) > 1:
        raise ValueError(
            f"the kernel {call.name} is given tensors on {' and '.join(map(str, homes))}; move them with to()"
        )
    (device,), (written, reaches_further) = homes, _writes(call)
    if state.tracer is not None:
        if reaches_further:
            raise NeedsValue(f"{call.name} makes pointers to memory that it is not given")
        if call.is_interpreted and device.type == "cuda":
            raise NeedsValue(f"TRITON_INTERPRET=1 runs {call.name} on copies of the GPU's tensors")
        trace_call(call, tensors, numbers, written, unset=unset.value)
        return
    for place in written:
        count_write(tensors[place], 0)
    if device is META:
        return
    launches["triton"] += 1
    if device is CPU:
        call.run(CPU, [x._address() for x in tensors], numbers)
    else:
        _on_gpu(call, device, tensors, numbers, written if call.is_interpreted else None)


triton_kernel.runs_users_code = True  # type: ignore[attr-defined]


def _on_gpu(
    call: KernelCall,
    device: Device,
    tensors: list[Tensor],
    numbers: tuple[object, ...],
    copied_back: list[int] | None,
) -> None:
    """Launch the kernel on a GPU.

    With `copied_back`, it is interpreted on the host's copies of the tensors.
    """
    from ..runtime.cuda.calls import At, values_of
    from ..runtime.cuda.user_kernels import launch_now

    gpu, storages = devices.gpu_of(device), list(dict.fromkeys(x._storage for x in tensors))
    pointers = [At(storages.index(x._storage), x._offset * x.dtype.itemsize) for x in tensors]
    slots, sizes = [storage.address() for storage in storages], [0] * len(storages)
    for x, (slot, start) in zip(tensors, pointers):
        owner = x._storage.gpu_block
        rest = owner.address + owner.nbytes - slots[slot]  # borrowed memory has no known size
        sizes[slot] = max(sizes[slot], rest, start + x._meta.span_bytes())
        owner.use_on(gpu.current.stream)
    if copied_back is None:
        return launch_now(gpu, call, pointers, slots, sizes, numbers)
    copies = [devices.copied(CPU, device, *block) for block in zip(slots, sizes)]
    call.run(CPU, values_of(pointers, [copy.address for copy in copies]), numbers)
    for slot in {pointers[place].slot for place in copied_back}:
        devices.copy(device, slots[slot], CPU, copies[slot].address, sizes[slot])
