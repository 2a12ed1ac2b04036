"""Runs PyTorch's own operator samples, from the installed package, on both libraries."""

import copy
import functools
import itertools
import math
import random
import warnings

import numpy as np
import torch
from support import assert_same, is_tensor
from test_table import gradients, tensors_in
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core

import tcompile

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool]
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

# The entries whose samples are not in the order, or under the name, of the public function.
_CALLS = {
    "einsum": lambda f, operands, equation: f(equation, operands),
    "polygamma": lambda f, x, n: f(n, x),
    "special.polygamma": lambda f, x, n: f(n, x),
    "where": lambda f, x, condition, other: f(condition, x, other),
    "nn.functional.embedding": lambda f, weight, ids, **options: f(ids, weight, **options),
    "nn.functional.embedding_bag": lambda f, weight, ids, **options: f(ids, weight, **options),
}
_FILLS = {"cauchy", "exponential", "geometric", "log_normal", "uniform", "normal/in_place"}
_COMPLEX = {"complex", "polar", "view_as_complex"}  # see tests/scripts/test_complex.py
_UNINITIALISED = {"empty", "empty_like", "new_empty", "resize_", "resize_as_"}


def _seed_the_cpu(seed=None):
    seed = common_utils.SEED if seed is None else seed
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


# PyTorch's own read the whole stack for every sample, which takes thirty times as long as our checks.
common_utils.set_rng_seed = _seed_the_cpu
common_utils.extract_test_fn = core.extract_test_fn = lambda: None


class Foreign(Exception):
    """The sample cannot be compared: it holds a complex or sparse tensor, say, or a module."""


def title(entry):
    return "/".join(filter(None, (entry.name, entry.variant_test_name)))


def find(library, name):
    """A function or else a method, or None."""
    found = functools.reduce(
        lambda owner, part: getattr(owner, part, None), name.split("."), library
    )
    if callable(found) and not isinstance(found, type):
        return found
    member = getattr(library.Tensor, name, None)
    return member if member is None or callable(member) else member.__get__


def _name(entry):
    return f"{entry.name}_" if title(entry) in _FILLS else entry.name


def _dtypes(entry):
    return [dtype for dtype in DTYPES if dtype in entry.supported_dtypes("cpu")]


OFFERED = [e for e in op_db if _dtypes(e) and find(tcompile, _name(e)) and find(torch, _name(e))]
OFFERED = [e for e in OFFERED if e.name not in _COMPLEX]


def _converted(library, value):
    """A copy for one library, with the same strides."""
    if isinstance(value, torch.Tensor):
        if value.is_complex() or value.layout is not torch.strided or value.ndim > 32:
            raise Foreign
        made = copy.deepcopy(value.detach())
        if library is tcompile:
            dtype = _converted(library, made.dtype)
            memory = torch.empty(0, dtype=torch.uint8).set_(made.untyped_storage())
            flat = (
                tcompile.from_numpy(memory.numpy()).view(dtype)
                if len(memory)
                else tcompile.empty(0, dtype=dtype)
            )
            made = flat.as_strided(made.shape, made.stride(), made.storage_offset()).detach()
        return made.requires_grad_(value.requires_grad)
    if isinstance(value, torch.nn.PairwiseDistance):
        return library.nn.PairwiseDistance(value.norm, value.eps, value.keepdim)
    if isinstance(value, complex | torch.nn.Module):
        raise Foreign
    if isinstance(value, dict):
        return {name: _converted(library, item) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*_converted(library, (value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_converted(library, x) for x in value)
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        if "complex" in str(value) or not hasattr(library, str(value).removeprefix("torch.")):
            raise Foreign
        return getattr(library, str(value).removeprefix("torch."))
    if isinstance(value, torch.Generator):
        return library.Generator()
    return library.device(str(value)) if isinstance(value, torch.device) else value


def _outcome(library, name, sample, differentiate=False, backend=None):
    args, kwargs = _converted(library, ((sample.input, *sample.args), sample.kwargs))
    function = find(library, name)
    if name in _CALLS:
        function = functools.partial(_CALLS[name], function)
    if backend:
        function = tcompile.compile(
            lambda *a, f=function, **k: f(*a, **k), backend=backend, dynamic=True
        )
    result = function(*args, **kwargs)
    if not differentiate:
        return {"values": result}
    trained = [x for x in tensors_in([args, list(kwargs.values())]) if x.requires_grad]
    found = gradients(library, tensors_in(result), trained, 0, False)
    return {
        "values": result,
        "gradients": [g + 1e-2 for g in found],
    }  # rounding around 0 is no fault


def _blank(value):
    if isinstance(value, tuple | list | dict):
        return [_blank(x) for x in (value.values() if isinstance(value, dict) else value)]
    return value.new_zeros(value.shape) if is_tensor(value) else value


def _compare(name, sample, differentiate=False, backend=None):
    before = torch.get_rng_state()
    try:
        expected = _outcome(torch, name, sample, differentiate)
    except (RuntimeError, TypeError):
        raise Foreign from None  # PyTorch cannot run its sample this way, so there is no oracle
    drew = not torch.equal(before, torch.get_rng_state())
    values = expected["values"]
    got = _outcome(tcompile, name, sample, differentiate, backend)
    if drew or name in _UNINITIALISED:
        got, expected = _blank(got), _blank(expected)
    involved = tensors_in([values, sample.input, sample.args, list(sample.kwargs.values())])
    assert_same(got, expected, max((TOLERANCES.get(x.dtype, 0) for x in involved), default=None))


def _refuse(name, bad):
    if name.startswith("__") and not is_tensor(bad.sample_input.input):
        raise Foreign  # Python calls these on tensors only
    try:
        _outcome(torch, name, bad.sample_input)
    except Foreign:
        raise
    except Exception as error:
        wanted = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
    else:
        raise Foreign  # the error needs memory that the copies do not share
    try:
        _outcome(tcompile, name, bad.sample_input)
    except wanted:
        return
    except Foreign:
        raise
    except Exception as error:
        raise AssertionError(
            f"raised {error!r}, not {wanted.__name__}: {bad.error_regex}"
        ) from error
    raise AssertionError(f"accepted, and PyTorch raises {wanted.__name__}: {bad.error_regex}")


def _other_names(entry):
    """Its aliases and its form in place, where we have them."""
    names = [alias.name for alias in entry.aliases]
    names += [f"{entry.name}_"] if entry.inplace_variant and entry.name not in _CALLS else []
    return [name for name in names if find(tcompile, name) and find(torch, name)]


def _checks(entry, most, backend):
    name = _name(entry)
    for dtype in _dtypes(entry)[: 1 if backend else None]:
        is_in_place = name.endswith("_") and not name.endswith("__")
        differentiate = dtype is torch.float64 and entry.supports_autograd and not is_in_place
        samples = list(entry.sample_inputs("cpu", dtype, requires_grad=differentiate))
        for sample in samples[:: math.ceil(len(samples) / most) or 1] if most else samples:
            for each in [name, *_other_names(entry)] if dtype is torch.float32 else [name]:
                yield (
                    f"{each} {dtype}",
                    sample,
                    functools.partial(_compare, each, sample, differentiate, backend),
                )
    for bad in entry.error_inputs("cpu") if entry.error_inputs_func and not backend else ():
        yield f"{name} error", bad.sample_input, functools.partial(_refuse, name, bad)


def run(entry, most=None, backend=None):
    """How many samples were compared, and a description of each that differs.

    `most` limits the samples of each dtype. With a back end, those of one dtype run compiled.
    """
    compared, faults = 0, []
    with warnings.catch_warnings(action="ignore"):
        for kind, sample, check in _checks(entry, most, backend):
            try:
                check()
            except Foreign:
                continue
            except Exception as error:
                faults.append(
                    " ".join(
                        f"{kind} {type(error).__name__}: {error} in {sample.summary()}".split()
                    )
                )
            compared += 1
    return compared, faults


def _stored_in(order, x):
    if not isinstance(x, torch.Tensor) or x.ndim < 2 or x.layout is not torch.strided:
        return x
    dims = order(list(range(x.ndim)))
    stored = x.detach().permute(dims).contiguous()
    return stored.permute(sorted(range(x.ndim), key=dims.__getitem__)).requires_grad_(
        x.requires_grad
    )


def strides_of(x):
    """Those that matter: of dimensions with several elements."""
    return [step for size, step in zip(x.shape, x.stride()) if size > 1 and x.numel()]


def differently_laid_out(entry):
    """PyTorch's results and ours, from permuted operands, that differ in strides or `requires_grad`."""
    orders = lambda d: d[::-1], lambda d: [*d[:-2], d[-1], d[-2]], lambda d: [d[0], *d[2:], d[1]]
    dtype = torch.float32 if torch.float32 in _dtypes(entry) else _dtypes(entry)[0]
    trained = dtype.is_floating_point and not _name(entry).endswith("_")
    samples, found = list(entry.sample_inputs("cpu", dtype, requires_grad=trained)), []
    for sample, order in itertools.product(samples[:: len(samples) // 12 + 1], orders):
        permuted = sample.transform(functools.partial(_stored_in, order))
        try:
            theirs = tensors_in(_outcome(torch, _name(entry), permuted)["values"])
            ours = tensors_in(_outcome(tcompile, _name(entry), permuted)["values"])
        except (Foreign, IndexError, RuntimeError, TypeError):
            continue  # `run` compares the errors
        found += [
            (x, y)
            for x, y in zip(theirs, ours)
            if (strides_of(x), x.requires_grad) != (strides_of(y), y.requires_grad)
        ]
    return found


def differently_viewed(entry):
    """The samples for which one library's differentiable result is a view, and the other's is not."""
    if not entry.supports_autograd or torch.float32 not in _dtypes(entry) or title(entry) in _FILLS:
        return []
    samples, found = list(entry.sample_inputs("cpu", torch.float32, requires_grad=True)), []
    for sample in samples[:: len(samples) // 30 + 1]:
        try:
            theirs = tensors_in(_outcome(torch, _name(entry), sample)["values"])
            ours = tensors_in(_outcome(tcompile, _name(entry), sample)["values"])
        except (Foreign, IndexError, RuntimeError, TypeError):
            continue  # `run` compares the errors
        pairs = [(x, y) for x, y in zip(theirs, ours) if x.requires_grad and x.numel()]
        if any((x._base is None) != (y._base is None) for x, y in pairs):
            found.append(sample.summary())
    return found
