"""Users' names stay text in generated code, guards and reports."""

import tempfile
import types

import pytest
from support import assert_same, counted, normal

import tcompile as tc

NAMES = [
    "a \"b\" 'c' \"\"\" ''' \\",
    "*/ #error /* ??/\n#error\r1/0\0",
    "{0} {x} %s %(y)s $(z) `w` </script>",
    "名前 Ωμέγα \u202e \U0001f600 \udc80",
]


@pytest.mark.parametrize("backend", ["c", "triton"])
@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_names_of_functions_files_keys_and_attributes(name, backend):
    source = (
        "def function(table, holder, **named):\n"
        "    scale = getattr(holder, name) * named[name]\n"
        "    return {name: (table[name] * scale).sin().sum(1)}\n"
    )
    scope = {"name": name}
    exec(compile(source, name.replace("\0", "") + ".py", "exec"), scope)
    function = scope["function"]
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    holder = type(name.replace("\0", "").replace("\udc80", ""), (types.SimpleNamespace,), {})()
    compiled, x = tc.compile(function, backend=backend, fullgraph=True), normal(tc, 2, 3, grad=True)
    for scale in (2.0, 2.0, 3.0):
        setattr(holder, name, scale)
        got, expected = (f({name: x}, holder, **{name: scale}) for f in (compiled, function))
        assert_same(got, expected)
        assert_same(*(tc.autograd.grad(result[name].sum(), x) for result in (got, expected)))


def test_the_name_of_the_temporary_folder(tmp_path, monkeypatch):
    """Kernels are built there, and loaded from there."""
    folder = tmp_path / '-o it\'s "a" *\n$(x) $ORIGIN 名前 \udc80'
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    with counted() as rise:
        assert tc.compile(lambda x: x * 4321.5 + 7)(tc.ones(2)).tolist() == [4328.5] * 2
    assert rise["c"] == 1 and not list(folder.iterdir())
