"""Run as a script, with tcompile unimportable: an exported function against PyTorch."""

import copy
import importlib
import json
import sys
import traceback
from types import SimpleNamespace

sys.modules["tcompile"] = None

import exported_programs  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
import torch._functorch.config  # noqa: E402
from torch.utils._pytree import tree_flatten, tree_map  # noqa: E402

torch._functorch.config.donated_buffer = False  # which would forbid a second backward


def normal(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def agree(exported, *args, tolerance=2e-5, oracle=None, weights=()):
    """Values, and gradients twice: the second time shows that nothing saved was overwritten."""
    oracle = oracle or getattr(exported_programs, exported.__name__)
    (got, structure), (wanted, expected) = (
        tree_flatten(exported(*args, *weights[:1])),
        tree_flatten(oracle(*args)),
    )
    assert structure == expected
    roots = [n for n, x in enumerate(wanted) if getattr(x, "requires_grad", False)]
    seeds = tree_map(torch.randn_like, [wanted[n] for n in roots])
    for side, module in zip((got, wanted), weights or (None, None)):
        leaves = [x for x in args if getattr(x, "requires_grad", False)]
        leaves += module.parameters() if module else ()
        for _ in range(2):
            side += torch.autograd.grad([side[n] for n in roots], leaves, seeds, retain_graph=True)
    for a, b in zip(got, wanted, strict=True):
        if torch.is_tensor(b):
            scale = max(1.0, float(b.detach().abs().nan_to_num(0, 0, 0).max()))
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
        else:
            assert a == b


def norm_mlp(f):
    gain, weight = normal(16), normal(24, 16)
    for batch in (1, 8, 16, 24, 150):
        agree(f, normal(batch, 16), gain, weight)
    agree(f, normal(16, 5).t(), gain, weight)
    agree(compiled(f), normal(5, 16), gain, weight)
    for error, text, args in [
        (ValueError, r"x must have the shape \[batch=8, 16\]", (normal(8, 15), gain, weight)),
        (ValueError, "gain must have the shape", (normal(8, 16), normal(1, 16), weight)),
        (TypeError, "float32, not torch.float64", (normal(8, 16).double(), gain, weight)),
        (TypeError, "must be a tensor", (normal(8, 16), 1.0, weight)),
        (ValueError, "no kernels", (normal(0, 16), gain, weight)),
    ]:
        with pytest.raises(error, match=text):
            f(*args)
    changed = f(normal(8, 16), gain, weight).mul_(2)  # as in PyTorch, softmax saved its result
    with pytest.raises(RuntimeError, match="inplace"):
        changed.sum().backward()


def compiled(f, backend="aot_eager", **options):
    """It must be one graph for Dynamo, and for AOTAutograd, which runs on fake tensors."""
    own = torch.compile(lambda *args: f(*args), backend=backend, fullgraph=True, **options)
    own.__name__ = f.__name__
    return own


def add_norm(f):
    def inputs(*shape):
        return normal(*shape), normal(*shape, grad=False), normal(shape[-1])

    for shape in [(2, 3, 40), (1, 1, 1), (1, 35, 3), (3, 1, 1), (2, 1, 5000)]:
        agree(f, *inputs(*shape))
    dynamic = compiled(f, dynamic=True)
    for shape in [(2, 3, 40), (3, 5, 7)]:
        agree(dynamic, *inputs(*shape))
    x, residual, weight = inputs(3, 4, 5)
    x = x.transpose(0, 1).contiguous().transpose(0, 1)
    wanted = exported_programs.add_norm(x, residual, weight).stride()
    assert f(x, residual, weight).stride() == wanted == (5, 15, 1)
    tuned(f, lambda: agree(f, *inputs(2, 19, 21)))


def tuned(f, check):
    tiles = sys.modules[f.__module__].TILES
    assert any("BLOCK_COLUMNS" in tile for tile in tiles.values())
    for rows, columns in [(1, 2), (4, 8), (64, 128)]:
        for tile in tiles.values():
            sides = {"BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns}
            tile.update({side: n for side, n in sides.items() if side in tile})
        check()


def heads(f):
    """At x = 0, a gradient of zeros for the second result would make NaNs."""
    for own in (f, compiled(f)):
        agree(own, normal(3, 4).exp(), normal(3, 4), normal(3, 4), oracle=exported_programs.heads)
    for used in ([0], [1], [0, 2], [1, 2]):
        args = normal(3, 4).relu() + (1 in used), normal(3, 4), normal(3, 4)
        found = []
        for function in (f, exported_programs.heads):
            results = function(*args)
            total = sum(results[n].sum() for n in used)
            found.append(torch.autograd.grad(total, args, allow_unused=True))
        torch.testing.assert_close(*found)


def image(f):
    for layout in (torch.channels_last, torch.contiguous_format):
        x, gain = normal(3, 6, 4, 5).contiguous(memory_format=layout), normal(6)
        agree(f, x, gain)
        assert f(x, gain).stride() == compiled(f)(x, gain).stride() == x.stride()
    tuned(f, lambda: agree(f, x, gain))


def running(f):
    tuned(f, lambda: agree(f, normal(11, 20)))


def at_small_sizes(f):
    for batch in (1, 2, 3, 9):
        agree(f, normal(batch, 4))


squeezed = first_two = ramp = unbiased = apart = at_small_sizes


def by_size(f):
    for batch in (1, 2, 3, 11, 70):
        agree(f, normal(batch, 16))


def loss(f):
    for batch in (1, 5, 40):
        agree(f, normal(batch, 10), torch.randint(10, (batch,)), 0.1)
    agree(compiled(f), normal(5, 10), torch.randint(10, (5,)), 0.1)
    with pytest.raises(RuntimeError, match="an index is out of range at exported_programs"):
        f(normal(2, 10), torch.tensor([1, 10]), 0.1)
    with pytest.raises(ValueError, match=r"smoothing was 0\.1"):
        f(normal(2, 10), torch.tensor([1, 2]), 0.2)
    with pytest.raises(ValueError, match="labels must have the shape"):
        f(normal(2, 10), torch.tensor([1, 2, 3]), 0.1)


def gathered(f):
    for batch in (1, 5, 40):
        agree(f, normal(batch, 10), torch.randint(10, (batch,)))


indexed = gathered


def many(f):
    for own in (f, compiled(f)):
        agree(own, normal(5, 4), normal(5, 4, grad=False))
    with pytest.raises(ValueError, match="no gradient was exported"):
        f(normal(5, 4), normal(5, 4))


def attention(f):
    for batch, length in ((2, 32), (1, 7), (3, 70), (2, 1)):
        agree(f, *(normal(batch, 2, length, 16) for _ in range(3)))


def tied_loss(f):
    for batch in (6, 40):
        agree(f, normal(batch, 16), normal(300, 16), torch.randint(300, (batch,)))


def half(f):
    agree(f, *(normal(n, 16, dtype=torch.bfloat16) for n in (5, 16)), tolerance=2e-2)


def described(f):
    module, weight = sys.modules[f.__module__], normal(128, 192, dtype=torch.bfloat16) / 8
    launch, launched = module._launch_with_descriptors, []
    module._launch_with_descriptors = lambda *args, **tile: launched.append(launch(*args, **tile))
    for start, rows in ((0, 250), (0, 1), (1, 130)):
        x = normal(start + rows * 192, dtype=torch.bfloat16)[start:].view(rows, 192)
        launched.clear()
        f(x, weight.detach())
        assert len(launched) == (start == 0)
        agree(f, x, weight.detach(), tolerance=2e-2)


def product(f):
    agree(f, normal(3, 5), normal(4))


def wide(f):
    agree(f, normal(7, 4, dtype=torch.float64), tolerance=1e-13)


def halves(f):
    for batch in (2, 4, 16, 38):
        agree(f, normal(batch, 4))
    with pytest.raises(ValueError, match="no kernels"):
        f(normal(39, 4))


def dropout(f):
    x = normal(40, 50)
    first, second = f(x), compiled(f)(x)
    assert 0.4 < (first == 0).float().mean() < 0.6 and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], (first != 0) * 2.0)


def Net(f):
    theirs = exported_programs.Net()
    ours = copy.deepcopy(theirs)
    for own, batch in ((f, 4), (f, 50), (compiled(f), 7)):
        agree(own, normal(batch, 6), oracle=theirs, weights=(ours, theirs), tolerance=1e-4)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def compile_only(module):
    """As on a GPU, through Triton's own binding of arguments, up to the launch."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    built = []

    def launch(kernel, programs, *arguments, **options):
        built.append(kernel.warmup(*arguments, grid=(programs,), **options, **module._OPTIONS))

    module._launch, module._INTERPRETED = launch, True
    for batch in (1, 3):
        module.by_size(normal(batch, 16)).sum().backward()
    assert built and all(".target sm_90" in kernel.asm["ptx"] for kernel in built)
    assert any(".param .f64" in kernel.asm["ptx"] for kernel in built)
    assert any("BLOCK_COLUMNS" in tile for tile in module.TILES.values())


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    sys.path.append(folder)
    if not names:
        sys.exit(compile_only(importlib.import_module("exported_by_size")))
    failures = {}
    for name in names:
        torch.manual_seed(0)
        try:
            globals()[name](getattr(importlib.import_module(f"exported_{name}"), name))
        except BaseException:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
