"""PyTorch's own operator samples, against every operator that we offer."""

import pytest
from differences import DIFFERENCES, STRIDED, explained
from op_db import OFFERED, differently_laid_out, differently_viewed, run, title
from support import sampled


def check(entry, most=None, backend=None):
    compared, faults = run(entry, most, backend)
    assert compared > 0
    assert not [fault for fault in faults if not explained(title(entry), fault)]
    return faults


@pytest.mark.parametrize("entry", OFFERED, ids=title)
def test_some_samples(entry):
    check(entry, most=3)


@pytest.mark.long
@pytest.mark.parametrize("entry", OFFERED, ids=title)
def test_all_samples(entry):
    listed = any(title(entry) in difference.entries.split() for difference in DIFFERENCES)
    assert bool(check(entry)) == listed, "this entry no longer differs"


@pytest.mark.long
@pytest.mark.parametrize("backend", ["numpy", "c"])
@pytest.mark.parametrize("entry", OFFERED, ids=title)
def test_compiled_with_symbolic_sizes(entry, backend):
    check(entry, most=8 if backend == "numpy" else 2, backend=backend)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", sampled(OFFERED, 3, title))
def test_a_result_has_pytorchs_strides(entry):
    for theirs, ours in differently_laid_out(entry):
        assert title(entry) in STRIDED, (theirs.shape, theirs.stride(), ours.stride())
        assert ours.requires_grad == theirs.requires_grad
        assert ours.is_contiguous() or not theirs.is_contiguous()  # so `view` works where it did


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", sampled(OFFERED, 3, title))
def test_a_result_is_a_view_where_pytorchs_is(entry):
    assert not differently_viewed(entry)
