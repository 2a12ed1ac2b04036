"""Writes docs/operators.md from the code. Run it after adding a public name:

python tests/ops/operators_page.py
"""

import inspect
import operator
import sys
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from differences import DIFFERENCES
from op_db import OFFERED, op_db
from support import ROOT

import tcompile

PAGE = ROOT / "docs/operators.md"
MODULES = [
    "linalg",
    "special",
    "random",
    "nn",
    "nn.functional",
    "nn.init",
    "nn.utils",
    "optim",
    "optim.lr_scheduler",
    "utils.data",
    "distributions",
    "func",
    "library",
    "testing",
]

INTRODUCTION = """\
# Operators

These are the names that tcompile shares with PyTorch, with the same arguments. Any other raises an
`AttributeError` that points here. `python tests/ops/operators_page.py` writes this page.

An operator is composed from a few primitives, so it runs eagerly, has second derivatives, and
compiles on every back end. Those whose result's shape depends on values (`nonzero`, indexing by a
mask, `masked_select`, `unique`, `bincount`, `repeat_interleave` without `output_size`) break the
graph. So do `view(dtype)`, the methods that change a shape in place, and reading `x[i]` for a tensor
`i` with no dimensions, which gives a view. Inverses, solves, determinants and `cholesky` are computed
by NumPy on the host, and break it too.

The functions take `out=`, `axis=` for `dim=`, `keepdims=`, `memory_format=`, `layout=` and
`pin_memory=` where PyTorch's do. The common pointwise operators have `_foreach_` forms. Older scripts'
`autograd.Variable`, `Tensor(sizes)` and `p.add_(-lr, grad)` work.

## Against PyTorch's own samples

`op_db` in `torch.testing._internal` has {total} entries, each an operator or a variant of one. We
offer {offered}. `pytest tests/ops/test_op_db.py --long` runs all their CPU samples on both libraries:
values in float64, float32, bfloat16, int64 and bool, gradients in float64, aliases, in-place forms,
and the class of each error. Of random results it compares shapes and dtypes. It leaves out samples
with complex or sparse tensors or with modules, and those that PyTorch itself fails to run.

{passing} of the {offered} pass on every sample. The other {differing} fail only on samples that show a
difference below.

## Known differences

| difference | entries of `op_db` |
| --- | --- |
"""


def paragraph(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 100)


def shared_names(ours, theirs):
    def offered(name):
        is_only_imported = name == "TYPE_CHECKING" or (name == "Tensor" and ours is not tcompile)
        return (
            not is_only_imported
            and hasattr(ours, name)
            and hasattr(theirs, name)
            and not inspect.ismodule(getattr(ours, name))
        )

    return sorted(
        (name for name in dir(ours) if name[0] != "_" and offered(name)),
        key=lambda name: (name.lower(), name),
    )


def page():
    differing = {name for difference in DIFFERENCES for name in difference.entries.split()}
    text = INTRODUCTION.format(
        total=len(op_db),
        offered=len(OFFERED),
        passing=len(OFFERED) - len(differing),
        differing=len(differing),
    )
    for difference in DIFFERENCES:
        text += f"| {difference.text} | {', '.join(f'`{name}`' for name in difference.entries.split())} |\n"
    text += f"\n## `tcompile`\n\n{paragraph(shared_names(tcompile, torch))}\n"
    text += f"\n## `Tensor`\n\n{paragraph(shared_names(tcompile.Tensor, torch.Tensor))}\n"
    for name in MODULES:
        modules = [operator.attrgetter(name)(library) for library in (tcompile, torch)]
        text += f"\n## `tcompile.{name}`\n\n{paragraph(shared_names(*modules))}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
