"""Checkpoints travel both ways with PyTorch; bad files are refused; a failed save loses nothing."""

import argparse
import collections
import dataclasses
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, assert_same, normal, run_python

import tcompile as tc
from tcompile.serialization import _load

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]
WAYS = pytest.mark.parametrize("writer, reader", [(tc, torch), (torch, tc), (tc, tc)])


def checkpoint(xp):
    """tests/fixtures/checkpoint-1.pt holds this, as the first release saved it."""
    base = xp.arange(12.0).view(3, 4)
    tagged, weight = xp.ones(2, requires_grad=True), xp.nn.Parameter(xp.full((2,), 0.5))
    tagged.note = weight.note = "kept"
    return {
        "views": [base[1:, ::2], base, base.t(), base[2, 1].expand(2, 2)],
        "dtypes": collections.OrderedDict(
            {name: xp.arange(3).to(getattr(xp, name)) for name in DTYPES}
        ),
        "leaves": [tagged, weight, weight, xp.nn.Parameter(xp.ones(1), False)],
        "small": [xp.zeros(0, 3), xp.tensor(2.5), xp.arange(9)[4:6]],
        "plain": [None, True, 2**70, 0.1, "é", b"\xff", (1, [2]), {3}, collections.Counter("aab")],
        "about": [base.shape, xp.bfloat16, xp.device("cuda", 1), xp.empty(2, 3, device="meta")],
    }


def assert_is_checkpoint(loaded, xp):
    expected = checkpoint(xp)
    assert repr(loaded.pop("about")) == repr(expected.pop("about"))
    assert_same(loaded, expected)
    assert type(loaded["dtypes"]) is collections.OrderedDict
    views, leaves = loaded["views"], loaded["leaves"]
    assert [x.stride() for x in views] == [x.stride() for x in expected["views"]]
    views[1].add_(1)
    expected["views"][1].add_(1)
    assert_same(views, expected["views"])
    assert [(type(x), x.requires_grad, vars(x)) for x in leaves] == [
        (type(x), x.requires_grad, vars(x)) for x in expected["leaves"]
    ]
    assert leaves[1] is leaves[2]


def saved(xp, value, **options):
    file = io.BytesIO()
    xp.save(value, file, **options)
    return file.getvalue()


def loaded(data, **options):
    return tc.load(io.BytesIO(data), **options)


def rewritten(data, change, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return file.getvalue()


@WAYS
@pytest.mark.parametrize("mmap", [False, True])
def test_both_ways(writer, reader, mmap, tmp_path):
    writer.save(checkpoint(writer), tmp_path / "a b.pt")
    for _ in range(2):  # changing the tensors does not change the file
        assert_is_checkpoint(reader.load(tmp_path / "a b.pt", weights_only=True, mmap=mmap), reader)


def test_the_first_releases_file_still_opens():
    assert_is_checkpoint(tc.load(ROOT / "tests/fixtures/checkpoint-1.pt"), tc)


def test_other_forms_of_the_format():
    for data in (
        saved(torch, checkpoint(torch), _use_new_zipfile_serialization=False),
        saved(torch, checkpoint(torch), pickle_protocol=5),
        saved(tc, checkpoint(tc), pickle_protocol=5),
        rewritten(saved(torch, checkpoint(torch)), lambda name, data: data, zipfile.ZIP_DEFLATED),
    ):
        assert_is_checkpoint(loaded(data), tc)


@WAYS
def test_a_models_state_and_compiled_results(writer, reader):
    source, target = (
        xp.nn.Sequential(xp.nn.Linear(2, 3), xp.nn.BatchNorm1d(3)) for xp in (writer, reader)
    )
    rows = (tc.compile if writer is tc else lambda f: f)(lambda x: (x * 2).t()[1:])(
        normal(writer, 2, 3)
    )
    state, got = reader.load(io.BytesIO(saved(writer, [source.state_dict(), rows])))
    target.load_state_dict(state)
    assert_same([dict(target.state_dict()), got], [dict(source.state_dict()), rows])


def test_a_slice_does_not_carry_its_base():
    assert len(saved(tc, tc.zeros(100_000)[500:510])) < 2000


@pytest.mark.parametrize("protocol", [2, 5])
def test_what_scripts_put_beside_their_weights(protocol):
    extras = [
        *(argparse.Namespace(lr=0.1, out=ROOT), random.getstate(), np.float64(0.5), range(3), b""),
        *(collections.defaultdict(list, a=[1]), collections.deque([1], 2), torch.__version__),
    ]
    arrays = [
        np.random.get_state()[1],
        np.eye(2, 3, order="F"),
        np.arange(3, dtype=">i2"),
        np.array(["ab"]),
    ]
    got = loaded(saved(torch, [extras, arrays], pickle_protocol=protocol))
    assert got[0] == extras
    np.testing.assert_equal(got[1], arrays)


def test_map_location():
    data = rewritten(
        saved(torch, [torch.ones(2)]),
        lambda name, data: data.replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1"),
    )
    with pytest.raises(RuntimeError, match=r"cuda:1.*map_location"):
        loaded(data)
    for where in "cpu", tc.device("cpu"), {"cuda:1": "cpu"}, lambda storage, location: storage:
        assert loaded(data, map_location=where)[0].tolist() == [1, 1]
    assert loaded(data, map_location="meta")[0].is_meta


@dataclasses.dataclass
class Settings:
    width: int


class Calls:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_classes_need_permission():
    model = tc.nn.Sequential(tc.nn.Linear(2, 2), tc.nn.ReLU())
    with pytest.raises(pickle.UnpicklingError, match=r"Settings.*add_safe_globals"):
        loaded(saved(tc, Settings(3)))
    with tc.serialization.safe_globals([Settings]):
        assert loaded(saved(tc, Settings(3))) == Settings(3)
    assert tc.serialization.get_safe_globals() == []
    settings, twin = loaded(saved(tc, [Settings(3), model]), weights_only=False)
    assert settings == Settings(3)
    assert_same(twin(tc.ones(2)), model(tc.ones(2)))


@pytest.mark.parametrize("weights_only", [None, False])
def test_no_code_runs(weights_only, tmp_path):
    for value in (
        Calls(os.mkdir, (str(tmp_path / "made"),)),
        Calls(Settings, (3,)),
        Calls(bytearray, (2**40,)),
        Calls(set, (range(2**40),)),
        Calls(
            torch._utils._rebuild_parameter, (torch.ones(1), False, None), (None, {"_offset": 9})
        ),
        np.array([None]),
        argparse.Namespace(append=bytearray),
    ):
        with pytest.raises(pickle.UnpicklingError):
            loaded(saved(torch, value), weights_only=weights_only)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_every_truncation_is_refused(zipped):
    data = saved(torch, {"x": torch.ones(40)}, _use_new_zipfile_serialization=zipped)
    for length in range(len(data)):
        with pytest.raises(RuntimeError, match=r"truncated|empty|not a checkpoint"):
            loaded(data[:length])


def test_a_changed_byte_is_refused_or_harmless():
    data = saved(tc, tc.arange(4.0))
    for place in range(len(data)):
        try:
            got = loaded(data[:place] + bytes([data[place] ^ 0x81]) + data[place + 1 :])
        except pickle.UnpicklingError:
            continue
        assert got.tolist() == [0, 1, 2, 3]


def test_foreign_and_oversized_files(monkeypatch):
    arrays, good = io.BytesIO(), saved(torch, torch.ones(7))
    np.savez(arrays, x=np.ones(2))
    for data, message in (
        (b"<!DOCTYPE html>", "not a checkpoint"),
        (pickle.dumps([1]), "not a checkpoint"),
        (arrays.getvalue(), "no data.pkl"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS"),
        (saved(torch, torch.zeros(1, dtype=torch.float8_e5m2)), "tcompile cannot rebuild"),
        (
            rewritten(good, lambda name, data: data.replace(b"K\x07t", b"J\xff\xff\xff\x7ft")),
            "claims",
        ),
        (
            rewritten(good, lambda name, data: data.replace(b"K\x07\x85", b"K\x08\x85")),
            "reaches past",
        ),
        (
            rewritten(good, lambda n, data: bytes(70 << 20) if n.endswith("/0") else data, 8),
            "claims to hold",
        ),
    ):
        with pytest.raises(RuntimeError, match=message):
            loaded(data)
    monkeypatch.setattr(_load.os, "sysconf", lambda name: 4)
    with pytest.raises(RuntimeError, match="mmap=True"):
        loaded(good)


def test_a_failed_save_keeps_the_earlier_file(tmp_path):
    path, link = tmp_path / "last.pt", tmp_path / "link.pt"
    tc.save(1, path)
    path.chmod(0o640)
    link.symlink_to(path)
    tc.save(2, link)
    with pytest.raises(TypeError):
        tc.save([tc.ones(2), (n for n in ())], path)
    assert sorted(tmp_path.iterdir()) == [path, link] and link.is_symlink()
    crash = """
        import os, sys, zipfile, tcompile
        zipfile.ZipFile.close = lambda self: os._exit(7)
        tcompile.save(tcompile.ones(100_000), sys.argv[1])
    """
    assert run_python(crash, path, check=False).returncode == 7
    assert tc.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(RuntimeError, match="does not exist"):
        tc.save(1, tmp_path / "no" / "such.pt")


def test_saving_under_compile_sees_the_values(tmp_path):
    step = tc.compile(lambda x: tc.save(x + 1, tmp_path / "x.pt"), backend="numpy")
    for number in range(3):
        step(tc.tensor(number))
        assert tc.load(tmp_path / "x.pt").item() == number + 1


def test_safetensors(tmp_path):
    def tensors(xp):
        return {**checkpoint(xp)["dtypes"], "scalar": xp.tensor(1.5), "empty": xp.zeros(0, 2)}

    path, expected = tmp_path / "model.safetensors", tensors(torch)
    safetensors.torch.save_file(expected, path)
    for got in (
        tc.safetensors.load_file(path),
        tc.safetensors.load(path.read_bytes()),
        tc.load(path),
    ):
        assert_same(got, expected)
        got["bfloat16"].add_(1)
    tc.save(tensors(tc) | {"t": normal(tc, 2, 3, grad=True).t()}, path)
    assert_same(safetensors.torch.load_file(path), expected | {"t": normal(torch, 2, 3).t()})
    with pytest.raises(RuntimeError, match="truncated"):
        loaded(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="'step'"):
        tc.safetensors.save_file({"step": 1}, path)
    assert os.listdir(tmp_path) == [path.name]
    (tmp_path / "plain").touch()
    tc.safetensors.save_file(tensors(tc), tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode


def through_a_file(writer, reader, value, **options):
    file = io.BytesIO()
    writer.save(value, file)
    file.seek(0)
    return reader.load(file, **options)


@WAYS
def test_buffers_layouts_and_formats_travel(writer, reader):
    buffer = writer.nn.Buffer(writer.ones(2), persistent=False)
    loaded, layout = through_a_file(writer, reader, [buffer, writer.strided])
    assert isinstance(loaded, reader.nn.Buffer) and not loaded.persistent
    assert layout is reader.strided
    if writer is tc:  # PyTorch's default refuses a memory format, also from its own files
        options = {"weights_only": reader is tc}
        assert through_a_file(tc, reader, tc.channels_last, **options) is reader.channels_last


@pytest.mark.parametrize("wrap", [tc.compile(backend="numpy"), tc.compiler.disable])
def test_whole_objects_of_a_training_run_are_opened_again(wrap):
    layer = tc.nn.TransformerEncoderLayer(2, 1, 2, 0.0, tc.tanh)
    tc.nn.utils.weight_norm(layer.linear1)
    model, x = wrap(layer), normal(tc, 3, 2)
    optimizer = tc.optim.Adam(model.parameters())
    scheduler = tc.optim.lr_scheduler.StepLR(optimizer, 1)
    others = [tc.Generator().manual_seed(3), tc.amp.GradScaler("cpu", 8.0)]
    loaded = through_a_file(tc, tc, [model, scheduler, *others], weights_only=False)
    assert type(loaded[0]) is type(model)
    assert_same(loaded[0](x), model(x))
    assert loaded[1].optimizer.param_groups[0]["params"][0] is next(loaded[0].parameters())
    assert (loaded[2].initial_seed(), loaded[3].get_scale()) == (3, 8.0)


def test_a_file_cannot_call_a_module_that_it_holds():
    class Call:
        def __reduce__(self):
            return tc.nn.Identity(), (1,)

    with pytest.raises(RuntimeError, match="would call"):
        through_a_file(tc, tc, Call(), weights_only=False)


@WAYS
def test_a_generators_state_resumes_a_run(writer, reader):
    def draws(state):
        return reader.rand(4, generator=reader.Generator().set_state(state)).tolist()

    generator, states = writer.Generator().manual_seed(5), []
    for _ in range(3):
        states.append(through_a_file(writer, reader, generator.get_state()))
        last = writer.rand(4, generator=generator).tolist()
    assert draws(states[2]) == draws(states[2]) != draws(states[1]) != draws(states[0])
    assert writer is not reader or draws(states[2]) == last
    assert reader.Generator().set_state(states[2]).initial_seed() == 5


def test_a_state_of_sixteen_bytes_is_a_seed_and_a_count():
    generator = tc.Generator().manual_seed(5)
    tc.rand(1, generator=generator)
    resumed = tc.Generator().set_state(tc.tensor([5, 1]).view(tc.uint8))
    assert tc.equal(resumed.get_state(), generator.get_state())
