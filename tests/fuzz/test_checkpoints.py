"""Checkpoints with random changes behind their checksums: refused, or tensors within their memory."""

import collections
import io
import pickle
import pickletools
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support import sampled

import tcompile as tc

NUMBERS = (0, 1, -1, 2, 7, 255, 2**31, 2**40, 2**61, 2**64, 0.5, None, True, "0", (), [])


def original():
    base = torch.arange(24.0)
    weights = collections.OrderedDict(
        view=base[2:20].view(3, 6).t(), same=base, half=torch.nn.Parameter(base[:3].bfloat16())
    )
    return {"weights": weights, "array": np.arange(3), "more": [{1, 2}, torch.Size([2]), range(3)]}


def changed_pickle(rng, data):
    """Whole instructions are dropped, repeated, swapped or replaced, so that most changes parse."""
    starts = [position for _, _, position in pickletools.genops(data)]
    parts = [data[a:b] for a, b in zip(starts, [*starts[1:], None])]
    for _ in range(rng.randint(1, 2)):
        small = [n for n, part in enumerate(parts) if part[:1] == pickle.BININT1]
        number = pickle.dumps(rng.choice(NUMBERS), 2)[2:-1]
        if rng.random() < 0.6:
            parts[rng.choice(small)] = number
        else:
            at = rng.randrange(len(parts))
            parts[at] = rng.choice(
                (b"", parts[at] * 2, rng.choice(parts), number, rng.randbytes(2))
            )
    return b"".join(parts)


def changed_bytes(rng, data):
    at = rng.randrange(len(data))
    new = rng.choice((rng.randbytes(1), b"9", b"0", b"-", b"\xff" * 4, b""))
    return data[:at] + new + data[at + len(new or "x") :]


def variants(form, rng):
    file = io.BytesIO()
    torch.save(original(), file, _use_new_zipfile_serialization=form == "zip")
    data = file.getvalue()
    if form == "safetensors":
        data = safetensors.torch.save({"a": torch.ones(2, 3), "b": torch.arange(2)})
    while form != "zip":
        yield changed_bytes(rng, data)
    archive = zipfile.ZipFile(file)
    records = {name: archive.read(name) for name in archive.namelist()}
    while True:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, record in records.items():
                archive.writestr(name, changed_pickle(rng, record) if ".pkl" in name else record)
        yield file.getvalue()


def tensors_in(value, seen):
    if isinstance(value, tc.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, seen)


@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
@pytest.mark.parametrize("seed", sampled(range(30), every=30))
def test_changed_checkpoints(form, seed):
    outcomes = collections.Counter()
    for _, data in zip(range(300), variants(form, random.Random(seed))):
        try:
            loaded = tc.load(io.BytesIO(data))
        except pickle.UnpicklingError as error:
            assert str(error).startswith("cannot load")
            outcomes["refused"] += 1
            continue
        outcomes["loaded"] += 1
        for x in tensors_in(loaded, set()):
            last = x.storage_offset() + sum((n - 1) * step for n, step in zip(x.shape, x.stride()))
            assert not x.numel() or 0 <= last * x.element_size() < x._storage.owner.nbytes
    assert min(outcomes["refused"], outcomes["loaded"]) > 5
